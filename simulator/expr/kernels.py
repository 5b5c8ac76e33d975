"""The elementwise kernels that numpy lacks. Like a ufunc's, their `out` may be an operand."""

import math

import numpy as np

from simulator.dtypes import Array, is_float


def select(if_true: Array, if_false: Array, condition: Array, out: Array) -> None:
    out[...] = np.where(condition, if_true, if_false)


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


def row_sum(x: Array, out: Array) -> None:
    if is_float(x.dtype):  # BLAS is several times faster than numpy's own sum on short rows
        np.matmul(x, np.ones((x.shape[-1], 1), x.dtype), out=out)
    else:
        np.add.reduce(x, axis=-1, keepdims=True, out=out)


def row_max(x: Array, out: Array) -> None:
    np.maximum.reduce(x, axis=-1, keepdims=True, out=out)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")
