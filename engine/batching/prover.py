"""Proofs for one model, each made once."""

from collections.abc import Mapping

from engine.batching.proof import PROVED, prove
from engine.batching.ruling import Verdict
from engine.batching.samples import has_open_first_axis
from engine.frontend.faults import LOWERING_FAULTS
from engine.runtime.cache import Cache, Counters
from engine.runtime.compiled import CompiledModel
from engine.signature import DYNAMIC
from simulator.ir.dtypes import Shape
from simulator.ir.samples import LABEL_TYPE

RowShapes = Mapping[str, Shape]  # of the inputs, without their first axis

MAX_ROWS = 2 ** (8 * LABEL_TYPE.itemsize - 1)
GUESSED_ROWS = 3
GUESSED_EXTENT = 32
KEPT_VERDICTS = 4096


class Prover:
    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled
        self._verdicts = Cache[Verdict](KEPT_VERDICTS, Counters())

    def verdict(self, shapes: RowShapes, rows: int) -> Verdict:
        """Whether a run of `rows` rows is that many runs of one row."""
        if rows == 1:
            return PROVED
        key = (frozenset(shapes.items()), rows)
        return self._verdicts.get(key, lambda: self._prove(shapes, rows))

    def forecast(self) -> Verdict:
        """The verdict for guessed shapes, which tells the scheduler whether to group requests."""
        signature = self._compiled.model.signature
        if not has_open_first_axis(signature):
            return Verdict(False, "not every input has a dynamic first axis")
        shapes = {
            spec.name: tuple(GUESSED_EXTENT if n == DYNAMIC else n for n in spec.shape[1:])
            for spec in signature.inputs
            if not spec.optional and spec.shape is not None
        }
        verdict = self.verdict(shapes, GUESSED_ROWS)
        if verdict.proved is None:
            return Verdict(None, "it is decided for each shape that requests bring")
        return verdict

    def _prove(self, shapes: RowShapes, rows: int) -> Verdict:
        if rows > MAX_ROWS:
            return Verdict(None, f"the proof follows at most {MAX_ROWS:,} rows, not {rows:,}")
        try:
            solo, merged = (
                self._compiled.trace(with_rows(shapes, count), fold_all=True) for count in (1, rows)
            )
            return prove(solo, merged, rows)
        except (*LOWERING_FAULTS, MemoryError) as fault:  # a refusal is one of these
            return Verdict(None, str(fault))


def with_rows(shapes: RowShapes, rows: int) -> dict[str, Shape]:
    return {name: (rows, *shape) for name, shape in shapes.items()}
