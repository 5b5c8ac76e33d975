"""Runs requests on a compiled model: several as one, or one in several parts."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from engine.batching.execution import Call, Execution, Tensors
from engine.batching.proof import PROVED
from engine.batching.prover import Prover, RowShapes, with_rows
from engine.batching.ruling import Verdict
from engine.batching.samples import count_rows
from engine.dataflow import DataFlow
from engine.errors import EngineError, Refusal
from engine.runtime.cache import Cache, Counters
from engine.runtime.compiled import FIRST_STAGES, CompiledModel, RunResult
from engine.runtime.steps import run_step
from simulator.ir.dtypes import Array, Shape

Outcome = Execution | EngineError


class Runner:
    """`announce` is told before each step whether it compiles (true) or runs (false).

    A runner that `insists` merges without a proof, provided each output has a row for each row.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        announce: Callable[[bool], None],
        *,
        dataflow: DataFlow | None = None,
        insists: bool = False,
    ) -> None:
        self.compiled = compiled
        self.prover = Prover(compiled)
        self._announce = announce
        self._dataflow = dataflow
        self._insists = insists
        self._fitting = Cache[bool](FIRST_STAGES, Counters())

    def run_alone(self, call: Call) -> Outcome:
        started = time.perf_counter_ns()
        try:
            result = self._run(call.inputs)
        except Refusal as refusal:
            return refusal.with_traceback(None)  # whose frames hold the tensors
        outputs = [call.choose(result.outputs)]
        return Execution(
            outputs, result.cycles, result.seconds, 0, time.perf_counter_ns() - started, 0
        )

    def run_together(self, calls: Sequence[Call]) -> tuple[list[Outcome], Verdict]:
        """The calls differ only in their rows. A group that fails is halved until it does not."""
        if len(calls) == 1:
            return [self.run_alone(calls[0])], PROVED
        rows = [len(next(iter(call.inputs.values()))) for call in calls]
        verdict = self._verdict(_row_shapes(calls[0].inputs), [sum(rows), *rows])
        if not (verdict.proved or self._insists):
            return [self.run_alone(call) for call in calls], verdict
        if execution := self._run_merged(calls, rows):
            return [execution], verdict
        half = _power_of_two_below(len(calls))
        return self.run_together(calls[:half])[0] + self.run_together(calls[half:])[0], verdict

    def _run_merged(self, calls: Sequence[Call], rows: list[int]) -> Execution | None:
        started = time.perf_counter_ns()
        inputs = _joined([call.inputs for call in calls])
        merged = time.perf_counter_ns()
        try:
            if not self._fits(_shapes(inputs)):
                return None
            result = self._run_whole(inputs)
        except Refusal:
            return None
        if count_rows(result.outputs) != sum(rows):
            return None
        ran = time.perf_counter_ns()
        outputs = [
            _rows_of(call.choose(result.outputs), start, stop)
            for call, (start, stop) in zip(calls, pairwise([0, *accumulate(rows)]), strict=True)
        ]
        times = (merged - started, ran - merged, time.perf_counter_ns() - ran)
        return Execution(outputs, result.cycles, result.seconds, *times)

    def _run(self, inputs: Tensors) -> RunResult:
        if self._dataflow:
            self._announce(False)
            return run_step(self.compiled, self._dataflow, inputs)
        if self._fits(_shapes(inputs)) or not (sizes := self._fitting_parts(inputs)):
            return self._run_whole(inputs)
        bounds = pairwise([0, *accumulate(sizes)])
        parts = [self._run_whole(_rows_of(inputs, start, stop)) for start, stop in bounds]
        outputs, cycles, seconds = zip(*parts, strict=True)
        return RunResult(_joined(outputs), sum(cycles), sum(seconds))

    def _fitting_parts(self, inputs: Tensors) -> list[int]:
        """The rows of each part of a request that is too large. Empty if it cannot be split."""
        rows, shapes = count_rows(inputs) or 0, _row_shapes(inputs)
        if rows < 2 or not self._verdict(shapes, [rows]).proved:
            return []
        size = _power_of_two_below(rows)
        while size and not self._fits(with_rows(shapes, size)):
            size //= 2
        if not size:
            return []
        whole, rest = divmod(rows, size)
        sizes = [size] * whole + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1]
        fit = all(self._fits(with_rows(shapes, size)) for size in set(sizes))
        return sizes if fit and self._verdict(shapes, sizes).proved else []

    def _run_whole(self, inputs: Tensors) -> RunResult:
        self._announce(False)
        return self.compiled.run(inputs)

    def _fits(self, shapes: Mapping[str, Shape]) -> bool:
        """Compiles for shapes that are new. Cheaper than a refusal, which looks for remedies."""

        def compile() -> bool:
            self._announce(True)
            self.compiled.model.signature.check_names(shapes)
            estimate = self.compiled.executable(shapes).compiled.estimate
            return estimate.fits or not self.compiled.options.enforce_memory

        return self._fitting.get(tuple(shapes.items()), compile)

    def _verdict(self, shapes: RowShapes, sizes: Iterable[int]) -> Verdict:
        """Rows may be regrouped among runs of these sizes if each is so many runs of one row."""
        self._announce(True)
        verdicts = (self.prover.verdict(shapes, rows) for rows in dict.fromkeys(sizes))
        return next((verdict for verdict in verdicts if not verdict.proved), PROVED)


def _shapes(inputs: Tensors) -> dict[str, Shape]:
    return {name: x.shape for name, x in inputs.items()}


def _row_shapes(inputs: Tensors) -> RowShapes:
    return {name: x.shape[1:] for name, x in inputs.items()}


def _rows_of(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: x[start:stop] for name, x in tensors.items()}


def _joined(parts: Sequence[Tensors]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _power_of_two_below(count: int) -> int:
    return 1 << (count - 1).bit_length() - 1
