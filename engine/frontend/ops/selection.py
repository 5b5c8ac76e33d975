"""Operators that choose elements by their values. Most have shapes that depend on the data."""

from functools import partial

import numpy as np

from engine.frontend.parameters import KnownInt
from engine.frontend.registry import operator
from engine.frontend.segment import Deferred
from engine.frontend.tensor import Tensor, emit
from simulator.ir.dtypes import INT64, STRING, Array
from simulator.primitives.gather import check_indices
from simulator.primitives.points import AlongAxis, Pick
from simulator.primitives.sort import TopK


@operator("TopK", since=10)
def top_k(
    x: Tensor, k: KnownInt, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """With `sorted` off any order will do, so the result is always sorted."""
    axis = x.axis(axis)
    indices = emit(TopK(axis, k, bool(largest)), x)
    return emit(Pick(AlongAxis(axis)), x, indices), indices


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return top_k(x, k, axis=axis)


@operator("NonZero")
def non_zero(x: Tensor) -> Array | Deferred:
    known = x.trace.known(x)
    return (
        Deferred(_coordinates_of_non_zeros, x)
        if known is None
        else _coordinates_of_non_zeros(known)
    )


def _coordinates_of_non_zeros(x: Array) -> Array:
    return np.ascontiguousarray(np.argwhere(x).T, INT64)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor | Deferred:
    source, along = (x.reshape([x.size]), 0) if axis is None else (x, x.axis(axis))
    if (known := x.trace.known(condition)) is not None:
        return source.take(x.like(np.flatnonzero(known), INT64), along)
    return Deferred(partial(_compressed, along), source, condition)


def _compressed(axis: int, x: Array, condition: Array) -> Array:
    kept = np.flatnonzero(condition)
    check_indices(kept[-1:], x.shape[axis])
    return x.take(kept, axis)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Deferred:
    source, along = (x.reshape([x.size]), 0) if axis is None else (x, x.axis(axis))
    return Deferred(lambda source: _unique(source, along, bool(sorted)), source)


def _unique(x: Array, axis: int, ascending: bool) -> tuple[Array, ...]:
    keys = x
    if x.dtype == STRING or x.dtype.kind == "V":  # numpy compares slices of its own numbers only
        keys = np.unique(x if x.dtype == STRING else x.astype(float), return_inverse=True)[1]
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    if not ascending:
        order = firsts.argsort()
        firsts, inverse, counts = firsts[order], order.argsort()[inverse], counts[order]
    return x.take(firsts, axis), firsts, inverse, counts
