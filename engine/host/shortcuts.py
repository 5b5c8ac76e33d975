"""Cheaper spellings for parts of a codelet. Equal trees are one object, so a match is exact."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from engine.passes.rewrite import Sweep, rewrite
from simulator.dtypes import FLOAT32, DType
from simulator.expr import operations as ops
from simulator.expr.tree import Apply, Cast, Const, Expr, rebuild
from simulator.expr.types import infer_types
from simulator.primitives.map import Map
from simulator.program import Node, Program

# erf(x / √2) is near tanh(x Q(x²)), where Q(s) = A s + B + C / (s + D + E / (s + F)). The fit is
# minimax for the error of GELU, which is within 3e-7, and less in the tail where GELU is small.
A, B, C, D, E, F = 0.0162343747, 1.32073253, -7.34091484, 3.56219085, 238.311244, 22.7435166


def take_shortcuts(program: Program) -> Program:
    def shorten(node: Node, _: Sweep) -> list[Node] | None:
        assert isinstance(node.primitive, Map)
        shorter = _shortened(node.primitive, tuple([value.dtype for value in node.inputs]))
        return None if shorter == node.primitive else [replace(node, primitive=shorter)]

    return rewrite(program, {Map: shorten})


@lru_cache(maxsize=2048)
def _shortened(codelet: Map, inputs: tuple[DType, ...]) -> Map:
    types = infer_types(codelet.trees, inputs)

    def shorten(tree: Expr, operands: Sequence[Expr]) -> Expr | None:
        if not isinstance(tree, Apply) or types[tree] != FLOAT32:
            return None
        tree = Apply(tree.operation, *operands)
        shorter = (rule(tree) for rule in (_gelu, _softmax, _guarded_softmax, _sum_of_squares))
        return next((found for found in shorter if found is not None), None)

    return Map(rebuild(codelet.trees, shorten))


def _gelu(tree: Expr) -> Expr | None:
    if operands := _operands(tree, "gelu_erf"):
        return _twice_normal_cdf(operands[0]) * operands[0] * 0.5
    terms = _operands(tree, "add")
    for one, other in (terms, terms[::-1]) if terms else ():
        for scaled in _operands(other, "erf") if _number(one) == 1 else ():
            for operation, root in (("divide", math.sqrt(2)), ("multiply", math.sqrt(0.5))):
                factors = _operands(scaled, operation)
                if factors and math.isclose(_number(factors[1]) or 0, root, rel_tol=2e-7):
                    return _twice_normal_cdf(factors[0])
    return None


def _twice_normal_cdf(x: Expr) -> Expr:
    s = ops.square(x)
    return ops.tanh((C / (E / (s + F) + s + D) + B + s * A) * x) + 1


def _softmax(tree: Expr) -> Expr | None:
    x = _first_operand(tree, depth=3)
    terms = ops.exp(x - ops.row_max(x))
    return ops.row_softmax(x, math.nan) if tree is terms / ops.row_sum(terms) else None


def _guarded_softmax(tree: Expr) -> Expr | None:
    """A softmax is NaN along a whole row or nowhere in it."""
    if operands := _operands(tree, "select"):
        instead, x = operands[0], _first_operand(operands[1], depth=1)
        p = ops.row_softmax(x, math.nan)
        if _number(instead) is not None and tree is ops.select(instead, p, ops.is_nan(p)):
            return ops.row_softmax(x, instead)
    return None


def _sum_of_squares(tree: Expr) -> Expr | None:
    x = _first_operand(tree, depth=2)
    return ops.row_dot(x, x) if tree in (ops.row_sum(ops.square(x)), ops.row_sum(x * x)) else None


def _operands(tree: Expr, operation: str) -> tuple[Expr, ...]:
    return tree.operands if isinstance(tree, Apply) and tree.operation == operation else ()


def _first_operand(tree: Expr, depth: int) -> Expr:
    """Where a formula has its variable, if the tree is that formula."""
    return _first_operand(tree.operands[0], depth - 1) if depth and tree.operands else tree


def _number(tree: Expr) -> float | None:
    constant = tree.operands[0] if isinstance(tree, Cast) and tree.dtype == FLOAT32 else tree
    return constant.value if isinstance(constant, Const) else None
