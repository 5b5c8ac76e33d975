"""Traces ONNX nodes for concrete shapes, as far as the shapes can be known.

Most models are one stage. Where a shape depends on data, the nodes that need it wait: the stage
ends with the values that they read, and they are traced once it has run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from engine.errors import EngineError, InvalidModel
from engine.frontend.model import Graph, OnnxNode, Symbol
from engine.frontend.registry import Lowering
from engine.frontend.tensor import Tensor, Traced
from engine.frontend.trace import Trace
from engine.limits import Limits
from simulator.constant import Constant
from simulator.program import Program, TensorType

# What a stage is traced for: a tensor's type or its very values, a sequence, or an empty optional.
Form: TypeAlias = "TensorType | Constant | tuple[Form, ...] | None"
# Where a value is once its stage has run: the position of a program output, or as for Form.
Place: TypeAlias = "int | Constant | list[Place] | None"

# A malformed node can trip its lowering in any of these ways.
LOWERING_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class NeedsValues(Exception):
    """Raised by a lowering that cannot go on without the values of these inputs of its node."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors


class Deferred:
    """Returned by a lowering whose results have shapes that depend on data. `function` runs on
    the host between stages, takes the arrays of `arguments`, and gives the node's outputs."""

    def __init__(self, function: Callable[..., Any], *arguments: Traced) -> None:
        self.function = function
        self.arguments = arguments


@dataclass(frozen=True)
class Inline:
    """Returned by a lowering that stands for a subgraph, whose nodes then take the node's place."""

    graph: Graph
    arguments: Sequence[Traced] = ()


class HostCall(NamedTuple):
    node: OnnxNode
    function: Callable[..., Any]
    arguments: list[Place]


@dataclass(frozen=True)
class Stage:
    """The program's inputs are the tensors of the forms that it was traced for, in order."""

    program: Program
    places: Mapping[Symbol, Place]  # of the results, and of all that the waiting nodes read
    waiting: tuple[OnnxNode, ...]
    pinned: frozenset[Symbol]  # the waiting nodes need their values, not just their shapes
    host_calls: tuple[HostCall, ...]

    @property
    def is_last(self) -> bool:
        return not (self.waiting or self.host_calls)


def trace_stage(
    nodes: Sequence[OnnxNode],
    results: Sequence[Symbol],
    forms: Mapping[Symbol, Form],
    limits: Limits,
    *,
    fold_all: bool = False,
) -> Stage:
    trace = Trace(limits, fold_all=fold_all)
    scope = Scope(trace, {s: _enter(trace, form, s.name) for s, form in forms.items()})
    scope.lower(nodes)
    return scope.close(results)


class Scope:
    """The values of the symbols traced so far, and the nodes that have to wait."""

    def __init__(self, trace: Trace, values: dict[Symbol, Traced]) -> None:
        self.trace = trace
        self.values = values
        self.pending: set[Symbol | None] = set()  # not known until this stage has run
        self.waiting: list[OnnxNode] = []
        self.pinned: set[Symbol] = set()
        self.deferred: list[tuple[OnnxNode, Deferred]] = []

    def read(self, symbol: Symbol | None) -> Traced:
        if symbol in self.values:
            return self.values[symbol]
        if symbol is None or symbol.constant is None:
            return None
        return self.trace.constant(symbol.constant, symbol.name)

    def lower(self, nodes: Sequence[OnnxNode]) -> None:
        for node in nodes:
            if self.pending and not self.pending.isdisjoint(node.reads):
                self._wait(node)
                continue
            try:
                self._lower(node)
            except NeedsValues as need:
                self.pinned.update(s for s in node.reads if self.read(s) in need.tensors)
                self._wait(node)
            except EngineError:
                raise
            except LOWERING_FAULTS as fault:
                raise InvalidModel(f"{node.origin}: {fault}") from fault

    def _wait(self, node: OnnxNode) -> None:
        self.waiting.append(node)
        self.pending.update(node.outputs)

    def _lower(self, node: OnnxNode) -> None:
        trace, lowering = self.trace, node.lowering
        trace.node = node
        trace.name = next((symbol.name for symbol in node.outputs if symbol), "")
        arguments: list[Any] = [self.read(symbol) for symbol in node.inputs]
        unknown = []
        for at in lowering.known_inputs:
            if at < len(arguments) and (tensor := arguments[at]) is not None:
                arguments[at] = trace.known(tensor)
                if arguments[at] is None:
                    unknown.append(tensor)
        if unknown:
            raise NeedsValues(*unknown)
        keywords = {**node.attributes, "trace": trace} if lowering.takes_trace else node.attributes
        results = lowering.function(*arguments, **keywords)
        if isinstance(results, Inline):
            self._splice(node, results)
        elif isinstance(results, Deferred):
            self.deferred.append((node, results))
            self.pending.update(node.outputs)
        else:
            self._bind(node, results if isinstance(results, tuple) else (results,))

    def _bind(self, node: OnnxNode, results: Sequence[Any]) -> None:
        if len(results) < len(node.outputs):
            raise ValueError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        for symbol, result in zip(node.outputs, results, strict=False):
            if symbol is None:
                continue
            if isinstance(result, np.ndarray):
                result = self.trace.constant(result, symbol.name)
            elif isinstance(result, Tensor) and result.value.name == self.trace.name:
                result.value.name = symbol.name
            self.values[symbol] = result

    def _splice(self, node: OnnxNode, inline: Inline) -> None:
        self.values.update(zip(inline.graph.inputs, inline.arguments, strict=True))
        hand_over = [
            OnnxNode(node.origin, _IDENTITY, (inner,), (outer,), {})
            for inner, outer in zip(inline.graph.outputs, node.outputs, strict=True)
        ]
        self.lower([*inline.graph.nodes, *hand_over])

    def close(self, results: Sequence[Symbol]) -> Stage:
        is_last = not self.pending
        outputs: list[Tensor] = []

        def place(traced: Traced) -> Place:
            if not isinstance(traced, Tensor):
                return None if traced is None else [place(item) for item in traced]
            if traced.constant and not is_last:
                return traced.constant
            outputs.append(traced)
            return len(outputs) - 1

        wanted = dict.fromkeys([*results, *(s for node in self.waiting for s in node.reads)])
        places = {s: place(self.read(s)) for s in wanted if is_last or s in self.values}
        calls = tuple(
            HostCall(node, call.function, [place(argument) for argument in call.arguments])
            for node, call in self.deferred
        )
        program = self.trace.finish(outputs)
        return Stage(program, places, tuple(self.waiting), frozenset(self.pinned), calls)


_IDENTITY = Lowering(lambda x: x)


def _enter(trace: Trace, form: Form, name: str) -> Traced:
    if isinstance(form, TensorType):
        return trace.input(form, name)
    if isinstance(form, Constant):
        return trace.constant(form, name)
    return None if form is None else [_enter(trace, item, name) for item in form]
