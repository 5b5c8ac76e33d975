"""Reductions, running totals, and the softmax family."""

from collections.abc import Callable, Sequence
from math import prod

from engine.frontend.parameters import KnownInt, KnownInts
from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor, apply, emit, iota
from simulator.expr import operations as ops
from simulator.ir.dtypes import FLOAT16
from simulator.primitives.reduce import Accumulate, ArgReduce, Combiner

Axes = Sequence[int]
Reducer = Callable[[Tensor, Axes], Tensor]
LARGEST_HALF = 65504


def _plain(combiner: Combiner) -> Reducer:
    return lambda x, axes: x.reduce(combiner, axes)


def _sum_of_squares(x: Tensor, axes: Axes) -> Tensor:
    return apply(ops.square, x.widened()).reduce("sum", axes)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    x = x.as_float()
    top = apply(lambda top: ops.select(top, 0, ops.is_finite(top)), x.reduce("max", axes))
    return apply(ops.log, apply(ops.exp, x - top).reduce("sum", axes)) + top


REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: apply(ops.absolute, x).reduce("sum", axes),
    "ReduceL2": lambda x, axes: apply(ops.sqrt, _sum_of_squares(x.as_float(), axes)),
    "ReduceLogSum": lambda x, axes: apply(ops.log, x.as_float().reduce("sum", axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _plain("max"),
    "ReduceMean": _plain("mean"),
    "ReduceMin": _plain("min"),
    "ReduceProd": _plain("product"),
    "ReduceSum": _plain("sum"),
    "ReduceSumSquare": _sum_of_squares,
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    """The axes were an attribute before they were an input."""

    def lowering(
        x: Tensor,
        given: KnownInts | None = None,
        *,
        axes: Axes = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        axes = list(map(x.axis, axes if given is None else given))
        if not (axes or noop_with_empty_axes):
            axes = range(x.ndim)
        result = reducer(x, axes).astype(x.dtype)
        return result if keepdims else result.without(axes)

    return lowering


def _arg_reduction(largest: bool) -> Callable[..., Tensor]:
    def lowering(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        axis = x.axis(axis)
        if select_last_index:
            found = x.shape[axis] - 1 - emit(ArgReduce(axis, largest), x.flip(axis))
        else:
            found = emit(ArgReduce(axis, largest), x)
        return found if keepdims else found.without([axis])

    return lowering


def _running(combiner: Combiner) -> Callable[..., Tensor]:
    def lowering(x: Tensor, axis: KnownInt, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = x.axis(axis)
        accumulate = Accumulate(combiner, along, bool(exclusive))
        return emit(accumulate, x.flip(along)).flip(along) if reverse else emit(accumulate, x)

    return lowering


for _name, _reducer in REDUCERS.items():
    operator(_name)(_reduction(_reducer))
operator("ArgMax")(_arg_reduction(largest=True))
operator("ArgMin")(_arg_reduction(largest=False))
operator("CumSum")(_running("sum"))
operator("CumProd")(_running("product"))


@operator("LogCumSumExp")
def running_log_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return emit(Accumulate("log_sum_exp", x.axis(axis)), x)


def softmax_over(x: Tensor, axes: Axes) -> Tensor:
    # Each term of the sum is at most 1, so only a very long one overflows a half.
    long = prod(x.shape[x.axis(axis)] for axis in axes) > LARGEST_HALF
    wide = x.widened() if long and x.dtype == FLOAT16 else x
    weights = apply(lambda x, top: ops.exp(x - top), wide, wide.reduce("max", axes))
    return (weights / weights.reduce("sum", axes)).astype(x.dtype)


def log_softmax_over(x: Tensor, axes: Axes) -> Tensor:
    """The largest term is 1, which would swamp the others: they are summed apart, for log1p."""
    wide = x.widened()
    shifted = wide - wide.reduce("max", axes)
    terms = apply(ops.exp, shifted)
    ones = apply(ops.floor, terms)
    rest = (terms - ones).reduce("sum", axes) + (ones.reduce("sum", axes) - 1)
    return (shifted - apply(ops.log1p, rest)).astype(x.dtype)


def hardmax_over(x: Tensor, axes: Axes) -> Tensor:
    """The axes must be neighbours."""
    first, end = axes[0], axes[-1] + 1
    merged = x.reshape((*x.shape[:first], prod(x.shape[first:end]), *x.shape[end:]))
    positions = iota(x.trace, merged.shape[first]).along(first, merged.ndim)
    winners = apply(ops.equal, emit(ArgReduce(first, largest=True), merged), positions)
    return winners.astype(x.dtype).reshape(x.shape)


def _register_softmax(name: str, over: Reducer) -> None:
    @operator(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return over(x, [x.axis(axis)])

    @operator(name)
    def along_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        return over(x, range(x.axis(axis), x.ndim))


_register_softmax("Softmax", softmax_over)
_register_softmax("LogSoftmax", log_softmax_over)
_register_softmax("Hardmax", hardmax_over)
