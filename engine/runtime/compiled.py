"""A model on a device: compiles it for each set of shapes that it meets, and runs it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from engine.errors import InvalidInput, InvalidModel
from engine.frontend.model import Model, OnnxNode, Symbol
from engine.frontend.stage import Form, Stage, trace_stage
from engine.graph import GraphView, view_graph
from engine.options import CompileOptions
from engine.runtime.cache import Cache, Counters
from engine.runtime.executable import Executable, form_of
from engine.runtime.requests import Shapes, checked_inputs, checked_shapes
from simulator.device import Device
from simulator.program import TensorType

# Stages after the first have a cache of their own, so that shapes which depend on data, and may
# never come again, cannot push out the shapes that callers send.
FIRST_STAGES = 512
LATER_STAGES = 128


class RunResult(NamedTuple):
    outputs: dict[str, Any]
    cycles: int
    seconds: float


class CompiledModel:
    def __init__(self, model: Model, device: Device, options: CompileOptions) -> None:
        self.model = model
        self.device = device
        self.options = options
        self.counters = Counters()
        self._first_stages = Cache[Executable](FIRST_STAGES, self.counters)
        self._later_stages = Cache[Executable](LATER_STAGES, self.counters)

    def prepare(self, shapes: Shapes) -> None:
        with self.device.turn():
            self.executable(shapes).plan.bind()

    def run(self, inputs: Mapping[str, Any]) -> RunResult:
        state = checked_inputs(self.model, inputs)
        with self.device.turn():
            executable = self._first_stage({s: form_of(data) for s, data in state.items()})
            state, cycles = executable.run(state)
            while not executable.stage.is_last:
                forms = {symbol: form_of(data) for symbol, data in state.items()}
                executable = self._later_stage(executable.stage.waiting, forms)
                state, more = executable.run(state)
                cycles += more
        outputs = {symbol.name: state[symbol] for symbol in self.model.graph.outputs}
        return RunResult(outputs, cycles, cycles / self.device.target.clock_hz)

    def graph(self, shapes: Shapes) -> GraphView:
        stage = self.executable(shapes).stage
        named = stage.is_last and all(isinstance(place, int) for place in stage.places.values())
        names = [symbol.name for symbol in stage.places] if named else []
        return view_graph(stage.program, names, complete=stage.is_last)

    def executable(self, shapes: Shapes) -> Executable:
        """The first stage for these shapes. Nothing is run, and no activation is allocated."""
        with self.device.turn():
            return self._first_stage(checked_shapes(self.model, shapes))

    def trace(self, shapes: Shapes, *, fold_all: bool = False) -> Stage:
        """The first stage as it is traced, before any pass."""
        with self.device.turn():
            return self._trace(self.model.graph.nodes, checked_shapes(self.model, shapes), fold_all)

    def _first_stage(self, forms: Mapping[Symbol, Form]) -> Executable:
        nodes = self.model.graph.nodes
        return self._first_stages.get(tuple(forms.items()), lambda: self._compile(nodes, forms))

    def _later_stage(self, nodes: tuple[OnnxNode, ...], forms: Mapping[Symbol, Form]) -> Executable:
        return self._later_stages.get((nodes, *forms.items()), lambda: self._compile(nodes, forms))

    def _compile(self, nodes: tuple[OnnxNode, ...], forms: Mapping[Symbol, Form]) -> Executable:
        return Executable(self._trace(nodes, forms, False), self.device, self.options)

    def _trace(
        self, nodes: tuple[OnnxNode, ...], forms: Mapping[Symbol, Form], fold_all: bool
    ) -> Stage:
        model = self.model
        try:
            return trace_stage(nodes, model.graph.outputs, forms, model.limits, fold_all=fold_all)
        except InvalidModel as fault:
            if model.signature.is_static and nodes is model.graph.nodes:
                raise
            raise InvalidInput(f"the model cannot run on {_described(forms)}: {fault}") from fault


def _described(forms: Mapping[Symbol, Form]) -> str:
    shapes = {s.name: form.shape for s, form in forms.items() if isinstance(form, TensorType)}
    listed = ", ".join(f"{name!r} of shape {list(shape)}" for name, shape in shapes.items())
    empty = any(shape[:1] == (0,) for shape in shapes.values())
    return (listed or "these inputs") + (" (the batch is empty)" if empty else "")
