"""Applies a codelet, such as a bias and an activation, as part of the product that feeds it."""

from functools import lru_cache

from engine.passes.rewrite import Sweep, replacing, rewrite
from simulator.expr.tree import Placeholder, substitute
from simulator.ir.program import Node, Program
from simulator.primitives.contraction import Convolution, MatMul
from simulator.primitives.epilogue import WithEpilogue
from simulator.primitives.map import Map


def fuse_epilogues(program: Program) -> Program:
    return rewrite(program, {Map: _fuse})


def _fuse(node: Node, sweep: Sweep) -> list[Node] | None:
    assert isinstance(node.primitive, Map)
    for at, value in reversed(list(enumerate(node.inputs))):
        product = sweep.sole_source(value, node)
        if (
            product
            and isinstance(product.primitive, MatMul | Convolution)
            and value.shape == node.outputs[0].shape
            and node.inputs.count(value) == 1
        ):
            others = node.inputs[:at] + node.inputs[at + 1 :]
            epilogue = operand_first(node.primitive, at, len(node.inputs))
            fused = WithEpilogue(product.primitive, epilogue)
            return [replacing([product, node], fused, *product.inputs, *others)]
    return None


@lru_cache(maxsize=2048)
def operand_first(codelet: Map, moved: int, count: int) -> Map:
    numbers = [*range(2, moved + 2), 1, *range(moved + 2, count + 1)]
    return Map(substitute(codelet.trees, [Placeholder(number) for number in numbers]))
