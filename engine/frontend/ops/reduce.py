"""Reductions, and the softmax family."""

from engine.frontend.registry import Known, operator
from engine.frontend.tensor import Tensor, apply
from simulator.expr import operations as ops


@operator("ReduceMean")
def reduce_mean(
    x: Tensor, given: Known | None = None, *, axes: tuple[int, ...] = (), keepdims: int = 1
) -> Tensor:
    chosen = axes if given is None else given.tolist()
    return x.reduce("mean", chosen or range(x.ndim), keepdims=bool(keepdims))


def softmax_over(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    weights = apply(lambda x, top: ops.exp(x - top), x, x.reduce("max", axes))
    return weights / weights.reduce("sum", axes)


@operator("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return softmax_over(x, (axis,))


@operator("Softmax")
def softmax_over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    return softmax_over(x, tuple(range(x.axis(axis), x.ndim)))
