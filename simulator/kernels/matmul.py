"""Matrix products, through BLAS."""

from collections.abc import Callable, Sequence

import numpy as np

from simulator.dtypes import FLOAT64, Array, DType, is_integer, working_type
from simulator.primitive import Kernel
from simulator.workspace import Workspace

Binder = Callable[[Array, Array, Array, Workspace], Kernel]


def blas_type(dtype: DType) -> DType:
    """BLAS has only float32 and float64. Sums of narrow integers are exact in the second."""
    return FLOAT64 if is_integer(dtype) and dtype.itemsize <= 2 else working_type(dtype)


def in_blas_type(bind: Binder, operands: Sequence[Array], space: Workspace) -> Kernel:
    """Bind a product of two inputs into an output, converting them first and last if need be."""
    a, b, out = operands
    dtype = blas_type(a.dtype)
    if a.dtype == out.dtype == dtype:
        return bind(a, b, out, space)
    wide_a, wide_b, wide_out = (_scratch_like(array, dtype, space) for array in operands)
    multiply = bind(wide_a, wide_b, wide_out, space)

    def kernel(a: Array, b: Array, out: Array) -> None:
        wide_a[...], wide_b[...] = a, b
        multiply(wide_a, wide_b, wide_out)
        np.copyto(out, wide_out, casting="unsafe")

    return kernel


def _scratch_like(array: Array, dtype: DType, space: Workspace) -> Array:
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    scratch = space.scratch(tuple(array.shape[axis] for axis in order), dtype)
    return scratch.transpose(np.argsort(order))


def bind_matmul(a: Array, b: Array, out: Array, space: Workspace) -> Kernel:
    if b.ndim == 2 and a.ndim > 2 and a.size and a.flags.c_contiguous and out.flags.c_contiguous:
        depth, columns = b.shape  # one tall product is faster than a stack of short ones
        return lambda a, b, out: np.matmul(a.reshape(-1, depth), b, out.reshape(-1, columns))
    return np.matmul
