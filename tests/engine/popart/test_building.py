import inspect

import numpy as np
import onnx
import pytest

import engine
from engine import popart
from engine.errors import InvalidModel, InvalidOption, UnsupportedOperators
from tests.support.models import assert_close, normal, oracle, parse
from tests.support.popart import session_of, value_of

X = normal(4, 6)


def with_input(**keywords):
    builder = popart.Builder(**keywords)
    return builder, builder.addInputTensor(popart.TensorInfo(X))


def model_of(builder):
    return onnx.load_from_string(builder.getModelProto())


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ("FLOAT", "float32"),
        ("float", "float32"),
        ("float32", "float32"),
        ("FLOAT16", "float16"),
        ("DOUBLE", "float64"),
        (np.int32, "int32"),
        (popart.DataType.UINT32, "uint32"),
    ],
)
def test_types_mean_what_they_mean_in_popart(given, dtype):
    builder = popart.Builder()
    names = [
        builder.addInputTensor(given, [2, 3]),
        builder.addInputTensor(popart.TensorInfo(given, (2, 3)), "named"),
        builder.addInputTensor(dataType=given, shape=[2, 3], debugContext="named"),
    ]
    assert names == builder.getInputTensorIds() == ["input", "named", "named/1"]
    assert list(map(builder.getTensorDtypeString, names)) == [dtype] * 3


def test_the_engines_own_classes_keep_their_meanings_and_point_here():
    builder = engine.Builder()
    builder.add_output_tensor(builder.add_input_tensor("float", [2]))
    assert builder.get_model_proto().graph.input[0].type.tensor_type.elem_type == 11  # DOUBLE
    with pytest.raises(InvalidOption, match=r"popart\.Builder"):
        builder.add_input_tensor("FLOAT", [2])
    with pytest.raises(InvalidOption, match=r"popart\.DataFlow"):
        engine.DataFlow(1, ["y"])


def test_a_network_with_popart_s_order_of_arguments_is_standard_onnx():
    builder, image = popart.Builder(), normal(2, 3, 8, 8)
    ops, weight = builder.aiOnnx, builder.addInitializedInputTensor
    x = builder.addInputTensor("FLOAT", image.shape)
    y = ops.conv([x, weight(normal(4, 3, 3, 3))], [1, 1], 1, [], [1, 1, 1, 1], [2, 2], "stem")
    [y] = ops.batchnormalization([y, *(weight(abs(normal(4, seed=n))) for n in range(4))], 1)
    [y] = ops.maxpool([ops.relu([y], debugPrefix="act")], 1, [2, 2], 0, [], [], 0, [2, 2])
    assert builder.getTensorShape(y) == [2, 4, 2, 2]
    [y] = ops.dropout([builder.reshape_const(ops, [y], [2, -1])], 1, 0.1)
    y = ops.gemm([y, weight(normal(5, 16)), ops.constant(normal(5), "bias")], 1, 1, 0, 1)
    y = ops.cast([ops.softmax([y], axis=1)], "FLOAT16")
    builder.addOutputTensor(y)
    onnx.checker.check_model(model := model_of(builder))
    assert_close(value_of(builder, y, {x: image}), oracle(model, {x: image})[y])


def test_a_model_has_one_opset():
    builder, x = with_input()
    builder.aiOnnx.relu([x])
    assert model_of(builder).opset_import[0].version == 10
    with pytest.raises(InvalidOption, match="opset 10, so not also 11"):
        builder.aiOnnxOpset11.relu([x])
    builder, x = with_input(opsets={"ai.onnx": 9, "ai.graphcore": 1})
    assert_close(value_of(builder, builder.aiOnnx.slice([x], [3], [1], [1]), {x: X}), X[:, 1:3])


GRAPHCORE_CALLS = [
    (lambda ops, x: ops.scale([x], 2, "twice"), X * 2),
    (lambda ops, x: ops.scaledadd([x, x], scale1=3), X * 4),
    (lambda ops, x: ops.reshape(x, [3, 8]), X.reshape(3, 8)),
    (lambda ops, x: ops.slice([x], [3], [1], [0]), X[1:3]),
    (lambda ops, x: ops.subsample([x], [2, 3], debugContext="s"), X[::2, ::3]),
    (lambda ops, x: ops.reducemedian([x], [1], 0)[0], np.sort(X)[:, 2]),
    (lambda ops, x: ops.l1loss([x], 0.5, popart.ReductionType.NoReduction), abs(X) / 2),
    (lambda ops, x: ops.identityloss([x], reduction=popart.ReductionType.Sum), X.sum()),
    (lambda ops, x: ops.init([2], popart.DataType.FLOAT, popart.InitType.Zero, "i"), X[0, :2] * 0),
]


