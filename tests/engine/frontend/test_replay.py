"""A lowering is recorded once and replayed for its like. The weights must stay each node's own."""

import numpy as np
import pytest

from engine.frontend.segment import Scope
from tests.support.compiled import compiled
from tests.support.models import assert_agrees, normal, parse

X = {"x": abs(normal(3, 4))}


def model_of(body, **weights):
    weights = {name: np.float32(value) for name, value in weights.items()}
    return parse(f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}", **weights)


def test_layers_that_differ_only_in_their_weights_are_lowered_once(monkeypatch):
    lowered, call = [], Scope._call
    monkeypatch.setattr(Scope, "_call", lambda *args: lowered.append(args[1]) or call(*args))
    model = model_of("h = MatMul(x, a)  y = MatMul(h, b)", a=normal(4, 4), b=normal(4, 4, seed=1))
    compiled(model).trace({"x": (3, 4)})
    assert len(lowered) == 1
    assert_agrees(model, X)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("h = Pow(x, a)  y = Pow(h, b)", {"a": 2, "b": 0.3}),  # it reads the exponent
        ("h = Pow(x, a)  y = Pow(h, b)", {"a": 0.3, "b": 2}),
        (  # it folds a transpose
            "h = Gemm<transB = 1>(x, a)  y = Gemm<transB = 1>(h, b)",
            {"a": normal(4, 4), "b": normal(4, 4, seed=1)},
        ),
        ("h = Clip(x, a, a)  s = Add(h, x)  y = Clip(s, a, b)", {"a": 0.5, "b": 1}),  # one twice
    ],
)
def test_a_recording_that_depends_on_a_weights_values_serves_no_other(body, weights):
    assert_agrees(model_of(body, **weights), X)
