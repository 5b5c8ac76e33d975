"""Whether a model fits on the chip, how fast it would run, and what to change if it does not."""

from engine.profile.advice import Bounds, advise
from engine.profile.fit import profile_model, sweep_batches
from engine.profile.records import Advice, Profile

__all__ = ["Advice", "Bounds", "Profile", "advise", "profile_model", "sweep_batches"]
