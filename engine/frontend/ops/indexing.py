"""Gathering and scattering."""

import numpy as np

from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply, emit, iota
from simulator.expr import operations as ops
from simulator.ir.dtypes import FLOAT64, is_float, kind
from simulator.ir.errors import DeviceError
from simulator.primitives.points import Addressing, AlongAxis, ByCoordinates, Pick, Scatter
from simulator.primitives.reduce import Combiner

REDUCTIONS: dict[str, Combiner | None] = {
    "none": None,
    "add": "sum",
    "mul": "product",
    "max": "max",
    "min": "min",
    "mean": "mean",
}


def _at_points(
    primitive: Pick | Scatter, data: Tensor, indices: Tensor, *updates: Tensor
) -> Tensor:
    result = emit(primitive, data, indices, *updates)
    if (known := indices.known_if_cheap()) is not None:
        primitive.addressing.points(data.shape, known)  # refuses any that are out of range
    return result


@operator("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.take(indices, axis)


@operator("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _at_points(Pick(AlongAxis(data.axis(axis))), data, indices)


@operator("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    addressing = ByCoordinates(batch_dims)
    known = indices.known_if_cheap()
    if known is None:
        return emit(Pick(addressing), data, indices)
    # Exporters index a mask so. As a plain gather it is faster, and can be proved safe to batch.
    Pick(addressing).infer([data.value, indices.value])
    table, offsets = addressing.points(data.shape, known)
    return data.reshape(table).take(data.trace.constant(offsets), 0)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(AlongAxis(data.axis(axis)), reduction, data, indices, updates)


@operator("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    if indices.extent(-1):
        return _scatter(ByCoordinates(), reduction, data, indices, updates)
    # No coordinates address all of the data, as the one coordinate along a new axis does.
    zeros = indices.zero().broadcast_to((*indices.shape[:-1], 1))
    whole = _scatter(ByCoordinates(), reduction, data.reshape((1, *data.shape)), zeros, updates)
    return whole.without([0])


def _scatter(
    addressing: Addressing, reduction: str, data: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    combiner = chosen("reduction", reduction, REDUCTIONS)
    if combiner != "mean":
        return _at_points(Scatter(addressing, combiner), data, indices, updates)
    if kind(data.dtype) not in "fiu":
        raise DeviceError(f"cannot take the mean of {data.dtype}")
    wide = FLOAT64 if is_float(data.dtype) else np.dtype(f"{kind(data.dtype)}8")
    add, one = Scatter(addressing, "sum"), data.like(1, wide)
    totals = _at_points(add, data.astype(wide), indices, updates.astype(wide))
    counts = emit(add, one.broadcast_to(data.shape), indices, one.broadcast_to(updates.shape))
    return apply(ops.divide if is_float(wide) else ops.floor_divide, totals, counts).astype(
        data.dtype
    )


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = cache.axis(axis)
    positions = iota(cache.trace, update.extent(axis)).along(axis, cache.ndim)
    if starts is not None:
        positions = positions + starts.along(0, cache.ndim)
    if chosen("mode", mode, {"linear": False, "circular": True}):
        positions = apply(ops.floor_remainder, positions, cache.shape[axis])
    positions.check_as_indices(cache.shape[axis])
    return emit(Scatter(AlongAxis(axis)), cache, positions.broadcast_to(update.shape), update)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or lengths.shape != (x.extent(batch_axis),):
        raise DeviceError(
            f"cannot reverse {list(x.shape)} along axis {time_axis} with lengths of shape "
            f"{list(lengths.shape)} along axis {batch_axis}"
        )
    sources = apply(
        lambda time, length: ops.select(length - 1 - time, time, time < length),
        iota(x.trace, x.extent(time_axis)).along(time_axis, x.ndim),
        lengths.along(batch_axis, x.ndim),
    )
    return gather_elements(x, sources.broadcast_to(x.shape), axis=time_axis)
