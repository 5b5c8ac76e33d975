import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from engine import InferenceSession
from tests.support.models import parse
from tests.support.operators import one_node, run_node

COUNT = 20_000


def two_runs(**options):
    session = InferenceSession(one_node("RandomNormal", 20, shape=[8], **options)[0])
    return np.stack([session.run({})["y0"] for _ in range(2)])


def test_a_seed_gives_a_repeatable_stream():
    first, second = two_runs(seed=1.5)
    assert (first != second).all()
    assert_array_equal(two_runs(seed=1.5), [first, second])
    assert (two_runs(seed=1.25) != [first, second]).all()


def test_without_a_seed_every_session_differs():
    assert (two_runs() != two_runs()).all()


def test_equal_nodes_draw_apart():
    text = """() => (float[8] y) {
        a = RandomUniform<shape = [8]>()
        b = RandomUniform<shape = [8]>()
        y = Sub(a, b)
    }"""
    assert InferenceSession(parse(text)).run({})["y"].any()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_distributions(dtype):
    like = np.zeros(COUNT, dtype)
    normal = run_node("RandomNormalLike", 20, like, mean=3.0, scale=2.0, seed=0.0)
    uniform = run_node("RandomUniformLike", 20, like, low=-1.0, high=5.0, seed=0.0)
    coins = run_node("Bernoulli", 20, like + 0.2, seed=0.0)
    assert normal.dtype == uniform.dtype == coins.dtype == dtype
    assert_allclose([normal.mean(dtype=float), normal.std(dtype=float)], [3, 2], atol=0.05)
    assert_allclose(np.quantile(uniform.astype(float), [0, 0.5, 1]), [-1, 2, 5], atol=0.1)
    assert coins.mean(dtype=float) == pytest.approx(0.2, abs=0.01)


def test_multinomial_follows_its_logits():
    logits = np.float32([[0, -np.inf, np.log(3)], [-np.inf, 1000, -np.inf]])
    drawn = run_node(
        "Multinomial", 20, logits, sample_size=COUNT, seed=0.0, dtype=TensorProto.INT64
    )
    shares = [np.bincount(row, minlength=3) / COUNT for row in drawn]
    assert_allclose(shares, [[0.25, 0, 0.75], [0, 1, 0]], atol=0.01)


def test_dropout_in_training_scales_what_it_keeps():
    x = np.ones(COUNT, np.float32)
    model, inputs = one_node("Dropout", 20, x, np.float32(0.75), True, seed=0, outputs=2)
    y, kept = InferenceSession(model).run(inputs).values()
    assert_array_equal(y, kept * 4)
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
