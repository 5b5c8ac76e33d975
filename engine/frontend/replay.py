"""Lowers each kind of node once for given inputs, and replays the result for its like.

Layers repeat, and so does an exporter's shape arithmetic: most of a model's nodes have been
lowered before, in the same trace or in that for another shape.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from engine.frontend.tensor import Tensor
from engine.frontend.trace import Trace
from simulator.ir.constant import SMALL_BYTES, Constant
from simulator.ir.program import Node, Value


class Recording(NamedTuple):
    inputs: tuple[Value | None, ...]
    nodes: list[Node]
    foldable: dict[Value, Constant]
    results: list[Value]


def replay_key(trace: Trace, kind: Hashable, arguments: Sequence[Any]) -> Hashable | None:
    """All that a lowering can see. None where that includes a sequence."""
    key: list[Hashable] = [kind, trace.rules.fold_all]
    for x in arguments:
        if type(x) is Tensor:
            value = x.value
            key.append(value.constant or (value.shape, value.dtype, trace.foldable.get(value)))
        elif x is None:
            key.append(None)
        else:
            return None
    return tuple(key)


def record(
    trace: Trace, key: Hashable, arguments: Sequence[Any], start: int, results: Sequence[Any]
) -> None:
    """Keep what was traced from node `start` on, unless it might not hold for other inputs."""
    inputs = tuple([x and x.value for x in arguments])
    variables = [value for value in inputs if value and not value.constant]
    nodes = trace.nodes[start:]
    if len(set(variables)) < len(variables) or not all(n.primitive.pure for n in nodes):
        return
    if all(type(result) is Tensor for result in results):
        known = trace.foldable
        foldable = {v: known[v] for node in nodes for v in node.outputs if v in known}
        recording = Recording(inputs, nodes, foldable, [x.value for x in results])
        trace.rules.recordings.put(key, recording)


def replay(trace: Trace, recording: Recording, arguments: Sequence[Any]) -> list[Tensor]:
    now = {old: x.value for old, x in zip(recording.inputs, arguments, strict=True) if old}
    origins, name = (trace.node.origin,), trace.name
    for node in recording.nodes:
        inputs = tuple([now.get(old) or _constant(trace, old) for old in node.inputs])
        outputs = tuple([Value(old.shape, old.dtype, name) for old in node.outputs])
        now.update(zip(node.outputs, outputs, strict=True))
        trace.nodes.append(Node(node.primitive, inputs, outputs, origins, trace.mark))
    for old, constant in recording.foldable.items():
        trace.foldable[now[old]] = constant
    return [Tensor(trace, now.get(old) or _constant(trace, old)) for old in recording.results]


def _constant(trace: Trace, old: Value) -> Value:
    assert old.constant  # a lowering has nothing else to make its results from
    return trace.constant(old.constant, old.name if old.nbytes > SMALL_BYTES else "").value
