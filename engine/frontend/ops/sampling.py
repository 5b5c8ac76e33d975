"""Reading images between their pixels, at places that depend on the data."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

from engine.frontend.ops.convolution import Ints, biased, conv, window
from engine.frontend.parameters import KnownInts
from engine.frontend.registry import check_positive, chosen, operator
from engine.frontend.tensor import Tensor, apply, emit, iota
from simulator.expr import operations as ops
from simulator.expr.tree import Cast, Expr
from simulator.ir.dtypes import INT64
from simulator.ir.errors import DeviceError
from simulator.ir.window import channels_last
from simulator.primitives.points import ByCoordinates, Pick

CUBIC = -0.75
Weight = Callable[[Expr], Expr]


def _near(d: Expr) -> Expr:
    return (d * (CUBIC + 2) - (CUBIC + 3)) * d * d + 1


def _far(d: Expr) -> Expr:
    return (((d - 5) * d + 8) * d - 4) * CUBIC


# The weight of each neighbour, by its step from the pixel below, from the distance to that pixel.
NEAREST: dict[int, Weight] = {0: lambda t: t * 0 + 1}
LINEAR: dict[int, Weight] = {0: lambda t: 1 - t, 1: lambda t: t}
BICUBIC: dict[int, Weight] = {
    -1: lambda t: _far(t + 1),
    0: _near,
    1: lambda t: _near(1 - t),
    2: lambda t: _far(2 - t),
}
MODES = {
    "nearest": NEAREST,
    "linear": LINEAR,
    "bilinear": LINEAR,
    "cubic": BICUBIC,
    "bicubic": BICUBIC,
}


class _Tap(NamedTuple):
    pixel: Tensor
    weight: Tensor


def _reflected(at: Expr, low: float, span: float) -> Expr:
    return span + low - abs(ops.floor_remainder(at - low, 2 * span) - span) if span else at * 0


def _taps(
    at: Tensor, extent: int, weights: dict[int, Weight], padding: str = "zeros", edge: float = 0.0
) -> list[_Tap]:
    """Along one axis, whose reflections are `edge` beyond the middles of the outermost pixels."""

    def index(pixel: Expr) -> Expr:
        if padding == "reflection":
            pixel = _reflected(pixel, -edge, extent - 1 + 2 * edge)
        return Cast(ops.select(ops.minimum(pixel, extent - 1), 0, pixel > 0), INT64)

    def if_inside(weight: Expr, pixel: Expr) -> Expr:
        return ops.select(0, weight, (pixel < 0) | (pixel >= extent))

    below, taps = apply(ops.floor, at), []
    for step, weigh in weights.items():
        pixel, weight = below + step, apply(weigh, at - below)
        if padding == "zeros":
            weight = apply(if_inside, weight, pixel)
        taps.append(_Tap(apply(index, pixel), weight))
    return taps


def _sampled(x: Tensor, axes: Sequence[list[_Tap]]) -> Tensor:
    """[..., *spatial, channels] at taps of [..., points, 1] gives [..., points, channels]."""
    leading, spatial = x.shape[: -len(axes) - 1], x.shape[-len(axes) - 1 : -1]
    table = x.reshape((*leading, prod(spatial), x.shape[-1]))
    terms = []
    for corner in product(*axes):
        offsets, weight = corner[0]
        for extent, tap in zip(spatial[1:], corner[1:], strict=True):
            offsets, weight = offsets * extent + tap.pixel, weight * tap.weight
        terms.append(emit(Pick(ByCoordinates(len(leading))), table, offsets) * weight)
    return reduce(Tensor.__add__, terms)


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    batch, channels, *spatial = x.shape_of_rank(3, or_more=True)
    if (grid.ndim, grid.extent(0), grid.extent(-1)) != (x.ndim, batch, len(spatial)):
        raise DeviceError(f"a grid of {list(grid.shape)} does not suit {list(x.shape)}")
    chosen("padding_mode", padding_mode, dict.fromkeys(["zeros", "border", "reflection"]))
    weights, edge, wide = chosen("mode", mode, MODES), 0 if align_corners else 0.5, x.as_float()
    points = grid.reshape((batch, prod(grid.shape[1:-1]), len(spatial))).flip(2).astype(wide.dtype)
    axes = []
    for axis, extent in enumerate(spatial):
        at = (points.slice(2, axis, axis + 1) + 1) * ((extent - 1) / 2 + edge) - edge
        at = apply(ops.nearby_int, at) if weights is NEAREST else at
        axes.append(_taps(at, extent, weights, padding_mode, edge))
    y = _sampled(wide.transpose(channels_last(x.ndim)), axes).astype(x.dtype)
    return y.swapaxes(1, 2).reshape((batch, channels, *grid.shape[1:-1]))


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: KnownInts, *, align_corners: int = 0) -> Tensor:
    """ONNX's own definition adds up rounded steps, and loses the axis of a batch of one."""
    spatial = size[2:]
    rank = len(spatial)
    if not rank or theta.shape[1:] != (rank, rank + 1):
        raise DeviceError(f"theta of {list(theta.shape)} does not suit a size of {list(size)}")
    columns = theta.as_float().reshape((theta.shape[0], *[1] * rank, rank, rank + 1))
    grid = columns.slice(-1, rank, None)
    for axis, extent in enumerate(spatial):
        # From -1 to 1. A single pixel is at -1 when the corners are aligned.
        span = max(extent - 1, 1) if align_corners else extent
        at = (iota(theta.trace, extent) * 2 + (0 if align_corners else 1) - span).astype(grid.dtype)
        column = columns.slice(-1, rank - 1 - axis, rank - axis)
        grid = grid + column * (at / span).along(1 + axis, columns.ndim)
    return grid.without([-1]).astype(theta.dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Every tap of every window is sampled, and a pointwise convolution sums them."""
    batch, channels, *spatial = x.shape_of_rank(3, or_more=True)
    check_positive(offset_group=offset_group)
    geometry = window(x.shape[2:], kernel_shape or w.shape[2:], strides, dilations, pads)
    rank, places, taps = len(spatial), geometry.positions(x.shape[2:]), prod(geometry.size)
    groups, per_point = (batch, offset_group), (batch, offset_group, taps * prod(places), 1)
    offsets = offsets.widened().reshape((*groups, taps, rank, *places))
    axes = []
    for axis, extent in enumerate(spatial):
        regular = geometry.spread(axis, geometry.coordinates(axis, places[axis]))
        moved = offsets.slice(3, axis, axis + 1).reshape((*groups, *geometry.size, *places))
        at = moved + moved.like(regular)
        axes.append(_taps(at.reshape(per_point), extent, LINEAR))
    images = x.widened().reshape((*groups, channels // offset_group, *spatial))
    samples = _sampled(images.transpose((0, 1, *range(3, images.ndim), 2)), axes)
    if mask is not None:
        samples = samples * mask.widened().reshape(per_point)
    columns = samples.swapaxes(2, 3).reshape((batch, channels * taps, *places))
    w = w.widened().reshape((w.extent(0), prod(w.shape[1:]), *[1] * rank))
    return biased(conv(columns, w, group=group).astype(x.dtype), bias)
