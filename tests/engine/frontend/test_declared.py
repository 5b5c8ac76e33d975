"""An output has the element type that its model declares."""

import numpy as np
import pytest

from engine import InferenceSession
from engine.errors import EngineError
from tests.support.models import parse

X = np.array([0, 1.5, 300], np.float32)


def run(declared, body):
    model = parse(f"(float[3] x) => ({declared} y) {{ {body} }}", domains={"ai.onnx.ml": 3})
    return InferenceSession(model).run({"x": X})["y"]


@pytest.mark.parametrize(
    ("declared", "body", "expected"),
    [
        ("double[3]", "y = ai.onnx.ml.Scaler<scale = [2.0]>(x)", np.array([0.0, 3, 600])),
        ("float16[3]", "y = Relu(x)", X.astype(np.float16)),
        ("int32[1]", "y = ArgMax(x)", np.array([2], np.int32)),
        ("int32[1]", "y = Shape(x)", np.array([3], np.int32)),
        ("int32[1,N]", "y = NonZero(x)", np.array([[1, 2]], np.int32)),
        ("float[1,N]", "at = NonZero(x) y = Neg(at)", np.array([[-1, -2]], np.float32)),
    ],
)
def test_an_output_is_converted(declared, body, expected):
    np.testing.assert_array_equal(run(declared, body), expected, strict=True)


def test_the_items_of_a_sequence_are_converted():
    [item] = run("seq(double[3])", "y = SequenceConstruct(x)")
    np.testing.assert_array_equal(item, X.astype(np.float64), strict=True)


@pytest.mark.parametrize(
    ("declared", "body", "message"),
    [
        ("int64[3]", "y = Relu(x)", "declared int64, which cannot hold 1.5"),
        ("uint8[3]", "y = Cast<to = 7>(x)", "declared uint8, which cannot hold 300"),
        ("string[3]", "y = Relu(x)", "gives float32 for an output of"),
    ],
)
def test_a_type_that_cannot_hold_the_answer_is_refused(declared, body, message):
    with pytest.raises(EngineError, match=message):
        run(declared, body)
