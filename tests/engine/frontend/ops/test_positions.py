"""Positions that lie exactly on the edge or the middle of a pixel, against exact arithmetic."""

from fractions import Fraction
from math import ceil, floor

import numpy as np
import pytest

from tests.support.models import assert_agrees, normal
from tests.support.operators import ints, one_node, run_node

HALF = Fraction(1, 2)
SOURCES = {
    "align_corners": lambda at, old, new: Fraction(at * (old - 1), new - 1),
    "asymmetric": lambda at, old, new: Fraction(at * old, new),
    "half_pixel": lambda at, old, new: (at + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda at, old, new: (at + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda at, old, new: (at + HALF) * old / new - HALF,
    "tf_half_pixel_for_nn": lambda at, old, new: (at + HALF) * old / new,
}
ROUNDINGS = {
    "ceil": ceil,
    "floor": floor,
    "round_prefer_ceil": lambda at: floor(at + HALF),
    "round_prefer_floor": lambda at: ceil(at - HALF),
}


def counting(count):
    return np.arange(count, dtype=np.float32)


@pytest.mark.parametrize("transform", SOURCES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_nearest_pixel_by_sizes_and_by_scales(transform, rounding):
    options = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    for old, new in [(20, 6), (30, 36), (14, 46), (26, 22), (300, 70)]:
        sources = [ROUNDINGS[rounding](SOURCES[transform](at, old, new)) for at in range(new)]
        for target in ([None, ints(new)], [np.float32([new / old])]):
            got = run_node("Resize", 19, counting(old), None, *target, **options)
            np.testing.assert_array_equal(got, np.clip(sources, 0, old - 1))


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_opsets(operator, opset):
    got = run_node(operator, opset, counting(30), np.float32([1.2]))
    np.testing.assert_array_equal(got, np.arange(36) * 5 // 6)


def test_a_crop_that_ends_on_the_border_stays_inside():
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    for new in range(2, 30):
        roi = np.float32([0.1, 1])
        got = run_node("Resize", 19, counting(11), roi, None, ints(new), mode="linear", **options)
        np.testing.assert_allclose(got, np.linspace(1, 10, new), rtol=1e-6)


def test_a_kept_aspect_ratio_rounds_a_half_up():
    options = {"keep_aspect_ratio_policy": "not_larger"}  # 11 * 15/22 is 7.5
    assert run_node("Resize", 19, normal(22, 11), None, None, ints(15, 99), **options).shape == (
        15,
        8,
    )


@pytest.mark.parametrize(("extent", "bins"), [(3, 21), (13, 11), (57, 7), (14, 6), (30, 22)])
def test_the_bins_of_max_roi_pool(extent, bins):
    x, region = counting(extent + 1).reshape(1, 1, 1, -1), np.float32([[0, 0, 0, extent - 1, 0]])
    starts = [at * extent // bins for at in range(bins)]
    ends = [ceil(Fraction(at * extent, bins)) - 1 for at in range(1, bins + 1)]
    for image, expected in ((x, ends), (-x, np.negative(starts))):
        got = run_node("MaxRoiPool", 20, image, region, pooled_shape=[1, bins])
        np.testing.assert_array_equal(got.ravel(), expected)


def test_roi_align_counts_a_point_on_the_border():
    """The middle one of three bins is sampled at exactly the width of the image."""
    for reach in (1, 2, 4, 5, 7):
        region = np.float32([[8 - reach, 0, 8 + reach, 1]])
        options = {"output_width": 3, "sampling_ratio": 1}
        got = run_node("RoiAlign", 10, np.ones((1, 1, 2, 8), "f"), region, ints(0), **options)
        np.testing.assert_array_equal(got.ravel(), [1, 1, 0])


@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample_rounds_a_half_to_the_even_pixel(align_corners):
    extent = 24 + align_corners
    across = np.arange(-16, 17, dtype=np.float32) / 16
    grid = np.stack([across, 0 * across], -1)[None, None]
    sources = [round((Fraction(float(at)) + 1) * 12 - HALF * (1 - align_corners)) for at in across]
    options = {"mode": "nearest", "padding_mode": "border", "align_corners": align_corners}
    got = run_node("GridSample", 20, counting(extent).reshape(1, 1, 1, -1), grid, **options)
    np.testing.assert_array_equal(got.ravel(), np.clip(sources, 0, extent - 1))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 1, 5, 41), (2, 3, 4, 7), (1, 1, 2, 3, 4)])
def test_affine_grid(size, align_corners):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    assert_agrees(*one_node("AffineGrid", 20, theta, ints(*size), align_corners=align_corners))


def test_a_mel_band_may_begin_exactly_on_a_bin():
    for bin in range(1, 7):
        hertz = np.float32([500 * bin, 500 * bin])
        weights = run_node("MelWeightMatrix", 17, *ints(1, 15, 8000), *hertz)
        assert weights.argmax() == bin
