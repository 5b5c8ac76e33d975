"""Faults that users of other runtimes have reported, each standing for a kind."""

import tracemalloc

import numpy as np
import pytest

from engine import InferenceSession
from engine.errors import InvalidInput
from tests.support.models import assert_agrees, normal, parse

pytestmark = pytest.mark.usefixtures("each_kind_of_kernel")


def run(model, **inputs):
    return InferenceSession(model).run(inputs)


def test_zero_padding_is_not_folded_into_a_max_pool():
    text = """(float[1,1,2,2] x) => (float y) {
        p = Pad(x, pads)  y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (p) }"""
    y = run(parse(text, pads=[0, 0, 1, 1] * 2), x=-np.ones((1, 1, 2, 2), np.float32))["y"]
    assert y.ravel().tolist() == [0] * 4


def test_a_look_alike_of_layer_norm_keeps_its_own_meaning():
    mean = "ReduceMean <axes = [-1], keepdims = 0>"
    model = parse(
        f"""(float[2,2] x) => (float[2,2] y) {{
            m = {mean} (x)  d = Sub(x, m)  q = Pow(d, two)  v = {mean} (q)  e = Add(v, epsilon)
            s = Sqrt(e)  n = Div(d, s)  g = Mul(n, ones)  y = Add(g, zeros) }}""",
        opset=11,
        two=np.float32(2),
        epsilon=np.float32(1e-12),
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
    )
    y = run(model, x=np.float32([[1, 3], [5, 7]]))["y"]
    np.testing.assert_allclose(y, [[-0.4472, -1.3416], [1.3416, 0.4472]], atol=1e-4)


def test_fusion_keeps_a_value_that_is_an_output():
    text = "(float[1,1] x) => (float h, float y) { h = MatMul(x, w)  d = Sub(h, k)  y = Relu(d) }"
    outputs = run(parse(text, w=np.float32([[2]]), k=np.float32(3)), x=np.float32([[1]]))
    assert (outputs["h"].tolist(), outputs["y"].tolist()) == ([[2]], [[0]])


def test_a_transposed_weight_is_held_once_for_all_shapes():
    w = normal(1024, 1024)
    model = parse("(float[N,1024] x) => (float y) { t = Transpose(w)  y = MatMul(x, t) }", w=w)
    tracemalloc.start()
    try:
        session = InferenceSession(model)
        for rows in (1, 2, 16, 40):
            session.run({"x": w[:rows]})
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes < 1.25 * w.nbytes  # the original is in a file, and is paged out


def test_an_initializer_that_is_an_input_is_a_default():
    text = "(float[1] x, float[1] w) => (float[1] y) { s = Mul(w, w)  y = Add(x, s) }"
    model, x, w = parse(text, opset=8, w=np.float32([2])), np.float32([1]), np.float32([3])
    session = InferenceSession(model)
    assert [session.run(it)["y"][0] for it in ({"x": x}, {"x": x, "w": w}, {"x": x})] == [5, 10, 5]
    model.ir_version = 3
    with pytest.raises(InvalidInput, match="unknown input 'w'"):
        run(model, x=x, w=w)


def test_outputs_that_are_inputs_constants_or_each_other():
    session = InferenceSession(
        parse("""(float[2] x) => (float[2] x, float[2] a, float[2] b, int64[1] s) {
            a = Relu(x)  b = Identity(a)  s = Shape(x) }""")
    )
    x = np.float32([-1, 2])
    first = session.run({"x": x})
    for array in (x, *session.run({"x": -x}).values()):
        array[...] = 9
    first["a"] += 1
    assert [array.tolist() for array in first.values()] == [[-1, 2], [1, 3], [0, 2], [2]]


def test_names_that_are_not_identifiers():
    model = parse(
        '(float[2] "a/b:0", float[2] a_b_0) => (float[2] "512") { "512" = Sub("a/b:0", a_b_0) }'
    )
    assert list(assert_agrees(model, {"a/b:0": normal(2), "a_b_0": normal(2, seed=1)})) == ["512"]


EMBEDDING = parse(
    """(int64[N,T] ids) => (float[N,T,4] y) { e = Gather(table, ids)
        length = Shape <start = 1> (ids)  p = Slice(positions, zero, length)  s = Add(e, p)
        m = MatMul(s, w)  y = Softmax(m) }""",
    table=normal(10, 4),
    positions=normal(8, 4),
    zero=[0],
    w=normal(4, 4),
)


def test_an_empty_batch():
    assert run(EMBEDDING, ids=np.zeros((0, 3), np.int64))["y"].shape == (0, 3, 4)
    model = parse("(float[N,4] x) => (float y) { y = Reshape(x, s) }", s=[0, -1])
    with pytest.raises(InvalidInput, match="the batch is empty"):
        run(model, x=normal(0, 4))


@pytest.mark.parametrize("ids", [[[1, 10]], [[1] * 9]])
def test_an_index_out_of_range_names_the_input_and_spoils_nothing(ids):
    session = InferenceSession(EMBEDDING)
    before = session.run({"ids": np.array([[1, 2]])})["y"]
    with pytest.raises(InvalidInput, match="'ids'"):
        session.run({"ids": np.array(ids)})
    np.testing.assert_array_equal(session.run({"ids": np.array([[1, 2]])})["y"], before)


def test_a_mean_of_halves_does_not_overflow():
    model = parse("(float16[4096] x) => (float16[1] y) { y = ReduceMean(x) }")
    assert run(model, x=np.full(4096, 100, np.float16))["y"].tolist() == [100]
