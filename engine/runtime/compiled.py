"""A model on a device: compiles it for each set of shapes that it meets, and runs it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from engine.cache import Cache
from engine.errors import DoesNotFit, InvalidInput, InvalidModel
from engine.frontend.faults import refusing
from engine.frontend.marks import marks_for
from engine.frontend.model import Model, Symbol
from engine.frontend.parts import Part
from engine.frontend.segment import Form, Segment, trace_segment
from engine.frontend.trace import Rules
from engine.options import CompileOptions
from engine.plan.binder import KernelFault
from engine.runtime.executable import Executable, State, forms_of, owned
from engine.runtime.requests import checked_inputs, checked_shapes
from engine.runtime.segments import SegmentedRun
from engine.signature import Shapes
from simulator.device import Device
from simulator.ir.program import TensorType

# Segments after the first have a cache of their own, so that shapes which depend on data, and may
# never come again, cannot push out the shapes that callers send. They are much smaller.
FIRST_SEGMENTS = 512
LATER_SEGMENTS = 1024
RECORDINGS = 8192

Forms = Mapping[Symbol, Form]


@dataclass
class Counters:
    compiles: int = 0
    cache_hits: int = 0


class RunResult(NamedTuple):
    outputs: dict[str, Any]
    cycles: int
    seconds: float


class Overflow(DoesNotFit):
    """The bare fact. Whoever shows it to a user adds the remedies, from `engine.profile`."""

    def __init__(self, executable: Executable, shapes: Shapes | None) -> None:
        super().__init__("the model does not fit on the device")
        self.executable = executable
        self.shapes = shapes  # None where they came from data


class CompiledModel:
    def __init__(self, model: Model, device: Device, options: CompileOptions) -> None:
        self.model = model
        self.device = device
        self.options = options
        self.counters = Counters()
        self.announce: Callable[[bool], None] = lambda compiling: None
        self._whole = Part.whole(model.graph)
        self._marks = marks_for(model, options.recompute)
        self._recordings = Cache[Any](RECORDINGS)
        self._first_segments = Cache[Executable](FIRST_SEGMENTS)
        self._later_segments = Cache[Executable](LATER_SEGMENTS)

    def prepare(self, shapes: Shapes) -> None:
        executable = self.executable(shapes)
        if not self.admits(executable):
            raise Overflow(executable, shapes)
        with refusing("compiling the model"):
            self.device.in_turn(executable.plan.bind)

    def run(self, inputs: Mapping[str, Any]) -> RunResult:
        try:
            with refusing("running the model", InvalidInput):
                outputs, cycles = self.device.in_turn(self._run, inputs)
        except KernelFault as fault:
            known = self.model.signature.inputs_by_name
            sources = " and ".join(f"input {name!r}" for name in fault.inputs if name in known)
            raise InvalidInput(f"{fault}; check {sources}" if sources else str(fault)) from fault
        return RunResult(outputs, cycles, cycles / self.device.target.clock_hz)

    def executable(self, shapes: Shapes) -> Executable:
        """The first segment for these shapes. Nothing is run, and no activation is allocated."""
        with refusing("compiling the model"):
            return self.device.in_turn(self._first_segment, checked_shapes(self.model, shapes))

    def trace(self, shapes: Shapes, *, fold_all: bool = False) -> Segment:
        """The first segment as it is traced, before any pass."""
        return self.device.in_turn(self._trace_first, checked_shapes(self.model, shapes), fold_all)

    def admits(self, executable: Executable) -> bool:
        return executable.compiled.estimate.fits or not self.options.enforce_memory

    def _run(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        state, executable = self._checked(inputs)
        if not self.admits(executable):
            shapes = {s.name: x.shape for s, x in state.items() if isinstance(x, np.ndarray)}
            raise Overflow(executable, shapes if len(shapes) == len(state) else None)
        if executable.output_names:
            outputs, cycles = executable.run(state)
            return dict(zip(executable.output_names, outputs, strict=True)), cycles
        run = SegmentedRun(self._later_segment)
        state = run.finish(executable, state)
        return {symbol.name: owned(state[symbol]) for symbol in self._whole.results}, run.cycles

    def _checked(self, inputs: Mapping[str, Any]) -> tuple[State, Executable]:
        """Arrays of types that have an executable were checked when it was made."""
        state: State = {}
        key = []
        for symbol in self.model.graph.inputs:
            if type(x := inputs.get(symbol.name)) is np.ndarray:
                state[symbol] = x
                key.append((symbol, (x.shape, x.dtype)))
        if len(key) == len(inputs) and (executable := self._first_segments.find(tuple(key))):
            self.counters.cache_hits += 1
            return state, executable
        state = checked_inputs(self.model, inputs)
        return state, self._first_segment(forms_of(state))

    def _first_segment(self, forms: Forms) -> Executable:
        def compile() -> Executable:
            self.announce(True)
            executable = Executable(self._trace_first(forms, False), self.device, self.options)
            self.announce(False)
            return executable

        return self._cached(self._first_segments, tuple(forms.items()), compile)

    def _later_segment(self, part: Part, forms: Forms) -> Executable:
        def compile() -> Executable:
            try:
                segment = trace_segment(part, forms, self._rules(None, False), whole=False)
            except InvalidModel as fault:
                raise InvalidInput(f"the model cannot run on these inputs: {fault}") from fault
            return Executable(segment, self.device, self.options)

        executable = self._cached(self._later_segments, (part, *forms.items()), compile)
        if not self.admits(executable):
            raise Overflow(executable, None)
        return executable

    def _cached(
        self, cache: Cache[Executable], key: Hashable, compile: Callable[[], Executable]
    ) -> Executable:
        if executable := cache.find(key):
            self.counters.cache_hits += 1
            return executable
        executable = cache.put(key, compile())
        self.counters.compiles += 1
        return executable

    def _trace_first(self, forms: Forms, fold_all: bool) -> Segment:
        try:
            return trace_segment(self._whole, forms, self._rules(forms, fold_all))
        except InvalidModel as fault:
            if self.model.signature.is_static:
                raise
            raise InvalidInput(f"the model cannot run on {_described(forms)}: {fault}") from fault

    def _rules(self, inputs: Forms | None, fold_all: bool) -> Rules:
        return Rules(self.model.limits, self._recordings, self._marks(inputs), fold_all)


def _described(forms: Forms) -> str:
    shapes = {s.name: form.shape for s, form in forms.items() if isinstance(form, TensorType)}
    listed = ", ".join(f"{name!r} of shape {list(shape)}" for name, shape in shapes.items())
    empty = any(shape[:1] == (0,) for shape in shapes.values())
    return (listed or "these inputs") + (" (the batch is empty)" if empty else "")
