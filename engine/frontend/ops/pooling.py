"""Pooling and unpooling."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod

import numpy as np

from engine.frontend.ops.convolution import Ints, covered, cropped, window
from engine.frontend.parameters import KnownInts
from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor, apply, emit, iota
from simulator.ir.dtypes import INT64, Shape
from simulator.ir.errors import DeviceError
from simulator.ir.window import Window
from simulator.primitives.points import AlongAxis, Pick, Scatter
from simulator.primitives.pool import Pool
from simulator.primitives.reduce import ArgReduce


def _rounded_up(window: Window, spatial: Shape) -> Window:
    """Padded for one last place that overhangs the end, unless that would start in the padding."""
    after = []
    for n, span, stride, front, back in zip(
        spatial, window.spans, window.strides, window.pads_before, window.pads_after, strict=True
    ):
        start = -((span - front - n - back) // stride) * stride
        if start >= front + n:
            start -= stride
        after.append(max(0, start + span - front - n))
    return window._replace(pads_after=tuple(after))


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor | tuple[Tensor, Tensor]:
    geometry = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode:
        geometry = _rounded_up(geometry, x.shape[2:])
    y = emit(Pool("max", geometry), x)
    if len(x.trace.node.outputs) == 1:
        return y
    return y, _winners(x, geometry, column_major=bool(storage_order)).reshape(y.shape)


def _winners(x: Tensor, window: Window, column_major: bool) -> Tensor:
    """Where in the flattened tensor each window's first maximum is."""
    batch, channels, *spatial = x.shape
    rank, places = len(spatial), window.positions(x.shape[2:])
    coordinates = []
    for axis, extent in enumerate(spatial):
        # A tap in the padding repeats the nearest one that is not.
        taps, gap = window.coordinates(axis, places[axis]), window.dilations[axis]
        taps = np.clip(taps, taps % gap, extent - 1 - (extent - 1 - taps) % gap)
        coordinates.append(x.like(window.spread(axis, taps), INT64))

    def offsets(steps: list[int]) -> Tensor:
        terms = [own * step for own, step in zip(coordinates, steps, strict=True)]
        return reduce(Tensor.__add__, terms).reshape((prod(window.size), prod(places)))

    read = offsets([prod(spatial[axis + 1 :]) for axis in range(rank)])
    named = offsets([prod(spatial[:axis]) for axis in range(rank)]) if column_major else read
    windows = x.reshape((batch * channels, prod(spatial))).take(read, 1)
    best = emit(ArgReduce(1, largest=True), windows).without([1])
    starts = iota(x.trace, batch * channels).along(0, 2) * prod(spatial)
    return emit(Pick(AlongAxis(0)), named, best) + starts


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    spatial = x.shape[2:]
    geometry = window(spatial, kernel_shape, strides, dilations, pads, auto_pad)
    total = emit(
        Pool("sum", _rounded_up(geometry, spatial) if ceil_mode else geometry), x.widened()
    )
    counts = []
    for axis, extent in enumerate(spatial):
        taps = geometry.coordinates(axis, total.shape[2 + axis])
        if count_include_pad:
            counts.append((taps < extent + geometry.pads_after[axis]).sum(1))
        else:
            counts.append(((taps >= 0) & (taps < extent)).sum(1))
    count = reduce(np.multiply.outer, counts)
    return (total / total.like(count if np.ptp(count) else count.max())).astype(x.dtype)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    geometry = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode:
        geometry = _rounded_up(geometry, x.shape[2:])
    return _norm(x, p, partial(emit, Pool("sum", geometry)))


def _norm(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    if not p:
        raise DeviceError("p must not be 0")
    powers = apply(lambda x: abs(x) ** p, x.widened())
    return apply(lambda x: abs(x) ** (1 / p), total(powers)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.reduce("mean", range(2, x.ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("max", range(2, x.ndim))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, lambda powers: powers.reduce("sum", range(2, x.ndim)))


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: KnownInts | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    geometry = window(x.shape[2:], kernel_shape, strides, (), pads)
    shape = x.shape[:2] + cropped(geometry, covered(geometry, x.shape[2:]))
    if output_shape is not None:
        shape = output_shape
    blank = x.zero().broadcast_to([prod(shape)])
    flat = indices.reshape([indices.size]), x.reshape([x.size])
    return emit(Scatter(AlongAxis(0)), blank, *flat).reshape(shape)
