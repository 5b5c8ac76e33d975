"""Integer division by zero is refused, by the name of the node."""

import numpy as np
import pytest

from engine import CompileOptions, InferenceSession
from engine.errors import InvalidInput, Refusal
from tests.support.operators import ints, run_node
from tests.support.plan import device_program, model_of
from tests.support.programs import steps

pytestmark = pytest.mark.usefixtures("each_kind_of_kernel")

DIVISIONS = ["Div", "Mod", "Mod<fmod = 1>"]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("division", DIVISIONS)
def test_the_node_that_divides_is_named_among_its_neighbours(division, optimize):
    inputs = {"a": ints(7, 8), "b": ints(2, 3)}
    body = f"q = Div(a, b) d = Sub(b, one) r = {division}(q, d) y = Add(r, a)"
    model = model_of(body, inputs, "int64 y", one=np.int64(1))
    session = InferenceSession(model, options=CompileOptions(optimize=optimize))
    with pytest.raises(InvalidInput, match=r"_r' .*division by zero; check input 'b'"):
        session.run(inputs | {"b": ints(2, 1)})
    with pytest.raises(InvalidInput, match="'Div_q'"):
        session.run(inputs | {"b": ints(0, 3)})
    assert session.run(inputs)["y"].tolist() == ([10, 9] if division == "Div" else [7, 8])


@pytest.mark.parametrize("size", [2, 10_000])
@pytest.mark.parametrize("dividend", ["x", "w"])
@pytest.mark.parametrize("division", DIVISIONS)
def test_a_constant_zero_is_refused(division, dividend, size):
    inputs = {"x": np.ones(size, np.int32)}
    body = f"q = {division}({dividend}, w) y = Add(q, x)"
    model = model_of(body, inputs, "int32 y", w=np.arange(size, dtype=np.int32))
    with pytest.raises(Refusal, match=r"_q' .*division by zero"):
        InferenceSession(model).run(inputs)


def test_another_constant_costs_no_step():
    model = model_of("q = Div(x, w) y = Mod(q, w)", {"x": ints(7, 8)}, "int64 y", w=ints(2, 3))
    assert steps(device_program(model)) == ["Codelet"]


def test_floats_and_empty_tensors_are_not_refused():
    assert run_node("Div", 14, np.float32(1), np.float32(0)) == np.inf
    assert run_node("Div", 14, ints(), ints(0)).size == 0
