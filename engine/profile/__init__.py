"""Whether a model fits on the chip, how fast it would run, and what to change if it does not."""

from engine.profile.fit import profile_model, sweep_batches
from engine.profile.records import Profile

__all__ = ["Profile", "profile_model", "sweep_batches"]
