"""Operators on boxes."""

from functools import partial

import numpy as np

from engine.frontend.registry import chosen, operator
from engine.frontend.stage import Deferred
from engine.frontend.tensor import Tensor, apply, emit
from simulator.dtypes import INT64, Array
from simulator.errors import DeviceError
from simulator.expr import operations as ops
from simulator.primitives.regions import AlignedRegionPool, SnappedRegionPool

BOXES_AT_ONCE = 128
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
    takes_max = chosen("mode", mode, {"avg": False, "max": True})
    pool = AlignedRegionPool((output_height, output_width), takes_max, sampling_ratio, not shift)
    return emit(pool, x.widened(), regions.widened() * spatial_scale - shift, images).astype(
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
    corners = apply(ops.round, regions.slice(1, 1, None).widened() * spatial_scale)
    pool = SnappedRegionPool(pooled_shape, takes_max=True)
    return emit(pool, x.widened(), corners, images).astype(x.dtype)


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
    a, b = boxes.slice(2, 0, 2), boxes.slice(2, 2, 4)
    if center_point_box:
        a, b = a - b / 2, a + b / 2
    return Deferred(
        _selected,
        apply(ops.minimum, a, b),
        apply(ops.maximum, a, b),
        scores,
        (most or boxes.like(0, INT64)).reshape(()),
        (overlap or boxes.zero()).reshape(()),
        (least_score or scores.like(-np.inf)).reshape(()),
    )


def _selected(
    low: Array, high: Array, scores: Array, most: Array, overlap: Array, least_score: Array
) -> Array:
    corners, eligible = np.concatenate([low, high], 2), scores > least_score
    found = [np.empty((0, 3), INT64)]
    for image, kind in np.argwhere(eligible.any(2)):
        candidates = np.flatnonzero(eligible[image, kind])
        ranked = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
        kept = _survivors(corners[image], ranked, max(0, int(most)), overlap)
        found.append(np.stack(np.broadcast_arrays(image, kind, kept), 1))
    return np.concatenate(found)


def _survivors(corners: Array, ranked: Array, most: int, overlap: Array) -> Array:
    """A box survives if no better survivor overlaps it. Applied over and over to a block of boxes,
    that rule settles at least one more each time, and usually all of them in a few."""
    kept = ranked[:0]
    for start in range(0, len(ranked), BOXES_AT_ONCE):
        if len(kept) >= most:
            break
        block = ranked[start : start + BOXES_AT_ONCE]
        block = block[~_overlapping(corners[kept], corners[block], overlap).any(0)]
        beats = np.triu(_overlapping(corners[block], corners[block], overlap), 1)
        alive: Array = np.ones(len(block), bool)
        while ((unbeaten := np.asarray(~beats[alive].any(0))) != alive).any():
            alive = unbeaten
        kept = np.append(kept, block[alive])
    return kept[:most]


def _overlapping(a: Array, b: Array, overlap: Array) -> Array:
    """For each pair of boxes, whether their intersection over their union exceeds `overlap`."""
    a, b = a.T.copy()[:, :, None], b.T.copy()[:, None, :]
    sides = np.minimum(a[2:], b[2:])
    sides -= np.maximum(a[:2], b[:2])
    shared = np.multiply(*sides.clip(0, np.inf, sides))
    with np.errstate(invalid="ignore"):  # two boxes of no area give NaN, which exceeds nothing
        exceeds: Array = shared / (_area(a) + _area(b) - shared) > overlap
    return exceeds


def _area(corners: Array) -> Array:
    area: Array = (corners[2] - corners[0]) * (corners[3] - corners[1])
    return area
