"""Products with few rows, without the cost of BLAS packing the weights on every call.

OpenBLAS's AVX-512 build skips the packing when rows * depth * columns is at most a million. So a
weight is stored once as panels, [columns / width, depth, width], and one batched `np.matmul` makes
many such small products: a few rows by a slice of one panel. A deep product is the sum of those.
"""

from functools import cache

import numpy as np

from simulator.arena import aligned_empty
from simulator.dtypes import Array
from simulator.kernels.pieces import cut
from simulator.primitive import Kernel
from simulator.workspace import Workspace

SMALL_PRODUCT = 1_000_000
WIDTHS = (64, 48, 32)  # whole vectors, of which the kernel holds up to four
SLICE_DEPTHS = range(512, 127, -1)
SHALLOW = 128  # a panel no deeper stays in the first cache, and beats packing at any height
MANY_ROWS = 512  # enough to repay putting the matrix together again, and packing it
BLOCK_ELEMENTS = 96 << 10  # of weights, or of sums, that are used again while in cache
SMALL_DOT_RESULTS = 1200  # the further limit on a small product whose weights are transposed


def panel_width(depth: int, columns: int) -> int | None:
    width = next((width for width in WIDTHS if columns % width == 0), None)
    return width if columns and _slice_depth(depth) else None


def pack(matrix: Array, width: int) -> Array:
    depth, columns = matrix.shape
    panels = aligned_empty((columns // width, depth, width), matrix.dtype)
    panels[...] = matrix.reshape(depth, -1, width).swapaxes(0, 1)
    return panels


def bind_panels(a: Array, panels: Array, out: Array, space: Workspace) -> Kernel:
    rows, (count, depth, width) = len(a), panels.shape
    if rows >= MANY_ROWS and depth > SHALLOW:
        return _bind_unpacked(panels, space)
    deep = _slice_depth(depth)
    slices = depth // deep
    height = cut((rows,), SMALL_PRODUCT // (deep * width))[0][0].stop
    even = rows - rows % height
    bands = [(slice(even), height)] + [(slice(even, rows), rows - even)] * (even < rows)
    is_direct = slices == 1 and (depth <= SHALLOW or rows == height)
    per_panel = width * max(slices * rows, depth if even < rows else 0)
    blocks = cut((count,), count if is_direct else BLOCK_ELEMENTS // per_panel)

    def multiply(a: Array, panels: Array, sums: Array) -> None:
        """`sums` is [slices, rows, columns]. The batch axes are panel, slice and group of rows."""
        weights = panels.reshape(-1, slices, 1, deep, width)
        for band, tall in bands:
            np.matmul(
                a[band].reshape(-1, tall, slices, deep).transpose(2, 0, 1, 3),
                weights,
                sums[:, band]
                .reshape(slices, -1, tall, len(panels), width)
                .transpose(3, 0, 1, 2, 4),
            )

    if is_direct:
        return lambda a, panels, out: multiply(a, panels, out[None])
    partials = space.scratch((slices, rows, blocks[0][0].stop * width), out.dtype)

    def kernel(a: Array, panels: Array, out: Array) -> None:
        for [block] in blocks:
            result = out[:, block.start * width : block.stop * width]
            sums = partials[..., : result.shape[1]]
            multiply(a, panels[block], sums)
            total = sums[0]
            for at in range(1, slices):
                np.add(total, sums[at], total)
            result[...] = total

    return kernel


def _bind_unpacked(panels: Array, space: Workspace) -> Kernel:
    count, depth, width = panels.shape
    matrix = space.scratch((depth, count * width), panels.dtype)
    as_panels = matrix.reshape(depth, count, width).swapaxes(0, 1)

    def kernel(a: Array, panels: Array, out: Array) -> None:
        as_panels[...] = panels
        np.matmul(a, matrix, out)

    return kernel


def bind_strips(a: Array, b: Array) -> Kernel:
    """A transposed matrix needs no copy: every few of its columns are a panel already."""
    rows, (depth, columns) = len(a), b.shape
    width = min(SMALL_DOT_RESULTS // rows, SMALL_PRODUCT // (rows * depth)) // 4 * 4
    if rows == 1 or not 12 <= width < columns:
        return np.matmul
    even = columns - columns % width

    def kernel(a: Array, b: Array, out: Array) -> None:
        strips = b[:, :even].reshape(depth, -1, width).swapaxes(0, 1)
        np.matmul(a, strips, out[:, :even].reshape(rows, -1, width).swapaxes(0, 1))
        np.matmul(a, b[:, even:], out[:, even:])

    return kernel


@cache
def _slice_depth(depth: int) -> int:
    """The depth of each small product, or 0 if no suitable one divides `depth`."""
    if depth <= SLICE_DEPTHS.start:
        return depth
    return next((deep for deep in SLICE_DEPTHS if depth % deep == 0), 0)
