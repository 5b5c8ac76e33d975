"""Sums and means that do not drift, in any layout. The reduced axes stay, with extent 1.

numpy adds pairwise only along the axis that is innermost in memory. Along any other it adds in
sequence, and a million float32 terms then lose all but two digits.
"""

from math import prod

import numpy as np

from simulator.ir.dtypes import FLOAT64, Array, DType, Shape, is_float, is_integer, working_type

RUN = 32  # so many terms may be added in sequence


def running_type(dtype: DType) -> DType:
    """For a long sum that has to go in sequence, as a running total does."""
    if not is_float(dtype):
        return working_type(dtype)
    return np.dtype(np.longdouble) if dtype == FLOAT64 else FLOAT64


def total(x: Array, axes: Shape) -> Array:
    """Of floats, as float64."""
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):  # the longest leaves least to do
        x = _total_along(x, axis)
    return x.astype(FLOAT64, copy=False)


def _total_along(x: Array, axis: int) -> Array:
    """Sums runs of terms, then runs of those sums, and so on."""
    runs = x.shape[axis] // RUN
    if runs < 2 or x.dtype != FLOAT64:  # a narrower float's terms have digits to spare
        return np.asarray(np.add.reduce(x, axis, FLOAT64, keepdims=True))
    whole, rest = np.split(x, [runs * RUN], axis)
    in_runs = whole.reshape(*x.shape[:axis], runs, RUN, *x.shape[axis + 1 :])
    return _total_along(np.concatenate([in_runs.sum(axis + 1), rest], axis), axis)


def mean(x: Array, axes: Shape) -> Array:
    """Rounded to the type of `x`, the mean of equal numbers is exactly that number."""
    count = prod(x.shape[axis] for axis in axes)
    if is_integer(x.dtype):
        return _integer_mean(x, axes, max(1, count))
    found = total(x, axes) / count
    if x.dtype == FLOAT64 and count:  # it has no wider type to keep the sum exact
        least = x.min(axes, keepdims=True)
        return np.where(least == x.max(axes, keepdims=True), least, found)
    return found


def _integer_mean(x: Array, axes: Shape, count: int) -> Array:
    """Exact, and rounded toward zero. Dividing each term first keeps the sum from wrapping."""
    wide = x if x.dtype == np.uint64 else x.astype(np.int64)
    quotients, remainders = np.divmod(wide, count)
    carried, left_over = np.divmod(remainders.sum(axes, keepdims=True), count)
    floor = quotients.sum(axes, keepdims=True) + carried
    return np.asarray(floor + ((floor < 0) & (left_over > 0)))
