"""Arithmetic, comparison and logic."""

from collections.abc import Callable
from functools import reduce

from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply, concatenate, emit
from simulator.expr import operations as ops
from simulator.expr.tree import Cast, Expr
from simulator.ir.dtypes import FLOAT64, is_float, is_integer, kind, working_type
from simulator.primitives.divisor import CheckDivisor, check_divisor
from simulator.primitives.map import broadcast_shape

UNARY = {
    "Abs": ops.absolute,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.bitwise_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.is_nan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negate,
    "Not": ops.logical_not,
    "Reciprocal": ops.inverse,
    "Relu": ops.relu,
    "Round": ops.nearby_int,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.signum,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
}
BINARY = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Greater": ops.greater_than,
    "GreaterOrEqual": ops.greater_than_equal,
    "Less": ops.less_than,
    "LessOrEqual": ops.less_than_equal,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "Sub": ops.subtract,
    "Xor": ops.not_equal,
}
VARIADIC = {"Max": ops.maximum, "Min": ops.minimum}
SMALL_POWERS: dict[float, Callable[[Expr], Expr]] = {
    2: ops.square,
    3: lambda x: ops.square(x) * x,
    4: lambda x: ops.square(ops.square(x)),
}


def _unary(operation: ops.Operation) -> Callable[[Tensor], Tensor]:
    return lambda x: apply(operation, x)


def _binary(operation: ops.Operation) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: apply(operation, a, b)


def _variadic(operation: ops.Operation) -> Callable[..., Tensor]:
    return lambda first, *rest: reduce(_binary(operation), rest, first)


for _table, _lowering in ((UNARY, _unary), (BINARY, _binary), (VARIADIC, _variadic)):
    for _name, _operation in _table.items():
        operator(_name)(_lowering(_operation))


@operator("Sum")
def total(first: Tensor, *rest: Tensor) -> Tensor:
    """One codelet, so that a sum of halves is rounded once."""
    return apply(lambda *terms: reduce(ops.add, terms), first, *rest) if rest else first


@operator("Mean")
def mean(first: Tensor, *rest: Tensor) -> Tensor:
    if is_integer(first.dtype):  # their sum might wrap
        shape = broadcast_shape(first.shape, *(x.shape for x in rest))
        stacked = concatenate([x.broadcast_to((1, *shape)) for x in (first, *rest)], 0)
        return stacked.reduce("mean", [0], keepdims=False)
    return apply(lambda *terms: reduce(ops.add, terms) / len(terms), first, *rest)


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    """Before opset 13 it took integers too."""
    return apply(ops.erf, x if is_float(x.dtype) else x.astype(FLOAT64)).astype(x.dtype)


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    scalar = y.constant if y.size == 1 and y.ndim <= x.ndim else None
    if scalar and (formula := SMALL_POWERS.get(scalar.array.item())):
        return apply(formula, x)
    if x.dtype == y.dtype:
        return apply(ops.power, x, y)
    common = FLOAT64 if is_float(y.dtype) and not is_float(x.dtype) else working_type(x.dtype)
    return apply(lambda a, b: Cast(Cast(a, common) ** Cast(b, common), x.dtype), x, y)


def _checked_divisor(a: Tensor, b: Tensor) -> Tensor:
    """A constant is checked now, and costs a run nothing."""
    if not is_integer(b.dtype) or not a.size:
        return b
    if (known := b.trace.known(b)) is None:
        return emit(CheckDivisor(), b)
    check_divisor(known)
    return b


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / _checked_divisor(a, b)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    remainder = chosen("fmod", fmod, {0: ops.floor_remainder, 1: ops.remainder})
    return apply(remainder, a, _checked_divisor(a, b))


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    right = ops.shift_right_sign_extend if kind(x.dtype) == "i" else ops.shift_right
    shift = chosen("direction", direction, {"LEFT": ops.shift_left, "RIGHT": right})
    return apply(shift, x, count)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return apply(ops.is_inf, x)
    negative, positive = bool(detect_negative), bool(detect_positive)
    return apply(lambda x: ops.is_inf(x) & ops.select(negative, positive, x < 0), x)


@operator("Where")
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return apply(ops.select, if_true, if_false, condition)


@operator("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is None:
        return x if high is None else apply(ops.minimum, x, high)
    return apply(ops.maximum, x, low) if high is None else apply(ops.clamp, x, low, high)


@operator("Clip")
def clip_by_attribute(
    x: Tensor, *, min: float = -3.4028235e38, max: float = 3.4028235e38
) -> Tensor:
    return apply(ops.clamp, x, min, max)
