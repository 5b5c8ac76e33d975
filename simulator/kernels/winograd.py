"""A 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for a tile of results, and not 144.

With the matrices of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", a 6x6
patch d and a filter g give the tile A'[(G g G') * (B' d B)]A. Each two-sided transform is here one
product with a Kronecker square, so that BLAS does that work too.
"""

import numpy as np

from simulator.dtypes import FLOAT32, Array
from simulator.kernels.convolution import bind_band_windows
from simulator.kernels.panels import SMALL_PRODUCT
from simulator.kernels.pieces import FLOPS_PER_NANOSECOND, Piece, bind_pieces, cut, shape_of
from simulator.primitive import Kernel
from simulator.window import Window
from simulator.workspace import Workspace

TILE, PATCH = 4, 6
POINTS = PATCH * PATCH
BAND_ELEMENTS = 64 << 10  # of transformed patches
BAND_MIN_TILES = 64  # every band reads all of the weights


def _squared(*rows: tuple[float, ...]) -> Array:
    return np.kron(rows, rows).astype(FLOAT32)


FILTER_TRANSFORM = _squared(
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
PATCH_TRANSFORM = _squared(
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
RESULT_TRANSFORM = _squared(
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)


def transform_filters(w: Array, out: Array) -> None:
    """[filters, channels, 3, 3] to panels for each point: [points, panels, channels, width]."""
    _, count, channels, width = out.shape
    taps = w.reshape(count, width, channels, 9).transpose(3, 0, 2, 1).reshape(9, -1)
    np.matmul(FILTER_TRANSFORM, taps, out.reshape(POINTS, -1))


def bind_winograd(window: Window, x: Array, w: Array, out: Array, space: Workspace) -> Kernel:
    """Channels are last, and `w` is from `transform_filters`."""
    batch, height, width, filters = out.shape
    down, across, channels = -(-height // TILE), -(-width // TILE), x.shape[-1]
    tiling = window._replace(size=(PATCH, PATCH), strides=(TILE, TILE))

    def bind_band(piece: Piece) -> Kernel:
        images, lines = shape_of(piece)
        tiles = images * lines * across
        load, windows = bind_band_windows(tiling, x, (images, lines, across), space)
        by_point = windows.transpose(3, 4, 0, 1, 2, 5)
        # Two buffers take turns, so that a band stays in cache.
        first, second = space.scratch((2, POINTS * tiles * max(channels, filters)), x.dtype)
        patches, spectra = (
            half[: by_point.size].reshape(POINTS, tiles, channels) for half in (first, second)
        )
        products = first[: POINTS * tiles * filters].reshape(POINTS, tiles, filters)
        in_panels = products.reshape(POINTS, tiles, w.shape[1], -1).swapaxes(1, 2)
        results = second[: TILE * TILE * tiles * filters].reshape(TILE * TILE, tiles, filters)
        by_line = results.reshape(TILE, TILE, images, lines, across, -1).transpose(2, 3, 0, 4, 1, 5)
        whole = first[: results.size].reshape(images, lines * TILE, across * TILE, filters)

        def kernel(piece: Piece, x: Array, w: Array, out: Array) -> None:
            load(piece, x)
            patches.reshape(by_point.shape)[...] = by_point
            _transform(PATCH_TRANSFORM, patches, spectra)
            np.matmul(spectra[:, None], w, in_panels)
            _transform(RESULT_TRANSFORM, products, results)
            band = out[piece[0], piece[1].start * TILE : piece[1].stop * TILE]
            if band.shape == whole.shape:
                band.reshape(by_line.shape)[...] = by_line
            else:
                whole.reshape(by_line.shape)[...] = by_line
                band[...] = whole[:, : band.shape[1], :width]

        return kernel

    tiles = BAND_ELEMENTS // (POINTS * max(channels, filters))
    if w.size > 4 * BAND_ELEMENTS:
        tiles = max(tiles, BAND_MIN_TILES)
    nanoseconds = 9 * out.size * channels / FLOPS_PER_NANOSECOND
    return bind_pieces(bind_band, (batch, down), tiles // across, nanoseconds, space)


def _transform(matrix: Array, x: Array, out: Array) -> None:
    """Mix the first axis, in products that are small enough to need no packing."""
    columns, result = x.reshape(len(x), -1), out.reshape(len(out), -1)
    for [tiles] in cut(x.shape[1:2], SMALL_PRODUCT // (matrix.size * x.shape[2])):
        span = slice(tiles.start * x.shape[2], tiles.stop * x.shape[2])
        np.matmul(matrix, columns[:, span], result[:, span])
