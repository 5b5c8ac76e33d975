import pytest

from engine.passes.pipeline import PASSES
from tests.support.models import assert_agrees
from tests.support.programs import checked, traced
from tests.support.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(120))
def test_optimised_and_not_agree_with_onnxruntime(seed):
    graph = RandomGraph(seed)
    model = graph.model()
    assert_agrees(model, graph.inputs)
    checked(traced(model), *PASSES)
