"""Converts a float32 program to half precision, as `precision=fp16` asks.

Inputs and outputs keep their types. Weights and activations are rounded to half. Sums are not:
their terms, their totals and what is computed from totals alone stay float32, so that a variance
neither overflows nor loses its epsilon.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from engine.passes.rewrite import drop_dead_code
from simulator.constant import Constant, derive
from simulator.dtypes import FLOAT16, FLOAT32, DType, is_integer
from simulator.expr import operations as ops
from simulator.expr.tree import Cast, Const, ConstHalf, Expr, Placeholder, rebuild
from simulator.primitives.bits import BitCast
from simulator.primitives.contraction import Convolution, MatMul
from simulator.primitives.host import HostMap
from simulator.primitives.map import Map
from simulator.primitives.reduce import Reduce
from simulator.primitives.view import View
from simulator.program import Node, Program, Value

HALF_MAX = float(np.finfo(np.float16).max)
# Masks use huge negative numbers. As -inf they would give NaN, times 0 or in a softmax over a
# whole masked row. This one still hides a score, and stays finite when two masks are added.
MASKED = -30_000.0


def _saturated(x: Expr) -> Expr:
    in_range = ops.select(MASKED, ops.minimum(x, HALF_MAX), x < -HALF_MAX)
    return Cast(ops.select(in_range, x, ops.is_finite(x)), FLOAT16)


SATURATE = Map((_saturated(Placeholder(1)),))
CASTS = {dtype: Map((Cast(Placeholder(1), dtype),)) for dtype in (FLOAT16, FLOAT32)}


def halve_precision(program: Program) -> Program:
    converter = _Converter(program)
    for node in program.nodes:
        converter.convert(node)
    outputs = tuple([converter.output(value) for value in program.outputs])
    return drop_dead_code(Program(program.inputs, tuple(converter.nodes), outputs))


class _Converter:
    def __init__(self, program: Program) -> None:
        self.nodes: list[Node] = []
        self._program = program
        self._made: dict[Value, Value] = {}  # what stands for each value of the old program
        self._casts: dict[Value, Value] = {}  # of the new program's values, to the other precision
        self._totals: set[Value] = set()
        stored = {v for node in program.nodes if not _sums(node) for v in node.inputs}
        self._terms = set(program.last_reads) - stored - set(program.outputs)

    def convert(self, node: Node) -> None:
        primitive = node.primitive
        variables = [value for value in node.inputs if value.constant is None]
        from_totals = bool(variables) and self._totals.issuperset(variables)
        if _sums(node) or (from_totals and isinstance(primitive, Map | View)):
            self._totals.update(node.outputs)
            self._emit(node, FLOAT32)
        elif isinstance(primitive, Map):
            self._convert_map(node, primitive, not self._totals.isdisjoint(variables))
        elif primitive.bodies or isinstance(primitive, BitCast | HostMap):
            self._emit(node, FLOAT32)
        else:
            self._emit(node, FLOAT16)

    def output(self, value: Value) -> Value:
        made = self._made.get(value, value)
        if value.dtype != FLOAT32 or value not in self._made:
            return made
        maker = self._program.producers[value]
        return self._cast(self._read(value, FLOAT16, maker), maker)

    def _convert_map(self, node: Node, codelet: Map, reads_totals: bool) -> None:
        if self._terms.issuperset(node.outputs):
            self._emit(node, FLOAT32)
        elif reads_totals:
            self._emit(node, FLOAT32)
            for value in node.outputs:
                self._made[value] = self._read(value, FLOAT16, node)
        else:
            self._emit(node, FLOAT16, _in_halves(codelet))

    def _emit(self, node: Node, precision: DType, codelet: Map | None = None) -> None:
        primitive = codelet or node.primitive
        inputs = tuple([self._read(value, precision, node) for value in node.inputs])
        types = zip(primitive.infer(inputs), node.outputs, strict=True)
        outputs = tuple([Value(*type, old.name) for type, old in types])
        self._made.update(zip(node.outputs, outputs, strict=True))
        self.nodes.append(Node(primitive, inputs, outputs, node.origins, node.mark))

    def _read(self, value: Value, precision: DType, reader: Node) -> Value:
        """What stands for an old value; in `precision`, if it was float32."""
        made = self._made.get(value, value)
        if value.dtype != FLOAT32 or made.dtype == precision:
            return made
        return self._cast(made, self._program.producers.get(value, reader), saturate=made is value)

    def _cast(self, value: Value, near: Node, *, saturate: bool = False) -> Value:
        """A value in the other precision. Inputs and constants saturate; results may overflow."""
        if value not in self._casts:
            if value.constant:
                self._casts[value] = Value.of(_halved(value.constant), value.name)
            else:
                dtype = FLOAT16 if value.dtype == FLOAT32 else FLOAT32
                result = self._casts[value] = Value(value.shape, dtype, value.name)
                codelet = SATURATE if saturate else CASTS[dtype]
                self.nodes.append(Node(codelet, (value,), (result,), near.origins, near.mark))
        return self._casts[value]


def _sums(node: Node) -> bool:
    """An integer product counts too: it is scaled down before a half can hold it."""
    if isinstance(node.primitive, MatMul | Convolution):
        return is_integer(node.outputs[0].dtype)
    return isinstance(node.primitive, Reduce) and node.primitive.combiner in ("sum", "mean")


def _halved(constant: Constant) -> Constant:
    """A tied weight's transpose stays a view of the one rounded weight."""
    if (recipe := constant.recipe) and recipe.primitive.keeps_every_element:
        return derive(recipe.primitive, [_halved(recipe.sources[0])])[0]
    return derive(SATURATE, [constant])[0]


@lru_cache(maxsize=2048)
def _in_halves(codelet: Map) -> Map:
    def halve(tree: Expr, operands: Sequence[Expr]) -> Expr | None:
        if isinstance(tree, Cast) and tree.dtype == FLOAT32:
            return Cast(operands[0], FLOAT16)
        if isinstance(tree, Const) and tree.dtype == FLOAT32:
            return ConstHalf(SATURATE.compute([np.array(tree.value, FLOAT32)])[0].item())
        return None

    return Map(rebuild(codelet.trees, halve))
