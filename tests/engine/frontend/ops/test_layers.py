"""Neural-network operators against onnxruntime, with attributes that ONNX's own cases leave out."""

import numpy as np
import pytest

from engine import InferenceSession
from engine.errors import EngineError
from tests.support.models import assert_agrees, assert_close, normal
from tests.support.operators import ints, one_node, run_node

IMAGE = normal(2, 4, 7, 6)
AUTO_PADS = ["SAME_UPPER", "SAME_LOWER", "VALID"]


def agrees(*node, tolerance=None, **options):
    assert_agrees(*one_node(*node, **options), tolerance)


def floats(*values):
    return np.array(values, np.float32)


def levels(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("group", [1, 2, 4])
def test_convolution(operator, rank, group):
    x, w = normal(2, 4, *(7, 6, 5)[:rank]), normal(4, 4 // group, *(3, 2, 1)[:rank])
    geometry = {"strides": (2, 3, 2)[:rank], "group": group}
    pads = (1, 0, 0)[:rank] + (2, 1, 0)[:rank]
    agrees(operator, 11, x, w, normal(4), pads=pads, dilations=[2] * rank, **geometry)
    agrees(operator, 11, x, w, constant=[1], auto_pad="VALID", **geometry)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("auto_pad", AUTO_PADS)
def test_convolution_pads_itself(operator, auto_pad):
    agrees(operator, 11, IMAGE, normal(4, 4, 3, 3), auto_pad=auto_pad, strides=[2, 2])


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_padding": [1, 0]},
        {"output_shape": [14, 10]},
        {"output_shape": [14, 10], "auto_pad": "SAME_UPPER"},
    ],
)
def test_transposed_convolution_sizes(attributes):
    agrees("ConvTranspose", 11, IMAGE, normal(4, 3, 3, 3), **{"strides": [2, 2], **attributes})


