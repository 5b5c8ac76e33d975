"""Convolution, channels last: gather each window into a row, and multiply by the weights."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from simulator.dtypes import Array, Shape
from simulator.primitive import Kernel
from simulator.window import Window, channels_last
from simulator.workspace import Workspace

BAND_ELEMENTS = 128 << 10  # of gathered windows, multiplied while they are still in cache
BAND_MIN_ROWS = 256  # BLAS repacks the weights on every call, which fewer rows do not repay


def weight_order(rank: int) -> tuple[int, ...]:
    """The memory order in which [outputs, inputs, *taps] weights are used without a copy."""
    return (*range(2, rank), 1, 0)


def bind_convolution(
    window: Window, groups: int, x: Array, w: Array, out: Array, space: Workspace
) -> Kernel:
    order = channels_last(x.ndim)
    if not out.transpose(order).flags.c_contiguous:
        dense = space.scratch(out.transpose(order).shape, out.dtype).transpose(np.argsort(order))
        convolve = bind_convolution(window, groups, x, w, dense, space)

        def through_dense(x: Array, w: Array, out: Array) -> None:
            convolve(x, w, dense)
            out[...] = dense

        return through_dense

    channels, filters, depth = x.shape[1], w.shape[0], prod(w.shape[1:])
    w_order = weight_order(w.ndim)
    pointwise = groups == 1 and max(window.size + window.strides) == 1
    if pointwise and x.shape[2:] == out.shape[2:] and x.transpose(order).flags.c_contiguous:
        rows = out.size // filters
        return lambda x, w, out: np.matmul(
            x.transpose(order).reshape(rows, channels),
            w.transpose(w_order).reshape(channels, filters),
            out.transpose(order).reshape(rows, filters),
        )

    spatial, positions = x.shape[2:], out.shape[2:]
    padded = space.scratch((*window.padded(spatial), channels), x.dtype)
    inner = tuple(slice(at, at + n) for at, n in zip(window.pads_before, spatial, strict=True))
    borders = [
        padded[(slice(None),) * axis + (edge,)]
        for axis, span in enumerate(inner)
        for edge in (slice(span.start), slice(span.stop, None))
    ]
    windows = _windows(padded, window, positions, groups)
    line = prod(positions[1:])
    band = max(BAND_ELEMENTS // max(1, line * depth * groups), -(-BAND_MIN_ROWS // line))
    band = -(-positions[0] // -(-positions[0] // band))
    gathered = space.scratch((band, *windows.shape[1:]), x.dtype)

    def kernel(x: Array, w: Array, out: Array) -> None:
        matrices = w.transpose(w_order).reshape(depth, groups, filters // groups).swapaxes(0, 1)
        for border in borders:
            border[...] = 0
        for image, result in zip(x.transpose(order), out.transpose(order), strict=True):
            padded[inner] = image
            for start in range(0, positions[0], band):
                part = windows[start : start + band]
                rows = gathered[: len(part)]
                rows[...] = part
                count = len(part) * line
                np.matmul(
                    rows.reshape(count, groups, depth).swapaxes(0, 1),
                    matrices,
                    result[start : start + band].reshape(count, groups, -1).swapaxes(0, 1),
                )

    return kernel


def _windows(image: Array, window: Window, positions: Shape, groups: int) -> Array:
    """A view of a padded [*spatial, channels] image as [*positions, group, *taps, channel]."""
    *steps, item = image.strides
    per_group = image.shape[-1] // groups
    return as_strided(
        image,
        (*positions, groups, *window.size, per_group),
        (
            *(step * stride for step, stride in zip(steps, window.strides, strict=True)),
            per_group * item,
            *(step * gap for step, gap in zip(steps, window.dilations, strict=True)),
            item,
        ),
    )
