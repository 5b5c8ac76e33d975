import numpy as np
import pytest

from engine import backend
from engine.errors import InvalidInput, InvalidOption
from tests.support.models import parse

MODEL = parse(
    "(float[1] w, float[1] x) => (float[1] y, float[1] x) { y = Add(x, w) }", w=np.float32([2])
)
X = np.float32([1])


@pytest.mark.parametrize("inputs", [[X], X, {"x": X}])
def test_inputs_and_outputs_go_by_position_or_by_name(inputs):
    outputs = backend.run_model(MODEL, inputs)
    assert [output.item() for output in outputs] == [3, 1]
    assert outputs["y"] == 3


def test_too_many_inputs_are_refused():
    with pytest.raises(InvalidInput, match=r"takes \['x'\], got 2 inputs"):
        backend.prepare(MODEL).run([X, X])


def test_only_the_cpu_is_offered():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    with pytest.raises(InvalidOption, match="'CUDA'"):
        backend.prepare(MODEL, "CUDA")