@pytest.mark.parametrize(("group", "offset_group"), [(1, 1), (2, 4), (4, 2)])
def test_deformable_convolution(group, offset_group):
    taps = 6 * offset_group
    inputs = IMAGE, normal(4, 4 // group, 3, 2), normal(2, 2 * taps, 4, 4) * 2, normal(4)
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    groups = {"group": group, "offset_group": offset_group}
    agrees("DeformConv", 19, *inputs, normal(2, taps, 4, 4), **geometry, **groups)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    "padding", [{}, {"pads": [1, 1, 2, 0]}, {"pads": [2, 0, 0, 1], "dilations": [2, 1]}]
)
@pytest.mark.parametrize(
    ("operator", "own"),
    [
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pooling(operator, own, padding, ceil_mode):
    geometry = {"kernel_shape": [3, 2], "strides": [3, 2], "ceil_mode": ceil_mode}
    agrees(operator, 19, IMAGE, **geometry, **padding, **own)


@pytest.mark.parametrize("auto_pad", AUTO_PADS)
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_pooling_pads_itself(operator, auto_pad):
    agrees(operator, 7, IMAGE, kernel_shape=[2, 3], strides=[2, 2], auto_pad=auto_pad)


def test_an_average_of_halves_does_not_overflow():
    x = np.full((1, 1, 64), 2000, np.float16)
    assert run_node("AveragePool", 19, x, kernel_shape=[64]).item() == 2000


TRANSFORMS = [
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "half_pixel_symmetric",
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "method",
    [
        *({"nearest_mode": rounding} for rounding in ROUNDINGS),
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
)
def test_resize(transform, method):
    method = {**method, "coordinate_transformation_mode": transform}
    agrees("Resize", 19, IMAGE, None, floats(1, 1, 0.65, 2.5), constant=[2], **method)
    agrees("Resize", 19, IMAGE, None, None, ints(2, 4, 10, 4), **method)


@pytest.mark.parametrize(
    ("old", "new", "transform"), [(30, 36, "asymmetric"), (55, 43, "half_pixel")]
)
def test_resize_at_the_edges_of_pixels(old, new, transform):
    options = {"coordinate_transformation_mode": transform, "nearest_mode": "floor"}
    x, shift = normal(old), transform == "half_pixel"
    sources = ((2 * np.arange(new) + shift) * old - shift * new) // (2 * new)
    got = run_node("Resize", 13, x, None, None, ints(new), **options)
    np.testing.assert_array_equal(got, x[sources])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_old_opsets(mode):
    agrees("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    agrees("Upsample", 9, IMAGE, floats(1, 1, 3, 2), mode=mode)
    agrees("Resize", 10, IMAGE, floats(1, 1, 0.6, 1.5), mode=mode)
    agrees("Resize", 11, IMAGE, floats(), floats(), ints(2, 4, 3, 9), mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    agrees("GridSample", 20, IMAGE, normal(2, 5, 3, 2) * 2, **options)


REGIONS = np.array([[0, 0, 9, 11], [3.3, 2.1, 3.6, 9], [-6, -5, 4, 30], [20, 20, 25, 25]], "f")


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align(opset, mode, sampling_ratio):
    options = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.5}
    bins = {"output_height": 3, "output_width": 2}
    agrees("RoiAlign", opset, IMAGE, REGIONS, ints(1, 0, 1, 0), **options, **bins)


def test_max_roi_pool():
    regions = np.insert(REGIONS, 0, [1, 0, 1, 0], 1)
    agrees("MaxRoiPool", 13, IMAGE, regions, pooled_shape=[3, 2], spatial_scale=0.5)


@pytest.mark.parametrize(("most", "centred"), [(0, 0), (7, 1), (1000, 0), (1000, 1)])
def test_suppression_across_blocks_of_boxes(most, centred):
    limits = ints(most), floats(0.3), floats(-1)
    boxes, scores = abs(normal(2, 400, 4)), normal(2, 3, 400)
    agrees("NonMaxSuppression", 11, boxes, scores, *limits, center_point_box=centred)


@pytest.mark.parametrize("least", [0.0, 99.0])
def test_suppression_of_classes_with_many_few_and_no_candidates(least):
    scores = normal(2, 40, 90) + np.linspace(-5, 3, 40, dtype=np.float32)[:, None]
    limits = ints(12), floats(0.2), floats(least)
    agrees("NonMaxSuppression", 11, abs(normal(2, 90, 4)), scores.round(1), *limits)


def test_normalisations():
    scale, bias, mean, variance = abs(normal(4, 4))
    agrees("BatchNormalization", 9, IMAGE, scale, bias, mean, variance)
    agrees("BatchNormalization", 7, IMAGE, *abs(normal(4, 4, 7, 6)), spatial=0)
    agrees("BatchNormalization", 15, normal(3, 4), scale, bias, mean, variance)
    agrees("InstanceNormalization", 7, normal(2, 4, 5), scale, bias)
    agrees("GroupNormalization", 21, IMAGE, scale, bias, num_groups=2)
    agrees("LRN", 7, IMAGE, size=3, alpha=0.5)


def test_normalising_halves_does_not_overflow():
    x, ones = np.array([[-3000, 3000]], np.float16), np.ones(2, np.float16)
    for operator in ("LayerNormalization", "RMSNormalization"):
        assert run_node(operator, 23, x, ones).tolist() == [[-1, 1]]


RECURRENT = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent_inputs(operator, lanes, lengths=None):
    width = 3 * RECURRENT[operator]
    weights = normal(lanes, width, 2), normal(lanes, width, 3) / 2, normal(lanes, 2 * width)
    memory = [normal(lanes, 4, 3, seed=1), normal(lanes, 9)] if operator == "LSTM" else []
    return normal(5, 4, 2), *weights, lengths, normal(lanes, 4, 3), *memory


@pytest.mark.parametrize("operator", RECURRENT)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, np.array([5, 2, 0, 1], np.int32)])
def test_recurrent_layers(operator, direction, lengths):
    inputs = recurrent_inputs(operator, 1 + (direction == "bidirectional"), lengths)
    outputs = 2 + (operator == "LSTM")
    agrees(operator, 14, *inputs, outputs=outputs, direction=direction, hidden_size=3)


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Softsign"], "clip": 0.7}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Tanh", "Sigmoid", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_recurrent_attributes(operator, attributes):
    inputs = recurrent_inputs(operator, 2)
    agrees(operator, 7, *inputs, direction="bidirectional", hidden_size=3, **attributes)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...j->i...", [(2, 1, 3, 4), (5, 4)]),
        ("iji,Ak->jA", [(3, 2, 3), (4, 5)]),
        ("ij,j->i", [(2, 1), (3,)]),
        ("i,,j", [(2,), (), (3,)]),
        ("iii", [(2, 2, 2)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    got = run_node("Einsum", 12, *operands, equation=equation)
    assert_close(got, np.asarray(np.einsum(equation, *operands)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_products(dtype):
    scale, zero, scales = np.float32(0.02), dtype(7), floats(0.01, 0.02, 0.03, 0.04)
    a, b = levels(2, 3, 5, dtype=dtype), levels(5, 4, dtype=dtype)
    zeros, result = np.full(4, 3, dtype), (np.float32(0.37), zero)
    agrees("MatMulInteger", 10, a, b, zero, levels(4, dtype=dtype))
    agrees("QLinearMatMul", 10, a, scale, zero, b, scales, zeros, *result)
    x, w = levels(2, 4, 5, 5, dtype=dtype), levels(4, 2, 3, 3, dtype=dtype)
    inputs = x, scale, zero, w, scales, zeros, *result, levels(4, dtype=np.int32)
    agrees("QLinearConv", 10, *inputs, group=2, pads=[1, 0, 2, 1])


def test_a_product_half_way_between_levels_tips_as_in_onnxruntime():
    column, zero = np.arange(256, dtype=np.uint8)[:, None], np.uint8(0)
    a_scale, b_scale, y_scale = floats(0.1, 0.3, 0.06)
    agrees("QLinearMatMul", 10, column, a_scale, zero, column[1:2], b_scale, zero, y_scale, zero)


def test_a_mask_calibrated_to_an_infinite_scale_still_masks():
    got = run_node("QuantizeLinear", 13, floats(0, -np.inf), np.float32(np.inf), np.int8(0))
    assert got.tolist() == [0, -128]


def test_quantising_by_a_ragged_block_and_by_an_empty_range():
    scales, zeros = abs(normal(2, 3)) / 50, levels(2, 3)
    agrees("QuantizeLinear", 21, normal(2, 5), scales, zeros, block_size=2)
    agrees("DequantizeLinear", 21, levels(2, 5), scales, zeros, block_size=2)
    agrees("DynamicQuantizeLinear", 11, floats(0, 0), outputs=3)


@pytest.mark.parametrize(
    ("node", "attributes", "message"),
    [
        (("Conv", 11, IMAGE, normal(4, 4, 1, 1)), {"auto_pad": "SAME"}, "auto_pad must be one of"),
        (("ConvTranspose", 11, IMAGE, normal(3, 4, 1, 1)), {}, r"weights \[3, 4, 1, 1\]"),
        (("MaxPool", 11, IMAGE), {"kernel_shape": [2]}, "2 spatial axes"),
        (("Resize", 13, IMAGE, None, floats(2, 2)), {}, "scales or sizes, 4 numbers"),
        (("Resize", 13, IMAGE, None, floats(1, 1, 1, 1e12)), {}, "resized axis"),
        (("GroupNormalization", 21, IMAGE, *normal(2, 4)), {"num_groups": 3}, "into 3 groups"),
        (("QuantizeLinear", 13, IMAGE, normal(3)), {}, r"one number or \[4\], got \[3\]"),
        (("Einsum", 12, IMAGE), {"equation": "ij->j"}, "rank 4"),
        (("GRU", 14, *recurrent_inputs("RNN", 1)), {}, r"weights of \[1, 9, 2\]"),
        (("GRU", 14, *recurrent_inputs("GRU", 1)), {"peepholes": 1}, "attribute 'peepholes'"),
        (
            ("RNN", 14, *recurrent_inputs("RNN", 1, np.full(4, 6, np.int32))),
            {"outputs": 2},
            "out of range",
        ),
        (("RoiAlign", 16, IMAGE, REGIONS, ints(0, 0, 0, 2)), {}, "index 2 is out of range"),
        (("RoiAlign", 16, IMAGE, REGIONS * 1e9, ints(0, 0, 0, 0)), {}, "a region reaches"),
    ],
)
def test_refusals(node, attributes, message):
    model, inputs = one_node(*node, **attributes)
    with pytest.raises(EngineError, match=message):
        InferenceSession(model).run(inputs)
