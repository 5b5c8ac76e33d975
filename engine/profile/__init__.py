"""Whether a model fits on the chip, how fast it would run, and what to change if it does not."""

from engine.profile.advice import Bounds, advise
from engine.profile.fit import profile_model, review, sweep_batches
from engine.profile.records import Advice, Profile, Review

__all__ = [
    "Advice",
    "Bounds",
    "Profile",
    "Review",
    "advise",
    "profile_model",
    "review",
    "sweep_batches",
]
