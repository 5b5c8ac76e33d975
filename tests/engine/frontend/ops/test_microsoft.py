"""The com.microsoft domain against onnxruntime, which defines it."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from engine import InferenceSession
from engine.errors import UnsupportedOperators
from tests.support.domains import in_domain
from tests.support.models import assert_agrees, normal, oracle
from tests.support.mutations import assert_only_refuses
from tests.support.operators import one_node

X, PAST = normal(2, 3, 8), normal(2, 2, 2, 4, 4)
SCALE, ZERO = np.float32(0.03), np.uint8(120)


def agrees(*node, **options):
    case = in_domain("com.microsoft", 1, *node, **options)
    assert_agrees(*case)
    assert_only_refuses(*case)


def int32(*values):
    return np.array(values, np.int32)


def levels(*shape, below=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(below, size=shape).astype(dtype)


def test_activations():
    agrees("Gelu", X)
    agrees("BiasGelu", X, normal(8))
    agrees("FastGelu", X, normal(8))
    agrees("QuickGelu", X, alpha=1.5)


def test_normalisations():
    gamma, beta, bias = normal(3, 8)
    agrees("SkipLayerNormalization", X, normal(1, 3, 8), gamma, beta, bias, epsilon=0.1)
    agrees("SkipSimplifiedLayerNormalization", X, X * X, gamma, bias)
    ids, tables = levels(2, 3, below=5, dtype=np.int32), normal(3, 5, 8)
    mask, types = int32([1, 1, 0], [1, 0, 0]), ("float32", "int32", "float32")
    agrees("EmbedLayerNormalization", ids, ids // 2, *tables, gamma, beta, mask, types=types)
    inputs = ids, None, *tables[:2], None, gamma, beta, None, int32([4, 2, 0])
    agrees("EmbedLayerNormalization", *inputs, types=types)


def test_fused_products():
    agrees("FusedMatMul", X, X, transB=1, alpha=0.5)
    agrees("FusedMatMul", normal(4, 2, 3), normal(4, 2, 5), transA=1, transBatchA=1, transBatchB=1)
    agrees("FusedGemm", X[0], X[1], transB=1, activation="LeakyRelu", activation_alpha=0.3)
    image, w = normal(1, 2, 4, 4), normal(2, 2, 1, 1)
    agrees("FusedConv", image, w, normal(2), image, activation="Clip", activation_params=[0.0, 1.0])


MASKS = [
    None,
    int32(3, 1),
    int32(3, 2, 1, 0),
    int32([1, 0, 1], [0, 0, 0]),
    levels(2, 3, 3, below=2, dtype=np.int32),
]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_masks(mask, unidirectional):
    inputs = X, normal(8, 24) / 3, normal(24), mask
    model = in_domain(
        "com.microsoft", 1, "Attention", *inputs, num_heads=2, unidirectional=unidirectional
    )
    assert_agrees(*model, 2e-3)  # a row that is all masked keeps only three digits of its scores


def test_attention_options():
    w, bias, types = normal(8, 24) / 3, normal(24), ["float32"] * 2
    agrees("Attention", X, w, bias, None, PAST, types=types, num_heads=2, unidirectional=1)
    sizes = {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.2}
    agrees("Attention", X, w, bias, None, None, normal(1, 2, 3, 3), num_heads=2, **sizes)
    inputs = levels(2, 3, 8), levels(8, 24), bias, SCALE, SCALE / 9, int32(3, 2), ZERO, ZERO
    agrees("QAttention", *inputs, num_heads=2)


def test_multi_head_attention():
    k, v, mask = normal(2, 5, 8), normal(2, 5, 4), levels(2, 5, below=2, dtype=np.int32)
    agrees("MultiHeadAttention", X, k, v, normal(20), mask, normal(2, 2, 3, 5), num_heads=2)
    agrees("MultiHeadAttention", X, *PAST, num_heads=2)
    options = {"num_heads": 2, "unidirectional": 1, "types": ["float32"] * 3}
    agrees("MultiHeadAttention", X, X * 2, X * 3, None, None, None, *PAST, **options)


def test_packed_heads_are_the_same_as_separate_ones():
    parts = normal(3, 2, 3, 8)
    expected = oracle(*in_domain("com.microsoft", 1, "MultiHeadAttention", *parts, num_heads=2))
    packed = np.stack(parts.reshape(3, 2, 3, 2, 4), 3)
    for given in ([packed], [parts[0], packed[:, :, :, 1:]]):
        model, inputs = in_domain("com.microsoft", 1, "MultiHeadAttention", *given, num_heads=2)
        np.testing.assert_allclose(
            InferenceSession(model).run(inputs)["y0"], expected["y0"], atol=1e-5
        )


@pytest.mark.parametrize("positions", [np.array([2]), np.array([[0, 1, 2], [5, 3, 1]])])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(positions, interleaved):
    agrees("RotaryEmbedding", X, positions, *normal(2, 6, 2), interleaved=interleaved)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "channels_last": 1}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearLeakyRelu", {"alpha": 0.3}),
        ("QLinearSigmoid", {}),
    ],
)
def test_quantised_layers(operator, attributes):
    inputs = levels(2, 3, 4, 5), SCALE, ZERO, np.float32(0.0173), ZERO
    agrees(operator, *inputs, types=["uint8"], **attributes)


def test_quantised_combinations():
    a, b = (levels(2, 4), SCALE, ZERO), (levels(1, 4), SCALE / 3, np.uint8(9))
    result = np.float32(0.0473), ZERO
    agrees("QLinearAdd", *a, *b, *result, types=["uint8"])
    agrees("QLinearMul", *a, *b, *result, types=["uint8"])
    agrees("QLinearConcat", *result, *a, *b, types=["uint8"], axis=0)
    agrees("QLinearWhere", normal(2, 4) > 0, *a, *b, *result, types=["uint8"])
    agrees("QGemm", *a, *b, int32(70), *result, types=["uint8"], transB=1, alpha=0.5)


def test_quantised_softmax():
    inputs = levels(2, 4), SCALE, ZERO, np.float32(1 / 256), np.uint8(0)
    model, given = in_domain(
        "com.microsoft", 1, "QLinearSoftmax", *inputs, types=["uint8"], constant=[1, 2, 3, 4]
    )
    model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    assert_agrees(model, given)


def test_quantised_weights():
    weights, scales, bias = levels(8, 5), abs(normal(5)), normal(5)
    agrees("DynamicQuantizeMatMul", X, weights, scales, levels(5), bias)
    agrees("MatMulIntegerToFloat", levels(3, 8), weights, SCALE, scales, ZERO, levels(5), bias)


@pytest.mark.parametrize("zeros", [None, levels(5, 2), normal(5, 3)])
def test_four_bit_weights(zeros):
    inputs = normal(2, 40), levels(5, 3, 8), normal(5, 3), zeros
    agrees("MatMulNBits", *inputs, K=40, N=5, bits=4, block_size=16)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type):
    inputs = normal(2, 41), levels(103), normal(13)
    options = {"K": 41, "N": 5, "block_size": 16, "quant_type": quant_type}
    agrees("MatMulBnb4", *inputs, **options)
    agrees("MatMulBnb4", *inputs, **options, training_mode=0, transB=1)


@pytest.mark.parametrize(
    ("table", "zeros"),
    [
        (levels(6, 24), None),
        (levels(6, 24), levels(6, 2)),
        (levels(6, 48, below=16, dtype=ml_dtypes.uint4), levels(6, 3, dtype=ml_dtypes.uint4)),
        (levels(6, 48, dtype=ml_dtypes.int4), None),
    ],
)
def test_four_bit_embeddings(table, zeros):
    inputs = table, np.array([[0, 5, -2], [3, 3, 1]]), normal(6, 3), zeros
    constant = [0] if zeros is None else [0, 3]
    agrees("GatherBlockQuantized", *inputs, block_size=16, constant=constant)


@pytest.mark.parametrize("segmented", [False, True])
def test_quantised_embeddings(segmented):
    tokens, mask = int32([4, 0, 2], [1, 3, 3]), int32([1, 1, 0], [1, 1, 1])
    segments, table = (1 - mask, levels(2, 8)) if segmented else (None, None)
    inputs = tokens, segments, levels(5, 8), levels(4, 8), table, *levels(2, 8), mask
    ranges = [*abs(normal(5)) / 50, *levels(5)]
    if not segmented:
        ranges[2] = ranges[7] = None
    agrees("QEmbedLayerNormalization", *inputs, *ranges, types=["float32", "int32"])


def test_four_bit_weights_in_shuffled_blocks():
    # The zero points are floats, because onnxruntime ignores packed ones when blocks are shuffled.
    weights = levels(5, 4, 8), *normal(2, 5, 4), levels(64, below=4, dtype=np.int32)
    agrees("MatMulNBits", normal(2, 64), *weights, K=64, N=5, bits=4, block_size=16)


@pytest.mark.parametrize(("length", "past"), [(3, 0), (1, 4)])
@pytest.mark.parametrize("options", [{}, {"do_rotary": 1, "local_window_size": 2, "softcap": 2.0}])
def test_group_query_attention(length, past, options):
    q, (k, v) = normal(2, length, 64), normal(2, 2, length, 32)
    total = np.int32(past + length)
    rest = *normal(2, 2, 2, past, 16), int32(total - 1, total - 1), total, *normal(2, 9, 8)
    options = {"num_heads": 4, "kv_num_heads": 2, "types": ["float32"] * 3, **options}
    agrees("GroupQueryAttention", q, k, v, *rest, **options)
    agrees("GroupQueryAttention", np.concatenate([q, k, v], 2), None, None, *rest, **options)


def test_an_lstm_with_quantised_weights():
    ranges = np.full(1, SCALE / 9), np.full(1, ZERO)
    inputs = X, levels(1, 8, 12), levels(1, 3, 12), normal(1, 24), *[None] * 4, *ranges, *ranges
    model = in_domain("com.microsoft", 1, "DynamicQuantizeLSTM", *inputs, hidden_size=3)
    assert_agrees(*model, 1e-2)  # onnxruntime rounds the activations too


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize("texts", [["The cat, a dog;no", "", "Été 42 x"], [["", ""]]])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": r"\b(\w)\w+\b", "mincharnum": 1},
        {"tokenexp": ".", "mincharnum": 1},
        {"separators": [" ", "(,|;)"], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(rule, texts, mark):
    agrees("Tokenizer", np.array(texts, object), types=["object"], mark=mark, pad_value="#", **rule)


@pytest.mark.parametrize(
    "activation", ["Celu", "HardSigmoid", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu"]
)
def test_a_fused_activation_takes_the_parameters_that_it_has(activation):
    parameters = {"activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.5}
    agrees("FusedGemm", X[0], X[1], transB=1, activation=activation, **parameters)


def test_a_convolution_fused_with_hard_swish():
    agrees("FusedConv", normal(1, 2, 4, 4), normal(2, 2, 1, 1), activation="HardSwish")


def test_scales_that_a_fusion_swapped():
    agrees("MatMulIntegerToFloat", levels(3, 4), levels(4, 3), normal(3), SCALE)


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 0, 1, 0]])
def test_a_quantised_pool_that_overhangs(count_include_pad, pads):
    inputs = levels(1, 2, 4, 6), SCALE, ZERO, np.float32(0.0173), ZERO
    options = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "pads": pads}
    options["count_include_pad"] = count_include_pad
    agrees("QLinearAveragePool", *inputs, types=["uint8"], **options)


@pytest.mark.parametrize(
    "keys",
    [
        np.array([["", "a", "é€"], ["four", "seven 7", "two whole words."]], object),
        np.array("alone", object),
        *(np.array([0, 3, -1, 2**31 - 1]).astype(code) for code in "iIqQfd"),
    ],
)
def test_murmur_hash(keys):
    agrees("MurmurHash3", keys, types=["uint32"])
    agrees("MurmurHash3", keys, types=["int32"], positive=0, seed=-3)


def test_image_scaler():
    model, inputs = one_node("ImageScaler", 9, normal(2, 3, 2, 2), scale=0.5, bias=[1.0, 2.0, 3.0])
    assert_agrees(model, inputs)


def test_an_attribute_that_is_not_built_is_refused_at_load():
    model, _ = in_domain(
        "com.microsoft", 1, "Attention", X, normal(8, 24), num_heads=2, do_rotary=1
    )
    with pytest.raises(UnsupportedOperators, match="do_rotary"):
        InferenceSession(model)
