"""The smallest changes that end an overflow. Each was compiled and simulated."""

from collections.abc import Callable, Iterator
from typing import Any

from engine.profile.records import Remedy
from engine.profile.what_if import WhatIf, largest
from simulator.chip.target import MAX_IPUS, TARGETS

Changes = dict[str, Any]


def find_remedies(what_if: WhatIf) -> list[Remedy]:
    """Changes that each work without the others; failing that, fp16 on more IPUs."""
    finder = _Finder(what_if)
    found = list(finder.alternatives())
    if not any(found):
        found = [finder.more_ipus(precision="fp16")]
    return [as_remedy(what_if, changes) for changes in found if changes]


def as_remedy(what_if: WhatIf, changes: Changes) -> Remedy:
    """It is spelled as in a query, but for the batch, which is no option."""
    setup = what_if.given.changed(**changes)
    found = what_if.simulate(setup)
    first, *rest = (
        f"batch {n}" if name == "batch" else f"{name}={n}" for name, n in changes.items()
    )
    return Remedy(
        change=f"{first} with {', '.join(rest)}" if rest else first,
        verdict=found.verdict,
        peak_tile_bytes=found.fullness.planned,
        seconds=found.seconds,
        samples_per_second=found.samples_per_second(setup.samples),
    )


class _Finder:
    """Its methods give changes that work, or None."""

    def __init__(self, what_if: WhatIf) -> None:
        self._what_if = what_if
        self._given = what_if.given

    def alternatives(self) -> Iterator[Changes | None]:
        given, proportion = self._given, self._with_safe_proportion()
        # Where the proportion is not enough by itself, another change may need it as well.
        enough = self._alone if proportion else self._with_help
        yield proportion
        if batch := largest(lambda batch: bool(self._alone(batch=batch)), given.samples - 1):
            yield {"batch": batch}
        yield enough(precision="fp16")
        yield self._alone(partials="fp16")
        if given.options.recompute == "none":
            yield enough(recompute="auto")
        yield self._fewest_ipus(self._alone) if proportion else self.more_ipus()
        yield self._alone(tiles_per_ipu=TARGETS[given.target.name].tiles_per_ipu)

    def more_ipus(self, **changes: Any) -> Changes | None:
        alone = self._fewest_ipus(self._alone, **changes)
        return alone or self._fewest_ipus(self._with_help, **changes)

    def _fewest_ipus(self, enough: Callable[..., Changes | None], **changes: Any) -> Changes | None:
        now = self._given.target.ipus
        too_few = largest(lambda more: not enough(**changes, ipus=now + more), MAX_IPUS - now)
        return enough(**changes, ipus=min(now + too_few + 1, MAX_IPUS))

    def _alone(self, **changes: Any) -> Changes | None:
        found = self._what_if.attempt(self._given.changed(**changes))
        return changes if found and found.fits else None

    def _with_safe_proportion(self, **changes: Any) -> Changes | None:
        proportion = self._what_if.safe_proportion(self._given.changed(**changes))
        return {**changes, "available_memory_proportion": proportion} if proportion else None

    def _with_help(self, **changes: Any) -> Changes | None:
        return self._alone(**changes) or self._with_safe_proportion(**changes)
