"""A model's profile, with remedies if it overflows, or with a sweep of batch sizes."""

from dataclasses import replace

from engine.errors import InvalidInput
from engine.profile.describe import describe
from engine.profile.records import Profile, Sweep, SweepPoint
from engine.profile.remedies import find_remedies
from engine.profile.what_if import MAX_BATCH, WhatIf, largest
from engine.runtime.compiled import CompiledModel
from engine.signature import Shapes


def profile_model(model: CompiledModel, shapes: Shapes) -> Profile:
    return _profile(WhatIf(model, shapes))


def sweep_batches(model: CompiledModel, shapes: Shapes) -> Profile:
    """The profile, with a sweep. An input whose only dynamic axis is the first needs no shape."""
    what_if = WhatIf(model, model.model.signature.complete(shapes, {}, implies_batch=True))
    profile = _profile(what_if)
    if what_if.given.batch is None:
        raise InvalidInput(
            "there is no batch size to sweep, as no input has a dynamic first axis; "
            "export the model with one"
        )
    return replace(profile, sweep=_sweep(what_if))


def _profile(what_if: WhatIf) -> Profile:
    profile = describe(what_if)
    return profile if profile.fits else replace(profile, remedies=find_remedies(what_if))


def _sweep(what_if: WhatIf) -> Sweep:
    points: dict[int, SweepPoint] = {}

    def verdict(batch: int) -> str | None:
        found = what_if.attempt(what_if.given.changed(batch=batch))
        if found is None:
            return None
        points[batch] = SweepPoint(
            batch=batch,
            verdict=found.verdict,
            fits=found.fits,
            peak_tile_bytes=found.fullness.planned,
            cycles=found.estimate.cycles,
            seconds=found.seconds,
            samples_per_second=found.samples_per_second(batch),
        )
        return found.verdict

    largest_batch = largest(lambda batch: verdict(batch) in ("fits", "at_risk"), MAX_BATCH)
    largest_safe_batch = largest(lambda batch: verdict(batch) == "fits", largest_batch)
    return Sweep(
        points=[points[batch] for batch in sorted(points)],
        largest_batch=largest_batch,
        largest_safe_batch=largest_safe_batch,
        limited_by_memory=largest_batch + 1 in points,
    )
