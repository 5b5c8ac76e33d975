"""Merges chains of transposes and reshapes. Those that cancel are left as no-ops."""

from engine.passes.rewrite import Sweep, replacing, rewrite
from simulator.ir.program import Node, Program, Value
from simulator.primitives.map import Map, broadcast_shape
from simulator.primitives.view import Broadcast, Reshape, Transpose, View


def merge_views(program: Program) -> Program:
    return rewrite(program, {Reshape: _reshape, Transpose: _transpose, Map: _skip_broadcasts})


def _source(value: Value, kind: type[View], sweep: Sweep) -> Node | None:
    source = sweep.producers.get(value)
    return source if source and isinstance(source.primitive, kind) else None


def _look_through(inner: Node, sweep: Sweep) -> Value:
    """The input of `inner`, which a node will now read in the place of its result."""
    [x] = inner.inputs
    if sweep.read_counts.get(inner.outputs[0], 1) > 1:
        sweep.read_counts[x] = sweep.read_counts.get(x, 1) + 1
    return x


def _transpose(node: Node, sweep: Sweep) -> list[Node] | None:
    inner = _source(node.inputs[0], Transpose, sweep)
    if inner is None:
        return None
    assert isinstance(inner.primitive, Transpose) and isinstance(node.primitive, Transpose)
    order = tuple(inner.primitive.order[axis] for axis in node.primitive.order)
    return [replacing([inner, node], Transpose(order), _look_through(inner, sweep))]


def _reshape(node: Node, sweep: Sweep) -> list[Node] | None:
    if inner := _source(node.inputs[0], Reshape, sweep):
        return [replacing([inner, node], node.primitive, _look_through(inner, sweep))]
    return _matrix_transpose(node, sweep)


def _matrix_transpose(node: Node, sweep: Sweep) -> list[Node] | None:
    """Flattening the leading axes, transposing each matrix and unflattening is one transpose."""
    middle = sweep.sole_source(node.inputs[0], node)
    if middle is None or middle.primitive != Transpose((0, 2, 1)):
        return None
    first = sweep.sole_source(middle.inputs[0], middle)
    if first is None or not isinstance(first.primitive, Reshape):
        return None
    [x] = first.inputs
    rows, columns = middle.inputs[0].shape[1:]
    if x.shape[-2:] != (rows, columns) or node.outputs[0].shape != (*x.shape[:-2], columns, rows):
        return None
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    merged = replacing([first, middle, node], Transpose(order), x)
    return _transpose(merged, sweep) or [merged]


def _skip_broadcasts(node: Node, sweep: Sweep) -> list[Node] | None:
    """A map broadcasts its operands itself."""
    inputs, skipped = list(node.inputs), []
    for at, value in enumerate(node.inputs):
        if inner := _source(value, Broadcast, sweep):
            shapes = [other.shape for other in (*inputs[:at], *inner.inputs, *inputs[at + 1 :])]
            if broadcast_shape(*shapes) == node.outputs[0].shape:
                inputs[at] = _look_through(inner, sweep)
                skipped.append(inner)
    return [replacing([*skipped, node], node.primitive, *inputs)] if skipped else None
