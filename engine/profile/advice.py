"""Searches the ways to run a model, and keeps the few that are worth having."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from typing import NamedTuple

from engine.errors import InvalidOption
from engine.options import Partials, Precision
from engine.profile.flags import profile_flags
from engine.profile.records import Advice, Choice
from engine.profile.what_if import MAX_BATCH, Setup, WhatIf, largest
from engine.runtime.compiled import CompiledModel
from engine.signature import Shapes
from simulator.chip.planner import DEFAULT_PROPORTION
from simulator.chip.simulation import Simulation
from simulator.chip.target import MAX_IPUS

USUAL_IPUS = 4  # unless the caller gives a number, or the model needs more
IPU_COUNTS = (1, 2, 3, 4, 8, 16, 32, 64)
ARITHMETIC: tuple[tuple[Precision, Partials], ...] = (  # the most exact first
    ("model", "fp32"),
    ("fp16", "fp32"),
    ("fp16", "fp16"),
)
BATCH_PRECISION = 1 / 8  # of the largest batch that will do
AS_FAST = 0.97  # of the best rate: a smaller batch that reaches this is preferred
WORTH = 1.1  # times the rate, that more IPUs, more rounding or a risk must bring

Progress = Callable[[str], None]  # is told what is searched next


@dataclass(frozen=True, kw_only=True)
class Bounds:
    max_ipus: int | None = None
    max_latency: float | None = None  # seconds of one run on the chip

    def __post_init__(self) -> None:
        if self.max_ipus is not None and not 1 <= self.max_ipus <= MAX_IPUS:
            raise InvalidOption(f"max_ipus is {self.max_ipus}, but must be 1 to {MAX_IPUS}")
        if (latency := self.max_latency) is not None and not (isfinite(latency) and latency > 0):
            raise InvalidOption(f"max_latency is {latency}, but must be seconds above 0")


class _Demands(NamedTuple):
    """What a choice asks of the user. Less of each is better."""

    ipus: int
    rounding: int  # a position in `ARITHMETIC`
    risk: bool


class _Trial(NamedTuple):
    setup: Setup
    simulation: Simulation

    @property
    def is_safe(self) -> bool:
        return self.simulation.verdict == "fits"

    @property
    def rate(self) -> float:
        return self.simulation.samples_per_second(self.setup.samples)

    @property
    def demands(self) -> _Demands:
        options = self.setup.options
        rounding = ARITHMETIC.index((options.precision, options.partials))
        return _Demands(self.setup.target.ipus, rounding, risk=not self.is_safe)

    def makes_needless(self, other: "_Trial") -> bool:
        asks_no_more = all(a <= b for a, b in zip(self.demands, other.demands, strict=True))
        return asks_no_more and other.rate <= WORTH * self.rate


def advise(
    model: CompiledModel, shapes: Shapes, bounds: Bounds, progress: Progress = lambda _: None
) -> Advice:
    """The batch in `shapes` is only a pattern, and may be left out."""
    what_if = WhatIf(model, model.model.signature.complete(shapes, {}, implies_batch=True))
    what_if.compile(what_if.given)  # shapes that the model cannot take are the caller's to hear of
    search = _Search(what_if, bounds)
    setups = list(search.setups())
    trials: list[_Trial] = []
    for number, setup in enumerate(setups, 1):
        ipus, options = setup.target.ipus, setup.options
        progress(
            f"{number} of {len(setups)}: "
            f"ipus={ipus} precision={options.precision} partials={options.partials}"
        )
        trials += _best(search.over_batches(setup))
    chosen = sorted(_worth_having(trials), key=lambda trial: (not trial.is_safe, -trial.rate))
    return Advice([_choice(what_if, trial) for trial in chosen])


class _Search:
    def __init__(self, what_if: WhatIf, bounds: Bounds) -> None:
        self._what_if = what_if
        self._max_ipus = bounds.max_ipus
        self._max_latency = bounds.max_latency or inf

    def setups(self) -> Iterator[Setup]:
        """Each kind of arithmetic on each number of IPUs, at the smallest batch."""
        given = self._what_if.given
        for precision, partials in ARITHMETIC:
            setup = given.changed(
                batch=None if given.batch is None else 1,
                precision=precision,
                partials=partials,
                available_memory_proportion=DEFAULT_PROPORTION,
            )
            if given.batch and not self._what_if.attempt(setup):
                setup = setup.changed(batch=given.batch)  # the model takes only some sizes
            yield from (setup.changed(ipus=ipus) for ipus in self._ipu_counts(setup))

    def over_batches(self, first: Setup) -> list[_Trial]:
        """Multiples of the first batch, up to about the last that will do."""
        if first.batch is None:
            return self._trials(first)
        trials: list[_Trial] = []

        def will_do(multiple: int) -> bool:
            found = self._trials(first.changed(batch=multiple * first.samples))
            trials.extend(found)
            return bool(found)

        largest(will_do, max(1, MAX_BATCH // first.batch), within=BATCH_PRECISION)
        return trials

    def _ipu_counts(self, setup: Setup) -> list[int]:
        def are_too_few(ipus: int) -> bool:
            return not any(trial.is_safe for trial in self._fitting(setup.changed(ipus=ipus)))

        limit = self._max_ipus or MAX_IPUS
        fewest = largest(are_too_few, limit) + 1
        most = self._max_ipus or USUAL_IPUS
        counts = {count for count in IPU_COUNTS if count <= most} | {most, min(fewest, limit)}
        return sorted(counts)

    def _trials(self, setup: Setup) -> list[_Trial]:
        return [t for t in self._fitting(setup) if t.simulation.seconds <= self._max_latency]

    def _fitting(self, setup: Setup) -> list[_Trial]:
        """At the usual memory proportion, and at a safe one if that is not."""
        if not (usual := self._what_if.attempt(setup)):
            return []
        trials = [_Trial(setup, usual)] if usual.fits else []
        if usual.verdict != "fits" and (proportion := self._what_if.safe_proportion(setup)):
            safe = setup.changed(available_memory_proportion=proportion)
            trials.append(_Trial(safe, self._what_if.simulate(safe)))
        return trials


def _best(trials: Sequence[_Trial]) -> Iterator[_Trial]:
    """Of the safe and of the others, the smallest batch that is about as fast as any."""
    for is_safe in (True, False):
        if alike := [trial for trial in trials if trial.is_safe == is_safe]:
            enough = AS_FAST * max(trial.rate for trial in alike)
            yield min((t for t in alike if t.rate >= enough), key=lambda t: t.setup.samples)


def _worth_having(trials: Sequence[_Trial]) -> list[_Trial]:
    """Of those that earn what they ask, each arithmetic on the fewest IPUs and on the most."""
    earning: list[_Trial] = []
    for trial in sorted(trials, key=lambda trial: trial.demands):
        if not any(cheaper.makes_needless(trial) for cheaper in earning):
            earning.append(trial)

    def is_at_an_end(trial: _Trial) -> bool:
        alike = [t for t in earning if t.demands._replace(ipus=trial.demands.ipus) == trial.demands]
        return trial is alike[0] or trial is alike[-1]

    return list(filter(is_at_an_end, earning))


def _choice(what_if: WhatIf, trial: _Trial) -> Choice:
    setup, options = trial.setup, trial.setup.options
    return Choice(
        ipus=setup.target.ipus,
        precision=options.precision,
        partials=options.partials,
        available_memory_proportion=options.available_memory_proportion,
        batch=setup.samples,
        verdict=trial.simulation.verdict,
        seconds=trial.simulation.seconds,
        samples_per_second=trial.rate,
        flags=profile_flags(what_if, setup),
    )
