import pytest

from engine.profile.graph import view_graph
from tests.support.compiled import compiled
from tests.support.models import assert_agrees, normal
from tests.support.networks import cnn, tokens, transformer

pytestmark = pytest.mark.usefixtures("each_kind_of_kernel")


@pytest.mark.parametrize("lengths", [(1,), (8,), (19, 12, 5), (40, 0)])
def test_a_transformer_at_any_batch_and_length(lengths):
    assert_agrees(transformer(), tokens(*lengths))


@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (3, 3, 45, 61)])
def test_a_cnn_at_any_batch_and_size(shape):
    assert_agrees(cnn(), {"x": normal(*shape)})


def test_shapes_are_compiled_once_and_share_their_weights():
    model = compiled(transformer())
    for length in (4, 9, 4, 9):
        model.run(tokens(length))
    assert (model.meter.compiles, model.meter.cache_hits) == (2, 2)

    def matrices(length):
        program = model.executable({"ids": (1, length), "mask": (1, length)}).segment.program
        return {value.constant for value in program.constants if value.size >= 64 * 64}

    assert len(matrices(4)) == 12
    assert matrices(4) == matrices(9)


def test_the_graph_names_each_tensor_once_and_says_where_nodes_came_from():
    graph = view_graph(compiled(cnn()), {"x": (1, 3, 32, 32)})
    made = [tensor.name for tensor in graph.inputs + graph.constants]
    for node in graph.nodes:
        assert set(node.inputs) <= set(made)
        made += node.outputs
    assert len(set(made)) == len(made)
    assert (graph.nodes[0].origin, graph.nodes[0].outputs) == (["Conv_a", "Relu_b"], ["b"])
    assert [(t.name, t.datatype, t.shape) for t in graph.outputs] == [("y", "FP32", [1, 10])]
