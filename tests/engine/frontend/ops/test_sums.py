"""Sums, means and variances, in any layout and any type."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine import CompileOptions, InferenceSession
from tests.support.models import normal
from tests.support.operators import ints, run_node
from tests.support.plan import answers, model_of

pytestmark = pytest.mark.usefixtures("each_kind_of_kernel")

FLOATS = {"float16": np.float16, "float": np.float32, "double": np.float64}
LONG = 200_000


def results(body, x, **weights):
    name = next(name for name, dtype in FLOATS.items() if dtype == x.dtype)
    return answers(model_of(body, {"x": x}, f"{name} y", opset=21, **weights), {"x": x})


@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize(
    ("shape", "body", "count"),
    [
        ((LONG, 3), "y = ReduceSum(x, first)", LONG),
        ((3, LONG), "y = ReduceSum(x, last)", LONG),
        ((LONG, 3), "y = ReduceMean(x, first)", 1),
        ((3, LONG), "y = ReduceMean(x, last)", 1),
        ((2000, 3), "t = Transpose(x) y = ReduceSum(t, last)", 2000),
        ((LONG, 3), "r = Sqrt(x) t = Transpose(r) y = ReduceSumSquare(t, last)", LONG),
        ((3, LONG), "r = Sqrt(x) y = ReduceSumSquare(r, last)", LONG),
        ((1, 400, 500, 2), "t = Transpose<perm = [0, 3, 1, 2]>(x) y = GlobalAveragePool(t)", 1),
        ((1, 2, 3000), "y = AveragePool<kernel_shape = [2999]>(x)", 1),
        ((LONG, 2), "c = CumSum(x, zero) y = ReduceMax(c, first)", LONG),
    ],
)
def test_a_long_sum_does_not_drift(shape, body, count, dtype):
    x = np.full(shape, 0.09, dtype)
    for y in results(body, x, first=ints(0), last=ints(-1), zero=np.int64(0)):
        assert_allclose(y, float(x.flat[0]) * count, rtol=8 * np.finfo(dtype).eps)


NORMALISATIONS = [
    "y = LayerNormalization<epsilon = 1e-12>(x, one)",
    "y = LayerNormalization<epsilon = 1e-12, axis = 1, stash_type = 0>(x, one)",
    "y = InstanceNormalization<epsilon = 1e-12>(x, ones, zeros)",
    "y = GroupNormalization<epsilon = 1e-12, num_groups = 2>(x, ones, zeros)",
    "y = MeanVarianceNormalization<axes = [0, 2]>(x)",
    "y = MeanVarianceNormalization<axes = [2]>(x)",
    "y, m, v = BatchNormalization<epsilon = 1e-12, training_mode = 1>(x, ones, zeros, zeros, ones)",
]


def normalised(body, x):
    ones = np.ones(x.shape[1], x.dtype)
    return results(body, x, one=ones[:1], ones=ones, zeros=0 * ones)


@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize("level", [3.3, -60001.7])
@pytest.mark.parametrize(
    "body", [*NORMALISATIONS, "m = ReduceMean(x) y = Sub(x, m)"], ids=lambda body: body[:24]
)
def test_flat_data_normalises_to_exactly_zero(body, level, dtype):
    for length in (7, 384, 3001):
        for y in normalised(body, np.full((3, 6, length), level, dtype)):
            assert not y.any()


@pytest.mark.parametrize(("dtype", "offset"), [(np.float16, 1e3), (np.float32, 1e6), (float, 1e15)])
@pytest.mark.parametrize("body", NORMALISATIONS)
def test_an_offset_changes_no_normalisation(body, dtype, offset):
    steps = np.resize(np.arange(4), (2, 6, 8 if dtype is float else 380))
    for y in normalised(body, (steps + offset).astype(dtype)):
        assert_allclose(y, (steps - 1.5) / 1.25**0.5, rtol=4 * np.finfo(dtype).eps + 1e-8)


def test_batch_norm_takes_a_large_mean_from_the_data():
    x = np.float32([[1e6], [1e6 + 1]])
    body = "y = BatchNormalization<epsilon = 0.0>(x, one, bias, mean, variance)"
    weights = {"one": [1], "bias": [0.01], "mean": [1e6], "variance": [9]}
    for y in results(body, x, **{name: np.float32(w) for name, w in weights.items()}):
        assert_allclose(y, [[0.01], [0.01 + 1 / 3]], rtol=1e-6)


@pytest.mark.parametrize(("body", "level"), [("", 3e38), ("s = Mul(x, x)", 1e19)])
def test_a_mean_fits_where_its_sum_does_not(body, level):
    x = np.full((2, 50), level, np.float32)
    for y in results(f"{body} y = ReduceMean({'s' if body else 'x'}, last)", x, last=ints(-1)):
        assert_allclose(y, level**2 if body else level, rtol=1e-6)


def test_a_sum_of_several_halves_is_rounded_once():
    for y in results("n = Neg(x) y = Sum(x, x, n)", np.float16([60000])):
        assert y == 60000


def test_an_average_pool_in_half_precision_does_not_overflow():
    x = 100 + normal(1, 2, 32, 32)
    model = model_of("r = Relu(x) y = AveragePool<kernel_shape = [32, 32]>(r)", {"x": x})
    y = InferenceSession(model, options=CompileOptions(precision="fp16")).run({"x": x})["y"]
    assert_allclose(y, x.mean((2, 3), keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_an_integer_mean_is_exact_and_rounds_toward_zero(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high] * 3, [low] * 3, [high, high - 1, 1], [low, low + 1, 0], [low, high, 0]]
    expected = [int(Fraction(sum(row), 3)) for row in rows]
    x = np.array(rows, dtype)
    assert run_node("ReduceMean", 18, x, ints(1), keepdims=0).tolist() == expected
    assert run_node("Mean", 13, *x.T).tolist() == expected


def test_a_mean_of_nothing_or_of_an_infinity():
    x = np.float32([[np.inf, 1], [np.inf, -np.inf], [0, 0]])
    for y in results("y = ReduceMean(x, last)", x, last=ints(-1)):
        assert_array_equal(y, [[np.inf], [np.nan], [0]])
    assert np.isnan(run_node("ReduceMean", 18, np.zeros(0)))
