"""What ONNX's conformance cases leave out: old opsets, empty tensors, strides and odd types."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.models import assert_agrees, declare, normal
from tests.support.operators import ints, one_node

X, EMPTY, IMAGE = normal(2, 3, 4), normal(0, 3, 4), normal(2, 8, 4, 6)
WHOLE = (X * 9).astype(np.int32)
TIED = np.random.default_rng(0).integers(0, 4, (3, 20))
EXTREME = np.float32([-np.inf, -200, -30, -0.0, 1e-9, 30, 200, np.inf])
PICKS = np.random.default_rng(0).integers(-3, 3, (2, 2, 3))
WORDS = np.array([["the", "Cat", "sat", "on", "the", "Cat", "é"]], object)
NGRAMS = {
    "pool_strings": ["the", "Cat", "the", "Cat", "Cat", "on", "the", "sat", "the"],
    "ngram_counts": [0, 2, 6],
    "ngram_indexes": [3, 0, 1, 2, 4],
    "weights": [0.5, 2.0, 3.0, 4.0, 5.0],
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
}
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def case(operator, opset, *arrays, **options):
    return pytest.param((operator, opset, *arrays), options, id=f"{operator}-{opset}")


OLD_OPSETS = [
    *(case(f"Reduce{name}", 7, abs(X), axes=[0, 2], keepdims=0) for name in REDUCTIONS.split()),
    *(case(name, 11, X, axis=1) for name in ("Softmax", "LogSoftmax", "Hardmax")),
    *(case(name, 7, X) for name in ("Softmax", "ReduceSum", "ArgMax", "Dropout", "Flatten")),
    *(case("Pad", 7, X, pads=[0, 1, 2, 0, 2, 1], mode=mode) for mode in ("edge", "reflect")),
    case("Pad", 7, X, pads=[1, -1, 2, 0, 2, -1], value=1.5),
    case("Clip", 7, X, min=-0.5, max=0.25),
    case("Clip", 7, EXTREME, min=0.0),
    case("Slice", 7, X, starts=[1, -3], ends=[100, -1], axes=[0, 2]),
    case("Slice", 7, X, starts=[1], ends=[2]),
    case("Split", 7, X, axis=2, split=[1, 3], outputs=2),
    case("Split", 7, X, outputs=2),
    case("Squeeze", 7, normal(1, 3, 1), axes=[2]),
    case("Squeeze", 7, normal(1, 3, 1)),
    case("Unsqueeze", 7, X, axes=[4, 0]),
    case("TopK", 7, X, k=2, axis=1, outputs=2),
    case("TopK", 10, X, ints(3), outputs=2),
    case("Scatter", 9, X, ints([[2, 0]]), normal(1, 1, 2), axis=2),
    case("DepthToSpace", 7, IMAGE, blocksize=2),
    case("SpaceToDepth", 7, IMAGE, blocksize=2),
    case("PRelu", 7, X, normal(3, 1)),
    case("Mean", 8, X, normal(4), normal(3, 1)),
    case("OneHot", 11, PICKS, np.int64(3), np.float32([2, 5]), axis=1),
    case("DFT", 17, normal(2, 6, 5, 1), np.int64(8), onesided=1),
]

EMPTY_TENSORS = [
    *(case(name, 18, EMPTY) for name in ("Relu", "Softmax", "LogSoftmax", "Trilu", "NonZero")),
    *(case(f"Reduce{name}", 18, EMPTY, ints(0)) for name in ("Sum", "Prod", "Max", "L2")),
    case("Add", 18, EMPTY, normal(4)),
    case("ArgMax", 18, EMPTY, axis=1),
    case("Concat", 18, EMPTY, X, axis=0),
    case("ConstantOfShape", 18, ints(2, 0)),
    case("CumSum", 18, EMPTY, np.int64(0), exclusive=1, reverse=1),
    case("Compress", 18, X, np.zeros(3, bool), axis=1),
    case("Det", 18, normal(0, 2, 2)),
    case("Expand", 18, normal(1, 4), ints(0, 1)),
    case("Gather", 18, X, ints(), axis=1),
    case("GatherElements", 18, X, PICKS[:0], axis=1),
    case("GatherND", 18, X, np.zeros((0, 2), np.int64)),
    case("GatherND", 18, X, np.zeros((0, 2), np.int64), constant=[1]),
    case("Pad", 18, EMPTY, ints(1, 0, 0, 1, 0, 1), np.float32(7)),
    case("Range", 18, np.int64(5), np.int64(5), np.int64(1)),
    case("ScatterND", 18, X, np.zeros((0, 1), np.int64), EMPTY),
    case("Split", 18, X, ints(0, 2), outputs=2),
    case("Tile", 18, X, ints(1, 0, 2)),
    case("TopK", 18, X, ints(0), outputs=2),
    case("TopK", 18, EMPTY, ints(2), outputs=2),
    case("Unique", 18, normal(0), outputs=4),
    case("Cast", 18, WORDS[:0], to=TensorProto.INT64),
]

CORNERS = [
    *(case(name, 20, EXTREME) for name in ("Elu", "Selu", "Celu", "Softplus", "Sigmoid", "Sign")),
    *(case("LeakyRelu", 20, EXTREME[1:], alpha=alpha) for alpha in (0.0, 0.2, 3.0, -1.0)),
    *(case("TopK", 20, TIED, ints(7), largest=largest, outputs=2) for largest in (0, 1)),
    *(case("Mod", 20, WHOLE, np.int32(-4), fmod=fmod) for fmod in (0, 1)),
    *(case(f"Reduce{name}", 18, WHOLE, ints(1)) for name in ("Mean", "L1", "L2", "Max")),
    *(case("TfIdfVectorizer", 9, WORDS, mode=mode, **NGRAMS) for mode in ("TF", "IDF", "TFIDF")),
    case("Div", 20, WHOLE, np.int32(-4)),
    case("Pow", 20, abs(WHOLE), np.float32(0.5)),
    case("Pow", 20, X, np.int64(3), constant=[1]),
    case("Range", 20, np.int64(2**60), np.int64(2**60 - 7), np.int64(-3)),
    case("Range", 20, np.float64(0.1), np.float64(1), np.float64(0.2)),
    case("Slice", 20, X, ints(2**63 - 1), ints(-(2**63)), ints(-1), ints(-1)),
    case("Pad", 20, X, ints(5, 9), None, ints(-1), mode="wrap"),
    case("Pad", 20, X, ints(-1, 2), None, ints(2), mode="reflect"),
    case("GatherElements", 20, X, PICKS, axis=1),
    case("GatherND", 20, X, PICKS[..., :2], batch_dims=1),
    case("GatherND", 20, X, PICKS[..., :2], batch_dims=1, constant=[1]),
    case("GatherND", 20, X, ints(-1, 2, 3), constant=[1]),
    case("ScatterElements", 20, X, PICKS, normal(2, 2, 3), axis=1, reduction="add"),
    case("ReverseSequence", 20, X, ints(3, 0), batch_axis=0, time_axis=1),
    case("ArgMin", 20, TIED, axis=1, select_last_index=1),
    case("LogSoftmax", 20, TIED.astype(np.float32)),
    case("Unique", 20, WORDS, sorted=0, outputs=4),
    case("Unique", 20, TIED[:2], axis=1, sorted=0, outputs=4),
    case("NonZero", 20, TIED, constant=[0]),
    case("Compress", 20, X, np.array([True, False, True]), axis=1, constant=[1]),
    case("Where", 20, TIED[:, :7] > 1, WORDS, WORDS[:, ::-1]),
    case("Cast", 20, np.float32([1, 0.1, 1e20, -np.inf, np.nan]), to=TensorProto.STRING),
    case("Cast", 20, ints(-(2**62), 7), to=TensorProto.STRING),
    case("Cast", 20, np.array(["9007199254740993", "-3", "100.5"], object), to=TensorProto.INT64),
    case("Cast", 20, np.array("12", object), to=TensorProto.INT32),
    case("Cast", 20, np.array(["1E8", "-INF", "NaN"], object), to=TensorProto.FLOAT),
    case("StringSplit", 20, WORDS, delimiter="a", outputs=2),
    case("STFT", 20, normal(2, 40, 1), np.int64(4), normal(8)),
    case("MelWeightMatrix", 20, *ints(40, 512, 16000), *np.float32([20, 7600])),
    case("Constant", 20, value_floats=[1.5, 2.0]),
    case("Constant", 20, value_int=3),
    case("Constant", 20, value_strings=["a", "é"]),
]


@pytest.mark.parametrize(("node", "options"), OLD_OPSETS + EMPTY_TENSORS + CORNERS)
def test_agrees(node, options):
    assert_agrees(*one_node(*node, **options))


def has_a_matrix_input(param):
    node, options = param.values
    return len(node) > 2 and np.ndim(node[2]) > 1 and 0 not in options.get("constant", ())


@pytest.mark.parametrize(
    ("node", "options"), list(filter(has_a_matrix_input, OLD_OPSETS + CORNERS))
)
def test_agrees_when_the_first_input_is_a_strided_view(node, options):
    model, inputs = one_node(*node, **options)
    inputs["stored"] = inputs.pop("x0").T.copy()
    model.graph.input[0].CopyFrom(declare("stored", inputs["stored"]))
    model.graph.node.insert(0, helper.make_node("Transpose", ["stored"], ["x0"]))
    assert_agrees(model, inputs)
