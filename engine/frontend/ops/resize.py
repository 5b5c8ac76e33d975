"""Resizing, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from math import ceil, floor, lcm
from typing import NamedTuple

import ml_dtypes
import numpy as np

from engine.frontend.parameters import Known, integers
from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply
from simulator.expr import operations as ops
from simulator.ir.dtypes import BOOL, FLOAT32, INT64, Array, is_float, is_integer
from simulator.ir.errors import DeviceError

HALF = Fraction(1, 2)
LARGEST_DENOMINATOR = 1 << 12


class _Axis(NamedTuple):
    axis: int
    old: int
    new: int
    scale: Fraction
    start: Fraction
    end: Fraction

    @property
    def is_unchanged(self) -> bool:
        return self.new == self.old and self.scale == self.end == 1 and self.start == 0


def _half_pixel(at: Fraction, a: _Axis) -> Fraction:
    return (at + HALF) / a.scale - HALF


def _cropped(at: Fraction, a: _Axis) -> Fraction:
    share = at / (a.new - 1) if a.new > 1 else at + HALF
    return (a.start + share * (a.end - a.start)) * (a.old - 1)


# Where in the input a position of the result lies. Each is a straight line.
Source = Callable[[Fraction, _Axis], Fraction]
SOURCES: dict[str, Source] = {
    "align_corners": lambda at, a: at * (a.old - 1) / max(1, a.new - 1),
    "asymmetric": lambda at, a: at / a.scale,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, a: _half_pixel(at, a) + (a.old - a.new / a.scale) / 2,
    "pytorch_half_pixel": lambda at, a: _half_pixel(at, a) if a.new > 1 else at,
    "tf_crop_and_resize": _cropped,
    "tf_half_pixel_for_nn": lambda at, a: (at + HALF) / a.scale,
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
}
RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


def _triangle(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(a: float, d: Array) -> Array:
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return np.where(d <= 1, near, far * (d < 2))


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Known | None = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    source = chosen("coordinate_transformation_mode", coordinate_transformation_mode, SOURCES)
    radius, crops = chosen("mode", mode, RADII), source is _cropped
    weigh = partial(_cubic, cubic_coeff_a) if radius == 2 else _triangle
    plan = _plan(x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    y = x.as_float() if radius else x
    outside = []
    for a in reversed(plan):  # innermost first, where gathering is slowest and the data smallest
        x.trace.limits.check("max_folded_bytes", a.new * 8, "the size in bytes of a resized axis")
        if not a.new:
            y = y.slice(a.axis, 0, 0)
            continue
        at = _positions(source, a)
        if radius:
            stretch = max(1, float(1 / a.scale)) if antialias else 1
            y = _interpolated(y, a, at, weigh, radius, stretch, bool(exclude_outside))
        else:
            nearest = chosen("nearest_mode", nearest_mode, ROUNDINGS)(at)
            y = y.take(y.like(nearest.clip(0, a.old - 1), INT64), a.axis)
        if crops:
            outside.append(y.like((at < 0) | (at > a.old - 1), BOOL).along(a.axis, y.ndim))
    for beyond in outside:
        y = apply(ops.select, y.like(np.array(extrapolation_value)), y, beyond)
    if is_integer(x.dtype) and is_float(y.dtype):
        limits = ml_dtypes.iinfo(x.dtype)  # type: ignore[no-untyped-call]
        y = apply(ops.clamp, apply(ops.nearby_int, y), int(limits.min), int(limits.max))
    return y.astype(x.dtype)


def _plan(
    x: Tensor,
    axes: Sequence[int],
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    policy: str,
) -> list[_Axis]:
    """The axes that change."""
    axes = list(map(x.axis, axes or range(x.ndim)))
    old = list(map(x.extent, axes))
    given = [own for own in (scales, sizes) if own is not None and own.size]
    if len(given) != 1 or given[0].shape != (len(axes),) or not (given[0] >= 0).all():
        raise DeviceError(
            f"it needs either scales or sizes, {len(axes)} numbers and none negative, "
            f"got {[own.tolist() for own in given]}"
        )
    if given[0] is scales:
        factors = _fractions("scales", scales)
        # Rounded to float32 first, as in onnxruntime: the shapes further on were made to suit it.
        new = list(map(int, (np.array(old, FLOAT32) * scales).clip(0, 2.0**63)))
    else:
        new = list(integers("sizes", given[0]))
        factors = [
            Fraction(n, was) if was else Fraction(1) for n, was in zip(new, old, strict=True)
        ]
        if common := chosen("keep_aspect_ratio_policy", policy, POLICIES):
            factors = [common(factors)] * len(axes)
            new = [floor(factors[0] * was + HALF) for was in old]
    bounds = _fractions("roi", np.repeat([0, 1], len(axes)) if roi is None else roi)
    if len(bounds) != 2 * len(axes):
        raise DeviceError(f"roi must have two numbers for each of {len(axes)} axes, got {roi}")
    fields = zip(axes, old, new, factors, bounds[: len(axes)], bounds[len(axes) :], strict=True)
    return [a for a in map(_Axis._make, fields) if not a.is_unchanged]


def _fractions(name: str, values: Array) -> list[Fraction]:
    """What each float32 stands for: whoever means 3/5 or 1/3 can only write the nearest one."""
    floats = values.astype(FLOAT32).ravel()
    if not np.isfinite(floats).all():
        raise DeviceError(f"{name} must be finite, got {floats.tolist()}")
    found = []
    for exact in map(Fraction, floats.tolist()):
        simple = exact.limit_denominator(LARGEST_DENOMINATOR)
        found.append(simple if float(np.float32(float(simple))) == exact else exact)
    return found


def _positions(source: Source, a: _Axis) -> Array:
    """Whole numbers up to one last division, so that an edge or a middle of a pixel is exact."""
    first = source(Fraction(0), a)
    step = source(Fraction(1), a) - first
    unit = lcm(first.denominator, step.denominator)
    return (np.arange(a.new) * float(step * unit) + float(first * unit)) / float(unit)


def _interpolated(
    x: Tensor,
    a: _Axis,
    at: Array,
    weigh: Callable[[Array], Array],
    radius: int,
    stretch: float,
    exclude_outside: bool,
) -> Tensor:
    reach = ceil(radius * stretch)
    taps = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
    weights, inside = weigh(abs(taps - at) / stretch), taps.clip(0, a.old - 1)
    if exclude_outside:
        weights *= taps == inside
    total = weights.sum(0)
    weights /= np.where(total, total, 1)
    terms = [
        x.take(x.like(indices, INT64), a.axis) * x.like(shares).along(a.axis, x.ndim)
        for indices, shares in zip(inside, weights, strict=True)
    ]
    return reduce(Tensor.__add__, terms)


@operator("Resize", since=10)
@operator("Upsample", since=9)
def upsample(x: Tensor, scales: Known, *, mode: str = "nearest") -> Tensor:
    if mode != "nearest":
        return resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode)
    # onnxruntime settled what these opsets left open: positions round up where an axis shrinks.
    for rounding, own in (("ceil", np.minimum(scales, 1)), ("floor", np.maximum(scales, 1))):
        x = resize(x, None, own, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
    return x


@operator("Upsample", since=7)
def upsample_by_attribute(x: Tensor, *, mode: str = "nearest", scales: Sequence[float]) -> Tensor:
    return upsample(x, np.array(scales, FLOAT32), mode=mode)
