"""Runs requests on a compiled model: several as one, or one in several parts."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from engine.batching.execution import Call, Execution, Tensors, count_samples
from engine.batching.proof import PROVED
from engine.batching.prover import Prover, SampleShapes, with_samples
from engine.batching.ruling import Ruling
from engine.dataflow import DataFlow
from engine.errors import EngineError, Refusal
from engine.runtime.compiled import CompiledModel, Overflow, RunResult
from engine.runtime.steps import run_step
from simulator.ir.dtypes import Array, Shape

Outcome = Execution | EngineError


class Runner:
    """`announce` is told before each step whether it compiles (true) or runs (false).

    A runner that `insists` merges without a proof, provided each output has a batch axis.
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
        self._announce = compiled.announce = announce
        self._dataflow = dataflow
        self._insists = insists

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

    def run_together(self, calls: Sequence[Call]) -> tuple[list[Outcome], Ruling]:
        """The calls differ only in batch size. A group that fails is halved until it does not."""
        if len(calls) == 1:
            return [self.run_alone(calls[0])], PROVED
        samples = [len(next(iter(call.inputs.values()))) for call in calls]
        ruling = self._ruling(_sample_shapes(calls[0].inputs), [sum(samples), *samples])
        if not (ruling.proved or self._insists):
            return [self.run_alone(call) for call in calls], ruling
        if execution := self._run_merged(calls, samples):
            return [execution], ruling
        half = _power_of_two_below(len(calls))
        return self.run_together(calls[:half])[0] + self.run_together(calls[half:])[0], ruling

    def _run_merged(self, calls: Sequence[Call], samples: list[int]) -> Execution | None:
        started = time.perf_counter_ns()
        inputs = _joined([call.inputs for call in calls])
        merged = time.perf_counter_ns()
        try:
            result = self._run_whole(inputs)
        except Refusal:
            return None
        if count_samples(result.outputs) != sum(samples):
            return None
        ran = time.perf_counter_ns()
        outputs = [
            _samples_of(call.choose(result.outputs), start, stop)
            for call, (start, stop) in zip(calls, pairwise([0, *accumulate(samples)]), strict=True)
        ]
        times = (merged - started, ran - merged, time.perf_counter_ns() - ran)
        return Execution(outputs, result.cycles, result.seconds, *times)

    def _run(self, inputs: Tensors) -> RunResult:
        if self._dataflow:
            self._announce(False)
            return run_step(self.compiled, self._dataflow, inputs)
        try:
            return self._run_whole(inputs)
        except Overflow:
            if not (sizes := self._fitting_parts(inputs)):
                raise
        bounds = pairwise([0, *accumulate(sizes)])
        parts = [self._run_whole(_samples_of(inputs, start, stop)) for start, stop in bounds]
        outputs, cycles, seconds = zip(*parts, strict=True)
        return RunResult(_joined(outputs), sum(cycles), sum(seconds))

    def _fitting_parts(self, inputs: Tensors) -> list[int]:
        """The samples of each part of a request that is too large. Empty if it cannot be split."""
        samples, shapes = count_samples(inputs) or 0, _sample_shapes(inputs)
        if samples < 2 or not self._ruling(shapes, [samples]).proved:
            return []
        size = _power_of_two_below(samples)
        while size and not self._fits(with_samples(shapes, size)):
            size //= 2
        if not size:
            return []
        whole, rest = divmod(samples, size)
        sizes = [size] * whole + [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1]
        fit = all(self._fits(with_samples(shapes, size)) for size in set(sizes))
        return sizes if fit and self._ruling(shapes, sizes).proved else []

    def _run_whole(self, inputs: Tensors) -> RunResult:
        self._announce(False)
        return self.compiled.run(inputs)

    def _fits(self, shapes: Mapping[str, Shape]) -> bool:
        return self.compiled.admits(self.compiled.executable(shapes))

    def _ruling(self, shapes: SampleShapes, sizes: Iterable[int]) -> Ruling:
        """Samples may be regrouped among runs of these sizes if each is so many runs of one."""
        self._announce(True)
        rulings = (self.prover.ruling(shapes, samples) for samples in dict.fromkeys(sizes))
        return next((ruling for ruling in rulings if not ruling.proved), PROVED)


def _sample_shapes(inputs: Tensors) -> SampleShapes:
    return {name: x.shape[1:] for name, x in inputs.items()}


def _samples_of(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: x[start:stop] for name, x in tensors.items()}


def _joined(parts: Sequence[Tensors]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _power_of_two_below(count: int) -> int:
    return 1 << (count - 1).bit_length() - 1