@pytest.mark.parametrize(("call", "expected"), GRAPHCORE_CALLS)
def test_graphcore_s_methods(call, expected):
    builder, x = with_input()
    y = call(builder.aiGraphcore, x)
    assert builder.getTensorShape(y) == list(expected.shape)
    assert_close(value_of(builder, y, {x: X}), np.asarray(expected))


def test_layers_with_several_outputs():
    builder, x = with_input()
    ops, weight = builder.aiGraphcore, builder.addInitializedInputTensor
    normed = ops.groupnormalization([x, weight(normal(6)), weight(normal(6))], 2)
    assert list(map(builder.getTensorShape, normed)) == [[4, 6], [8], [8]]
    steps = ops.reshape(x, [2, 2, 6])
    states = ops.lstm([steps, weight(normal(4, 9, 3))], outputFullSequence=0)
    assert list(map(builder.getTensorShape, states)) == [[2, 3], [2, 3]]
    kernel = weight(normal(5, 2, 3))
    convolved = ops.multiconv([[steps, kernel]] * 2, strides=[[1], [2]], pads=[[0, 0], [1, 1]])
    assert list(map(builder.getTensorShape, convolved)) == [[2, 5, 4], [2, 5, 3]]


def test_outputs_are_typed_past_graphcore_s_operators_and_computed_shapes():
    builder = popart.Builder()
    ops, x = builder.aiOnnx, builder.addInputTensor("FLOAT16", [20, 30])
    y = builder.aiGraphcore.gelu([x])
    extents = ops.shape([ops.transpose([y])])
    assert [builder.getTensorShape(y), builder.getTensorShape(extents)] == [[20, 30], [2]]
    builder.addOutputTensor(z := ops.reshape([y, extents]))
    assert model_of(builder).graph.output[0] == onnx.helper.make_tensor_value_info(z, 10, [30, 20])


def test_a_subgraph_is_called_twice():
    builder, x = with_input()
    bias = builder.addInitializedInputTensor(normal(6))
    body = builder.createSubgraphBuilder()
    body.setGraphName("layer")
    body.addInputTensorFromParentGraph(bias)
    total = body.aiOnnx.add([body.addInputTensor(popart.TensorInfo(X)), bias])
    assert body.getTensorShape(total) == [4, 6]
    body.addOutputTensor(total)
    [y] = builder.aiGraphcore.call(builder.aiGraphcore.call([x], 1, body), 1, body, "again")
    assert builder.getTensorShape(y) == [4, 6]
    assert_close(value_of(builder, y, {x: X}), X + 2 * normal(6))


def test_a_loop_and_a_branch():
    builder, x = with_input()
    go = builder.addInputTensor("BOOL", [])
    body, yes, no = (builder.createSubgraphBuilder() for _ in range(3))
    _, more, carried = (body.addUntypedInputTensor() for _ in range(3))
    body.addOutputTensor(more)
    body.addOutputTensor(body.aiGraphcore.scale([carried], 2))
    [y] = builder.aiOnnx.loop([builder.aiOnnx.constant(np.array(3)), "", x], 1, body)
    yes.addOutputTensor(yes.aiOnnx.neg([y]))
    no.addOutputTensor(y)
    [z] = builder.aiOnnx.logical_if([go], 1, no, yes, name="choice")
    assert_close(value_of(builder, z, {x: X, go: np.array(True)}), -8 * X)


def test_a_saved_model_is_built_on(tmp_path):
    first, x = with_input()
    w = first.addInitializedInputTensor(X, "w")
    first.addOutputTensor(y := first.aiOnnxOpset11.add([x, w]))
    first.saveModelProto(path := str(tmp_path / "model.onnx"))
    for source in path, first.getModelProto():
        builder = popart.Builder(source)
        assert (builder.getInputTensorIds(), builder.getOutputTensorIds()) == ([x], [y])
        assert builder.isInitializer(w) and not builder.isInitializer(x)
        z = builder.aiOnnx.add([y, w])
        assert z == "Add:0/1"
        assert_close(value_of(builder, z, {x: X}), 3 * X)


