"""The elementwise kernels that numpy lacks.

Like a ufunc's, their `out` may be an operand, unless their operation says that it is not in place.
"""

import math
from functools import lru_cache

import numpy as np

from simulator.expr import sums
from simulator.ir.dtypes import Array, DType, is_float

SHORT_ROW = 16
LONG_ROW = 2048  # BLAS adds a dense row in several lanes, and each of those in sequence
GREATEST_OFFSET = 64  # of a mean, in units of an element's distance from it
GREATEST_TOTAL = 1e30  # well short of overflow
SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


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
    if _suits_blas(x):
        np.matmul(x, _ones(x.shape[-1], x.dtype), out)
    else:
        out[...] = sums.total(x, (x.ndim - 1,))


def row_mean(x: Array, out: Array) -> None:
    """A quick sum's rounding shows only in a row that lies close about its mean, as a flat one
    does. The first element tells, and it tells of an overflow too."""
    row_sum(x, out)
    np.divide(out, x.shape[-1], out)
    if not _all_within(out / (x[..., :1] - out), GREATEST_OFFSET):
        out[...] = sums.mean(x, (x.ndim - 1,))


def row_max(x: Array, out: Array) -> None:
    if x.shape[-1] <= SHORT_ROW < out.size // 8:  # numpy's reduction is slow to start each row
        out[...] = x[..., :1]
        for at in range(1, x.shape[-1]):
            np.maximum(out, x[..., at : at + 1], out=out)
    else:
        np.maximum.reduce(x, axis=-1, keepdims=True, out=out)


def row_sum_of_squares(x: Array, out: Array) -> None:
    if _suits_blas(x):
        np.vecdot(x, x, out[..., 0])
    else:
        row_sum(np.square(x), out)


def row_mean_of_squares(x: Array, out: Array) -> None:
    row_sum_of_squares(x, out)
    if _all_within(out, np.inf):
        np.divide(out, x.shape[-1], out)
    else:  # a mean may fit where its sum does not
        out[...] = sums.mean(np.square(x), (x.ndim - 1,))


def row_softmax(x: Array, undefined: Array, out: Array) -> None:
    """Subtracting each row's maximum costs as much as the rest, and is seldom needed: try first.

    A term that underflows does no harm if its row's total is 1 or more, since its result would
    underflow too.
    """
    totals = np.empty((*out.shape[:-1], 1), out.dtype)
    row_sum(np.exp(x, out), totals)
    is_sound = np.maximum.reduce(totals, None) < GREATEST_TOTAL and (
        np.minimum.reduce(totals, None) >= 1 or np.minimum.reduce(out, None) >= SMALLEST_NORMAL
    )
    np.divide(out, totals, out)
    if not is_sound:
        doubtful = ~((totals >= 1) & (totals < GREATEST_TOTAL))[..., 0]
        out[doubtful] = _shifted_softmax(np.broadcast_to(x, out.shape)[doubtful], undefined)


def _shifted_softmax(rows: Array, undefined: Array) -> Array:
    terms: Array = np.exp(rows - rows.max(axis=-1, keepdims=True))
    totals = terms.sum(axis=-1, keepdims=True)
    terms /= totals
    terms[np.isnan(totals[:, 0])] = undefined
    return terms


def _all_within(x: Array, bound: float) -> bool:
    """It may say no too soon, but is several times quicker than a maximum on so few numbers."""
    return bool(np.vdot(x, x) < bound * bound)


def _suits_blas(x: Array) -> bool:
    """It is several times faster than numpy's own sum, but would drift along a long row."""
    longest = LONG_ROW if x.strides[-1] == x.itemsize else sums.RUN
    return bool(x.shape[-1] <= longest)


@lru_cache(maxsize=16)
def _ones(count: int, dtype: DType) -> Array:
    return np.ones((count, 1), dtype)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")
