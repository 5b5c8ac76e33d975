"""The elementwise kernels that numpy lacks.

Like a ufunc's, their `out` may be an operand, unless their operation says that it is not in place.
"""

import math
from functools import lru_cache

import numpy as np

from simulator.ir.dtypes import Array, DType, is_float

# Between these, a sum of exponentials has not overflowed, and its terms that vanished do not count.
LEAST_TOTAL, GREATEST_TOTAL = 1e-6, 1e30
SHORT_ROW = 16


def select(if_true: Array, if_false: Array, condition: Array, out: Array) -> None:
    if out.dtype.kind in "cO":
        out[...] = np.where(condition, if_true, if_false)
    else:  # on the bits, with no branch to mispredict
        bits, otherwise = _unsigned(out), _unsigned(if_false)
        np.bitwise_xor(_unsigned(if_true), otherwise, bits)
        np.multiply(bits, condition, bits)
        np.bitwise_xor(bits, otherwise, bits)


def erf(x: Array, out: Array) -> None:
    """To double precision, by the series of positive terms (Abramowitz and Stegun, 7.1.6)."""
    x = np.clip(x, -6.0, 6.0)  # erf(6) rounds to 1
    twice_square = 2 * x * x
    total = np.ones_like(x)
    for odd in range(241, 1, -2):
        total = 1 + total * twice_square / odd
    out[...] = np.clip(2 / math.sqrt(math.pi) * x * np.exp(-x * x) * total, -1, 1)


def round_half_away(x: Array, out: Array) -> None:
    whole = np.trunc(x)
    out[...] = np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def power(base: Array, exponent: Array, out: Array) -> None:
    if is_float(out.dtype):
        np.power(base, exponent, out=out)
    else:  # numpy refuses negative powers of integers; they truncate to 0 unless the base is ±1
        magnitude = np.power(base, abs(exponent))
        out[...] = np.where((exponent >= 0) | (abs(base) == 1), magnitude, 0)


def popcount(x: Array, out: Array) -> None:
    out[...] = np.bitwise_count(_unsigned(x))


def count_leading_zeros(x: Array, out: Array) -> None:
    smeared = _unsigned(x)
    bits = 8 * x.itemsize
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    out[...] = bits - np.bitwise_count(smeared)


def shift_right_logical(x: Array, count: Array, out: Array) -> None:
    np.right_shift(_unsigned(x), _unsigned(count), out=_unsigned(out))


def shift_right_sign_extend(x: Array, count: Array, out: Array) -> None:
    signed = f"i{x.itemsize}"
    np.right_shift(x.view(signed), count.view(signed), out=out.view(signed))


def half_scale(x: Array, out: Array) -> None:
    """The power of two that makes the last place of a half 1, near this float32."""
    bits = _unsigned(out)
    np.bitwise_and(_unsigned(x), 0xFF << 23, bits)
    np.subtract((2 * 127 + 10) << 23, bits, bits)  # 2^e becomes 2^(10 - e)
    np.minimum(bits, (127 + 24) << 23, out=bits)  # subnormal halves are 2^-24 apart


def row_sum(x: Array, out: Array) -> None:
    if is_float(x.dtype):  # BLAS is several times faster than numpy's own sum on short rows
        np.matmul(x, _ones(x.shape[-1], x.dtype), out)
    else:
        np.add.reduce(x, axis=-1, keepdims=True, out=out)


def row_max(x: Array, out: Array) -> None:
    if x.shape[-1] <= SHORT_ROW < out.size // 8:  # numpy's reduction is slow to start each row
        out[...] = x[..., :1]
        for at in range(1, x.shape[-1]):
            np.maximum(out, x[..., at : at + 1], out=out)
    else:
        np.maximum.reduce(x, axis=-1, keepdims=True, out=out)


def row_dot(a: Array, b: Array, out: Array) -> None:
    np.vecdot(a, b, out[..., 0])


def row_softmax(x: Array, undefined: Array, out: Array) -> None:
    """Subtracting each row's maximum costs as much as the rest, and is seldom needed: try first."""
    ones = _ones(x.shape[-1], x.dtype)
    totals = np.exp(x, out) @ ones
    if (
        np.minimum.reduce(totals, None) > LEAST_TOTAL
        and np.maximum.reduce(totals, None) < GREATEST_TOTAL
    ):
        np.multiply(out, np.reciprocal(totals, totals), out)
    else:
        np.subtract(x, x.max(axis=-1, keepdims=True), out)
        totals = np.exp(out, out) @ ones
        np.divide(out, totals, out)
        np.copyto(out, undefined, where=np.isnan(totals))


@lru_cache(maxsize=16)
def _ones(count: int, dtype: DType) -> Array:
    return np.ones((count, 1), dtype)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")
