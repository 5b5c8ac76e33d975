import numpy as np
import pytest

from engine.passes.pipeline import PASSES
from engine.passes.scales import fold_scales
from tests.support.models import normal, parse
from tests.support.programs import checked, steps, traced

NORM = {"g": normal(4, seed=1), "t": normal(4, seed=2), "m": normal(4, seed=3), "v": normal(4) ** 2}
LAYERS = {
    "h = Conv(x, w, b)": ("float[2,3,5,5]", normal(4, 3, 3, 3)),
    "h = Conv<group=2>(x, w)": ("float[2,4,5]", normal(4, 2, 3)),
    "h = Gemm<transB=1>(x, w, b)": ("float[2,3]", normal(4, 3)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_batch_norm_goes_into_the_weights(layer):
    declared, weights = LAYERS[layer]
    text = f"({declared} x) => (float[] y) {{ {layer}  y = BatchNormalization(h, g, t, m, v) }}"
    program = traced(parse(text, w=weights, b=normal(4, seed=4), **NORM))
    folded = checked(program, fold_scales)
    assert (len(folded.nodes), len(folded.constants)) == (2, 2)
    [node] = checked(program, *PASSES).nodes
    assert node.origins[-1].operator == "BatchNormalization"


@pytest.mark.parametrize(
    ("outputs", "extra", "scale"),
    [
        ("float[] y, float[] h", "", normal(4)),  # the unscaled product is wanted too
        ("float[] y, float[] z", "z = MatMul(x, w)", normal(4)),  # the weights are shared
        ("float[] y", "", normal(4, 1)),  # the scale is per row
        ("float[] y", "", np.float32([1, np.inf, 1, 1])),
        ("float[] y", "", np.float32([1, 3e38, 1, 1])),  # the scaled weights would overflow
    ],
)
def test_it_declines(outputs, extra, scale):
    text = f"(float[4,3] x) => ({outputs}) {{ h = MatMul(x, w)  y = Mul(h, s)  {extra} }}"
    program = traced(parse(text, w=normal(3, 4), s=scale))
    assert steps(fold_scales(program)) == steps(program)