def test_an_open_extent_is_minus_one():
    model = parse("(float[N,3] x) => (float[N,3] z) { y = Relu(x) z = Neg(y) }")
    builder = popart.Builder(model.SerializeToString())
    assert list(map(builder.getTensorShape, "xyz")) == [[-1, 3]] * 3
    assert model_of(builder).graph == model.graph


def test_floats_become_halves():
    builder, x = with_input()
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(X)])
    y = builder.aiOnnx.add([builder.aiOnnx.cast([y], "FLOAT"), builder.aiOnnx.constant(X)])
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertFloatsToHalfs()
    halves = popart.Builder(transformer.getModelProto())
    assert_close(value_of(halves, y, {x: X.astype("f2")}), (X * X + X).astype("f2"))


@pytest.mark.parametrize("scale", [1e-7, -3e38])
def test_a_constant_that_a_half_cannot_hold_is_named(scale):
    builder, x = with_input()
    builder.aiOnnx.mul([x, builder.addInitializedInputTensor(np.float32([scale]), "scale")])
    with pytest.warns(UserWarning, match="such as 'scale', are too large or too small"):
        popart.GraphTransformer(builder.getModelProto()).convertFloatsToHalfs()


def test_notes_are_saved_under_popart_s_names():
    builder, x = with_input()
    with builder.virtualGraph(1):
        with builder.virtualGraph(2):
            inner = builder.aiOnnx.relu([x])
        assert builder.getVirtualGraph() == 1
        y = builder.aiOnnx.matmul([inner, builder.addInitializedInputTensor(X.T)])
    assert not builder.hasVirtualGraph()
    assert (builder.getVirtualGraph(inner), builder.getPartialsType(y)) == (2, "FLOAT")
    builder.virtualGraph({y}, 3)
    builder.setPartialsType(y, "HALF")
    builder.setAvailableMemoryProportion(y, 0.25)
    builder.recomputeOutputInBackwardPass(y)
    saved = model_of(builder).graph.node[1].attribute
    assert {it.name: onnx.helper.get_attribute_value(it) for it in saved} == {
        "__debug_info_id": 1,
        "__ipu_number": 3,
        "__partials_type": b"HALF",
        "__available_memory": 0.25,
        "__recompute_output_in_backward_pass": 2,
    }


def test_an_error_names_the_script_s_line():
    builder, x = with_input()
    y, line = builder.aiGraphcore.reshape(x, [5]), inspect.currentframe().f_lineno
    with pytest.raises(InvalidModel, match=rf"test_building.py:{line}\)"):
        builder.getTensorShape(y)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda b, x: b.addInputTensor("REAL", [1]), "'REAL'.*FLOAT16"),
        (lambda b, x: b.aiOnnx.relu([x], alpha=1), "takes args and debugContext"),
        (lambda b, x: b.aiGraphcore.scale([x]), "needs scale"),
        (lambda b, x: b.aiGraphcore.gelu(["y"]), "'y' is not a tensor"),
        (lambda b, x: b.aiGraphcore.copyvarupdate([x, x]), "copyvarupdate is for training"),
        (lambda b, x: b.virtualGraph(-1), "0 or more"),
        (lambda b, x: b.virtualGraph(x, 1), "no node"),
        (lambda b, x: b.setPartialsType(x, "double"), "half or float"),
        (lambda b, x: b.setAvailableMemoryProportion(x, 2), "at most 1"),
        (lambda b, x: popart.Builder(b"no model"), "expected an ONNX model"),
    ],
)
def test_bad_calls(call, words):
    with pytest.raises(popart.popart_exception, match=words):
        call(*with_input())


def test_what_is_ignored_or_lacking_is_named():
    builder, x = with_input()
    with pytest.warns(match="schedulePriority") as caught, builder.schedulePriority(1.0):
        [y] = builder.customOp("Mine", 1, "my.ops", [x], {"n": 2})
    assert caught[0].filename == __file__
    with pytest.raises(UnsupportedOperators, match="Mine"):
        session_of(builder, [y])
    with pytest.raises(AttributeError, match="'replicatedallreduce'"):
        builder.aiGraphcore.replicatedallreduce([x])
