"""Conversions between element types."""

import ml_dtypes
import numpy as np

from engine.frontend.registry import chosen, element_type, operator
from engine.frontend.tensor import Tensor, apply, emit
from simulator.expr import operations as ops
from simulator.expr.tree import Cast, Expr
from simulator.ir.dtypes import FLOAT32, STRING, Array, DType, is_float, is_integer, working_type
from simulator.ir.errors import DeviceError
from simulator.primitives.bits import BitCast
from simulator.primitives.host import HostMap

POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
# What to add to a float32's 23 bits of fraction, so that they carry when it should round up.
CARRIES = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, element_type(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return emit(BitCast(element_type(to)), x)


def convert(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return emit(HostMap(_printed, STRING), x)
    if x.dtype == STRING:
        wide = np.dtype(f"{working_type(dtype).kind}8" if is_integer(dtype) else "f8")
        return convert(emit(HostMap(_parsed, wide, (wide,)), x), dtype, saturate, round_mode)
    if dtype == POWERS_OF_TWO:
        return _power_of_two(x.astype(FLOAT32), saturate, chosen("round_mode", round_mode, CARRIES))
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = apply(ops.clamp, x.as_float(), -largest, largest)
    if dtype.isbuiltin != 1 and x.dtype.isbuiltin != 1:  # ml_dtypes lacks some direct conversions
        x = x.widened()
    return x.astype(dtype)


def _power_of_two(x: Tensor, saturate: bool, carry: int) -> Tensor:
    """A float8e8m0 is a float32's exponent field alone, and 255 is its NaN."""

    def exponent(x: Expr, bits: Expr) -> Expr:
        rounded = ((bits & 0x7FFFFFFF) + carry) >> 23
        code = ops.select(0, ops.minimum(rounded, 254), abs(x) <= 2.0**-127)
        valid = ~ops.is_nan(x) if saturate else (abs(x) >= 2.0**-127) & (abs(x) <= 2.0**127)
        return Cast(ops.select(code, 255, valid), np.uint8)

    return emit(BitCast(POWERS_OF_TWO), apply(exponent, x, emit(BitCast(np.dtype(np.uint32)), x)))


def _printed(numbers: Array) -> Array:
    if not is_float(numbers.dtype):
        return numbers.astype(np.uint64 if numbers.dtype.kind == "u" else np.int64).astype(str)
    text = np.strings.mod("%.8g", numbers.astype(np.float64))
    return np.where(
        np.isnan(numbers), "NaN", np.where(np.isinf(numbers), np.strings.upper(text), text)
    )


def _parsed(strings: Array, dtype: DType) -> Array:
    """Whole numbers are read as such, since a float64 would lose the last digits of a long one."""
    text = np.strings.strip(strings.astype(np.dtypes.StringDType()))
    whole = np.strings.isdigit(np.strings.lstrip(text, "+-"))
    try:
        numbers: Array = strings.astype(np.float64).astype(dtype)
        numbers[whole] = strings[whole].astype(dtype)
    except (ValueError, OverflowError) as fault:  # the parser's two ways to reject a string
        raise DeviceError(f"each string must spell a number that fits {dtype}: {fault}") from fault
    return numbers
