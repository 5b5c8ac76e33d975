"""Operators on boxes."""

from functools import partial
from math import isqrt

import numpy as np

from engine.frontend.registry import chosen, operator
from engine.frontend.segment import Deferred
from engine.frontend.tensor import Tensor, apply, emit
from simulator.expr import operations as ops
from simulator.ir.dtypes import INT64, Array
from simulator.ir.errors import DeviceError
from simulator.primitives.regions import AlignedRegionPool, SnappedRegionPool

PAIRS_AT_ONCE = 1 << 14
FEWEST_BOXES_AT_ONCE = 16
MOST_SAMPLES = 1 << 10


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = chosen("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    if not 0 <= sampling_ratio <= MOST_SAMPLES:
        raise DeviceError(f"sampling_ratio must be 0 to {MOST_SAMPLES}, got {sampling_ratio}")
    images.check_as_indices(x.extent(0))
    takes_max = chosen("mode", mode, {"avg": False, "max": True})
    pool = AlignedRegionPool((output_height, output_width), takes_max, sampling_ratio, not shift)
    return emit(pool, x.as_float(), regions.as_float() * spatial_scale - shift, images).astype(
        x.dtype
    )


operator("RoiAlign", since=10)(
    partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, regions: Tensor, *, pooled_shape: tuple[int, int], spatial_scale: float = 1.0
) -> Tensor:
    images = regions.slice(1, 0, 1).without([1]).astype(INT64)
    images.check_as_indices(x.extent(0))
    corners = apply(ops.round, regions.slice(1, 1, None).as_float() * spatial_scale)
    pool = SnappedRegionPool(pooled_shape, takes_max=True)
    return emit(pool, x.as_float(), corners, images).astype(x.dtype)


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Deferred:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise DeviceError(f"boxes {list(boxes.shape)} do not match scores {list(scores.shape)}")
    boxes, scores = boxes.as_float(), scores.as_float()
    a, b = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
    if center_point_box:
        a, b = a - b / 2, a + b / 2
    return Deferred(
        _selected,
        apply(ops.minimum, a, b),
        apply(ops.maximum, a, b),
        scores,
        (most or boxes.like(0, INT64)).reshape(()).astype(INT64),
        (overlap or boxes.zero()).reshape(()).as_float(),
        (least_score or scores.like(-np.inf)).reshape(()).as_float(),
    )


def _selected(
    low: Array, high: Array, scores: Array, most: Array, overlap: Array, least_score: Array
) -> Array:
    """Each class of each image is a contest of its own, and all are decided together."""
    images, classes, boxes = scores.shape
    corners = np.concatenate([low, high], 2).reshape(-1, 4).T.copy()
    ranked, entries = _ranked(scores.reshape(images * classes, boxes), least_score)
    ranked += boxes * np.arange(images).repeat(classes)[:, None]
    kept, counts = _survivors(corners, ranked, entries, int(most), overlap)
    contest, place = np.nonzero(np.arange(kept.shape[1]) < counts[:, None])
    return np.stack([*divmod(contest, classes), kept[contest, place] % boxes], 1, dtype=INT64)


def _ranked(scores: Array, least_score: Array) -> tuple[Array, Array]:
    """For each row, the boxes that score enough, best first and then padding; and how many."""
    eligible = np.flatnonzero(scores > least_score)
    contest, box = divmod(eligible, scores.shape[1])
    entries = np.bincount(contest, minlength=len(scores))
    real = np.arange(entries.max(initial=0)) < entries[:, None]
    boxes, keys = np.zeros(real.shape, np.intp), np.full(real.shape, np.inf, scores.dtype)
    boxes[real], keys[real] = box, -scores.take(eligible)
    return np.take_along_axis(boxes, keys.argsort(1, kind="stable"), 1), entries


def _survivors(
    corners: Array, ranked: Array, entries: Array, most: int, overlap: Array
) -> tuple[Array, Array]:
    """A box survives if no better survivor overlaps it. Applied over and over to a block of boxes,
    that rule settles at least one more each time, and usually all of them in a few."""
    kept = ranked[:, :1].repeat(ranked.shape[1], 1)  # the best survives, so it is harmless padding
    counts, start = np.zeros_like(entries), 0
    while (going := np.flatnonzero((start < entries) & (counts < most))).size:
        width = max(FEWEST_BOXES_AT_ONCE, isqrt(PAIRS_AT_ONCE // len(going)))
        block = ranked[going, start : start + width]
        boxes, places = corners.take(block, 1), np.arange(block.shape[1])
        free = start + places < entries[going, None]
        if start:
            better = corners.take(kept[going, : counts[going].max()], 1)
            free &= ~_overlapping(better, boxes, overlap).any(1)
        beats = _overlapping(boxes, boxes, overlap) & (places[:, None] < places)
        alive = free
        while ((unbeaten := free & ~(beats & alive[..., None]).any(1)) != alive).any():
            alive = unbeaten
        totals = counts[going, None] + alive.cumsum(1)
        kept[going[alive.nonzero()[0]], totals[alive] - 1] = block[alive]
        counts[going], start = totals[:, -1], start + width
    return kept, np.minimum(counts, most)


def _overlapping(a: Array, b: Array, overlap: Array) -> Array:
    """For each pair of boxes, whether their intersection over their union exceeds `overlap`.
    Both are [4 coordinates, contests, boxes]."""
    a, b = a[..., None], b[..., None, :]
    sides = np.minimum(a[2:], b[2:])
    sides -= np.maximum(a[:2], b[:2])
    shared = np.multiply(*sides.clip(0, np.inf, sides))
    with np.errstate(invalid="ignore"):  # two boxes of no area give NaN, which exceeds nothing
        exceeds: Array = shared / (_area(a) + _area(b) - shared) > overlap
    return exceeds


def _area(corners: Array) -> Array:
    area: Array = (corners[2] - corners[0]) * (corners[3] - corners[1])
    return area
