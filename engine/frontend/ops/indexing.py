"""Gathering and scattering."""

from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply, emit, iota
from simulator.errors import DeviceError
from simulator.expr import operations as ops
from simulator.primitives.points import AlongAxis, ByCoordinates, Pick, Scatter
from simulator.primitives.reduce import Combiner

REDUCTIONS: dict[str, Combiner | None] = {
    "none": None,
    "add": "sum",
    "mul": "product",
    "max": "max",
    "min": "min",
}


@operator("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.take(indices, axis)


@operator("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return emit(Pick(AlongAxis(data.axis(axis))), data, indices)


@operator("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return emit(Pick(ByCoordinates(batch_dims)), data, indices)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    combiner = chosen("reduction", reduction, REDUCTIONS)
    return emit(Scatter(AlongAxis(data.axis(axis)), combiner), data, indices, updates)


@operator("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    combiner = chosen("reduction", reduction, REDUCTIONS)
    return emit(Scatter(ByCoordinates(), combiner), data, indices, updates)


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
    positions = iota(cache.trace, update.shape[axis]).along(axis, cache.ndim)
    if starts is not None:
        positions = positions + starts.along(0, cache.ndim)
    if chosen("mode", mode, {"linear": False, "circular": True}):
        positions = apply(ops.floor_remainder, positions, cache.shape[axis])
    return emit(Scatter(AlongAxis(axis)), cache, positions.broadcast_to(update.shape), update)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or lengths.shape != (x.shape[batch_axis],):
        raise DeviceError(
            f"cannot reverse {list(x.shape)} along axis {time_axis} with lengths of shape "
            f"{list(lengths.shape)} along axis {batch_axis}"
        )
    sources = apply(
        lambda time, length: ops.select(length - 1 - time, time, time < length),
        iota(x.trace, x.shape[time_axis]).along(time_axis, x.ndim),
        lengths.along(batch_axis, x.ndim),
    )
    return gather_elements(x, sources.broadcast_to(x.shape), axis=time_axis)
