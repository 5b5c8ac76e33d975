"""Tries batch sizes, to find where memory runs out."""

from collections.abc import Sequence

from engine.errors import InvalidInput
from engine.profile.records import Sweep, SweepPoint
from engine.profile.what_if import MAX_BATCH, WhatIf, largest
from simulator.chip.simulation import Verdict


def sweep_of(what_if: WhatIf) -> Sweep:
    if what_if.given.batch is None:
        raise InvalidInput(
            "there is no batch size to sweep, as no input has a dynamic first axis; "
            "export the model with one"
        )
    sweeper = _Sweeper(what_if)
    largest_batch = sweeper.edge(("fits", "at_risk"), MAX_BATCH)
    largest_safe_batch = sweeper.edge(("fits",), largest_batch)
    return Sweep(
        points=[point for _, point in sorted(sweeper.points.items())],
        largest_batch=largest_batch,
        largest_safe_batch=largest_safe_batch,
        limited_by_memory=max(sweeper.points, default=0) > largest_batch,
    )


class _Sweeper:
    """The given batch is among those tried, so a sweep never contradicts its profile."""

    def __init__(self, what_if: WhatIf) -> None:
        self.points: dict[int, SweepPoint] = {}
        self._what_if = what_if
        self._stride = what_if.smallest_batch(what_if.given).samples
        self._verdict(what_if.given.samples or 1)

    def edge(self, verdicts: Sequence[Verdict], limit: int) -> int:
        """The largest batch tried that has one of these verdicts, where the next has not."""

        def climb(start: int) -> int:
            def holds(strides: int) -> bool:
                return self._verdict(start + strides * self._stride) in verdicts

            return start + self._stride * largest(holds, (limit - start) // self._stride)

        climb(0)
        # Memory does not rise smoothly, so a batch beyond that edge may be known to do as well.
        return climb(max((n for n, p in self.points.items() if p.verdict in verdicts), default=0))

    def _verdict(self, batch: int) -> Verdict | None:
        found = self._what_if.attempt(self._what_if.given.changed(batch=batch))
        if found is None:
            return None
        self.points[batch] = SweepPoint(
            batch=batch,
            verdict=found.verdict,
            fits=found.fits,
            peak_tile_bytes=found.fullness.planned,
            cycles=found.estimate.cycles,
            seconds=found.seconds,
            samples_per_second=found.samples_per_second(batch),
        )
        return found.verdict
