import numpy as np
import pytest

from engine.profile.graph import view_graph
from tests.support.add_mul_add import CASES, Case
from tests.support.compiled import compiled
from tests.support.models import assert_agrees


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_is_one_node_and_exact(case):
    model = compiled(case.model)
    graph = view_graph(model, {})
    sizes = [len(part) for part in (graph.inputs, graph.constants, graph.nodes, graph.outputs)]
    assert sizes == [2, 2, 1, len(case.outputs)]
    assert graph.nodes[0].outputs == list(case.outputs)
    np.testing.assert_equal(model.run(case.inputs).outputs, case.expected)


def test_a_quantised_product_saturates_as_onnx_says():
    case = Case("uint8", "y", quantise_product=True)
    assert len(view_graph(compiled(case.model), {}).nodes) == 1
    y = assert_agrees(case.model, case.inputs)["y"]
    assert y.ravel().tolist() == [21, 15, 15, 29, 19, 19, 16, 11, 11, 16, 10, 10]
