"""Rewrites a device program into the one that is fastest on the host."""

from dataclasses import replace

from engine.passes.fuse import fuse_maps
from engine.passes.pipeline import Pass
from engine.passes.rewrite import Sweep, rewrite
from simulator.constant import derive
from simulator.dtypes import is_float
from simulator.expr.operations import row_max, row_sum
from simulator.expr.tree import Placeholder
from simulator.kernels.convolution import weight_order
from simulator.primitives.contraction import Convolution
from simulator.primitives.epilogue import WithEpilogue
from simulator.primitives.map import Map
from simulator.primitives.reduce import Reduce
from simulator.primitives.relayout import Relayout
from simulator.program import Node, Program, Value


def split_epilogues(program: Program) -> Program:
    """An epilogue goes further on the host: it can join the row reductions after it."""

    def split(node: Node, _: Sweep) -> list[Node]:
        assert isinstance(node.primitive, WithEpilogue)
        return list(node.primitive.parts(node))

    return rewrite(program, {WithEpilogue: split})


def map_row_reductions(program: Program) -> Program:
    """As a map, a reduction over the last axis fuses with its neighbours. That makes one codelet
    of a softmax or a normalisation, however it was spelled."""

    def as_map(node: Node, _: Sweep) -> list[Node] | None:
        assert isinstance(node.primitive, Reduce)
        [x], row = node.inputs, Placeholder(1)
        if node.primitive.axes != (x.ndim - 1,) or x.shape[-1] < 2 or not is_float(x.dtype):
            return None
        trees = {"sum": row_sum(row), "mean": row_sum(row) / x.shape[-1], "max": row_max(row)}
        tree = trees.get(node.primitive.combiner)
        return None if tree is None else [replace(node, primitive=Map((tree,)))]

    return rewrite(program, {Reduce: as_map})


def lay_out_weights(program: Program) -> Program:
    def for_convolution(node: Node, _: Sweep) -> list[Node] | None:
        x, weights = node.inputs
        if weights.constant is None:
            return None
        [laid_out] = derive(Relayout(weight_order(weights.ndim)), [weights.constant])
        return [replace(node, inputs=(x, Value.of(laid_out)))]

    return rewrite(program, {Convolution: for_convolution})


HOST_PASSES: tuple[Pass, ...] = (split_epilogues, map_row_reductions, fuse_maps, lay_out_weights)


def tune(program: Program) -> Program:
    for transform in HOST_PASSES:
        program = transform(program)
    return program
