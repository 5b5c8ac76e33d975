"""Answers for which onnxruntime is no oracle: narrow types, and corners that it lacks."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

from tests.support.operators import ints, run_node

pytestmark = pytest.mark.usefixtures("each_kind_of_kernel")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("operator", "expected"),
    [("ReduceMean", 100), ("ReduceL2", 6400), ("ReduceLogSum", np.log(409_600))],
)
def test_narrow_floats_accumulate_in_float32(operator, expected, dtype):
    got = run_node(operator, 20, np.full(4096, 100, dtype))
    assert got.dtype == dtype
    assert got.item() == dtype(expected)


def test_a_running_sum_of_halves_does_not_stall_at_2048():
    assert run_node("CumSum", 20, np.ones(4096, np.float16), np.int64(0))[-1] == 4096


def test_a_softmax_over_more_halves_than_a_half_can_count():
    got = run_node("Softmax", 20, np.zeros(2**17, np.float16))
    assert_array_equal(got, np.full(2**17, 2.0**-17, np.float16), strict=True)


def test_log_sum_exp_survives_large_and_infinite_values():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    got = run_node("ReduceLogSumExp", 20, x, ints(1), keepdims=0)
    assert_allclose(got, [1000 + np.log(2), -np.inf, np.inf], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"round_mode": "up"}, [2.0**-127, 1, 2, 2, 2.0**127, np.nan]),
        ({"round_mode": "down"}, [2.0**-127, 1, 1, 1, 2.0**127, np.nan]),
        ({"round_mode": "nearest", "saturate": 0}, [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_casts_to_powers_of_two(options, expected):
    x = np.float32([0, 1, 1.25, 1.5, np.inf, np.nan])
    got = run_node("Cast", 24, x, to=TensorProto.FLOAT8E8M0, **options)
    assert_array_equal(got.astype(np.float64), expected)


def test_every_pair_of_number_types_converts():
    others = {TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128}
    codes = sorted(set(helper.get_all_tensor_dtypes()) - others)
    for source in codes:
        one = np.ones(1, helper.tensor_dtype_to_np_dtype(source))
        for target in codes:
            got = run_node("Cast", 28, one, to=target)
            assert got.dtype == helper.tensor_dtype_to_np_dtype(target)
            assert got.astype(np.float32) == 1, (one.dtype, got.dtype)


def test_reflection_may_be_wider_than_the_tensor():
    got = run_node("Pad", 20, ints(1, 2, 3), ints(5, 4), mode="reflect")
    assert_array_equal(got, np.pad([1, 2, 3], (5, 4), "reflect"))


def test_strings_are_padded_with_empty_ones():
    assert run_node("Pad", 20, np.array(["a"], object), ints(1, 0)).tolist() == ["", "a"]


def test_top_k_ranks_nan_highest_and_keeps_the_extremes_of_integers():
    assert_array_equal(
        run_node("TopK", 20, np.float32([1, np.nan, 2]), ints(2), outputs=2), [np.nan, 2]
    )
    assert run_node("TopK", 20, np.int8([-128, 127, 0]), ints(3), outputs=2).tolist() == [
        127,
        0,
        -128,
    ]


@pytest.mark.parametrize("indices", [ints([0, 1], [1, 2]), ints(1, 5)])
def test_a_sparse_constant_is_made_dense(indices):
    values = numpy_helper.from_array(np.float32([5, 6]), "values")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3])
    assert run_node("Constant", 20, sparse_value=sparse).tolist() == [[0, 5, 0], [0, 0, 6]]


def test_a_closed_gate_lets_through_as_little_as_it_should():
    x, w, r = np.ones((1, 1, 1), np.float32), np.float32([[[-40]]]), np.zeros((1, 1, 1), np.float32)
    got = run_node("RNN", 14, x, w, r, hidden_size=1, activations=["Sigmoid"])
    assert_allclose(got, np.exp(-40), rtol=1e-6)


def test_a_gru_that_does_not_update_keeps_a_small_state():
    x, w = np.ones((1, 1, 1), np.float32), np.float32([[[99], [0], [5]]])
    assert run_node("GRU", 14, x, w, 0 * w, None, None, x * 1e-10, hidden_size=1) == x * 1e-10
