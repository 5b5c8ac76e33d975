"""Operators that read or change a tensor's shape."""

from math import prod

import numpy as np

from engine.frontend.registry import Known, operator
from engine.frontend.tensor import Tensor, Traced, checked_axis, concatenate, emit
from simulator.dtypes import Array
from simulator.errors import DeviceError
from simulator.primitives.view import Slice


@operator("Identity")
def identity(x: Traced) -> Traced:
    return x


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Reshape")
def reshape(x: Tensor, shape: Known, *, allowzero: int = 0) -> Tensor:
    extents = [
        x.shape[at] if n == 0 and not allowzero else n for at, n in enumerate(shape.tolist())
    ]
    if extents.count(-1) == 1:
        rest = -prod(extents)
        if rest <= 0 or x.size % rest:
            raise DeviceError(f"cannot reshape {list(x.shape)} to {shape.tolist()}")
        extents[extents.index(-1)] = x.size // rest
    return x.reshape(extents)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape((prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Known) -> Tensor:
    return unsqueeze_by_attribute(x, axes=tuple(axes.ravel().tolist()))


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    extents = list(x.shape)
    for axis in sorted(checked_axis(axis, x.ndim + len(axes)) for axis in axes):
        extents.insert(axis, 1)
    return x.reshape(extents)


@operator("Transpose")
def transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return x.transpose(reversed(range(x.ndim)) if perm is None else perm)


@operator("Concat")
def concat(*tensors: Tensor, axis: int) -> Tensor:
    return concatenate(tensors, axis)


@operator("Slice", since=10)
def slice_(
    x: Tensor, starts: Known, ends: Known, axes: Known | None = None, steps: Known | None = None
) -> Tensor:
    ranges = list(map(range, x.shape))
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = x.axis(at if axes is None else int(axes[at]))
        step = 1 if steps is None else int(steps[at])
        # Going backwards from before the start, ONNX takes the first element; Python takes none.
        ranges[axis] = ranges[axis][max(start, -x.shape[axis]) : end : step]
    return emit(Slice(tuple(ranges)), x)


@operator("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.take(indices, axis)
