"""A node that cannot be computed is refused by name, with the numbers."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from engine import InferenceSession
from engine.errors import InvalidInput, InvalidModel, LimitExceeded, Refusal
from tests.support.models import normal, parse
from tests.support.operators import ints, one_node, run_node

X = normal(2, 3)
TEXT = np.array(["seven"], object)


INDEXED = pytest.mark.parametrize(
    ("operator", "indices", "updates", "options"),
    [
        ("Gather", lambda at: ints(at), None, {"axis": 1}),
        ("GatherElements", lambda at: ints([0, at]), None, {"axis": 1}),
        ("GatherND", lambda at: ints([0, at]), None, {}),
        ("ScatterElements", lambda at: ints([0, at]), normal(1, 2), {"axis": 1}),
        ("ScatterND", lambda at: ints([0, at]), normal(1), {"reduction": "add"}),
    ],
)


@INDEXED
@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_an_index_out_of_range_names_its_input(operator, indices, updates, options, index):
    arrays = [X, indices(index), *([] if updates is None else [updates])]
    with pytest.raises(InvalidInput, match=f"index {index} is out of range .* of 3.*input 'x1'"):
        run_node(operator, 20, *arrays, **options)


@INDEXED
def test_a_constant_index_out_of_range_is_refused_before_any_run(
    operator, indices, updates, options
):
    arrays = [X, indices(3), *([] if updates is None else [updates])]
    model, _ = one_node(operator, 20, *arrays, constant=[1], **options)
    with pytest.raises(InvalidModel, match=rf"\({operator}\): index 3 is out of range .* of 3"):
        InferenceSession(model).prepare()


@pytest.mark.parametrize(
    ("node", "options", "reason"),
    [
        (("ArgMax", normal(0, 2)), {}, "axis 0 of float32[0, 2] holds no number"),
        (("BitCast", X), {"to": TensorProto.INT64}, "cannot read float32 as int64"),
        (("Cast", TEXT), {"to": TensorProto.FLOAT}, "'seven'"),
        (("Cast", X), {"to": 99}, "99 is not an element type"),
        (("ConstantOfShape", ints(-1)), {}, "[-1]"),
        (("DFT", normal(4, 3)), {}, "must be 1 or 2"),
        (("Det", X), {}, "expected square matrices, got [2, 3]"),
        (("Einsum", X, X.T[:2]), {"equation": "ij,kj->ik"}, "[3]"),
        (("Flatten", X), {"axis": 3}, "axis 3 is out of range for rank 2"),
        (("GatherElements", X, ints(0)), {}, "cannot index float32[2, 3] by int64[1]"),
        (("Gelu", X), {"approximate": "fast"}, "one of ['none', 'tanh'], got 'fast'"),
        (("Pad", X, ints(1, 1)), {}, "two entries for each of 2 axes"),
        (("Pad", X, ints(0, -2, 0, -2)), {}, "cannot crop 4 from an axis of 3"),
        (("Pad", normal(0), ints(1, 1)), {"mode": "edge"}, "axis 0 is empty"),
        (("Range", *ints(0, 5, 0)), {}, "delta must not be 0"),
        (("RegexFullMatch", TEXT), {"pattern": "("}, "cannot read the pattern '('"),
        (("Reshape", X, ints(4, -1)), {}, "cannot reshape [2, 3] to [4, -1]"),
        (("Reshape", X, ints(2, 3, 0)), {}, "cannot reshape [2, 3] to [2, 3, 0]"),
        (("Resize", X, None, np.float32([1, np.inf])), {}, "scales must be finite"),
        (("Resize", TEXT, None, None, ints(2)), {"mode": "linear"}, "object as float64"),
        (("ReverseSequence", X, ints(1, 3, 1)), {}, "out of range"),
        (("ScatterND", TEXT, ints([0]), TEXT), {"reduction": "mean"}, "the mean of object"),
        (("ScatterND", X, ints([0]), X), {}, "the updates must be float32[1, 3]"),
        (("Slice", X, ints(0), ints(1), ints(0), ints(0)), {}, "step cannot be zero"),
        (("Slice", X, ints(0, 0), ints(1)), {}, "starts [0, 0], ends [1]"),
        (("SpaceToDepth", normal(1, 1, 2, 2)), {"blocksize": 0}, "blocksize must be positive"),
        (("Split", X, ints(1, 2)), {"outputs": 2}, "an axis of 2 into parts of [1, 2]"),
        (("Squeeze", X, ints(0)), {}, "cannot squeeze axes [0] of [2, 3]"),
        (("TopK", X, ints(4)), {"outputs": 2}, "top 4 along axis 1 of float32[2, 3]"),
        (("Unsqueeze", X, ints(1, 1)), {}, "axes [1, 1] name one axis twice"),
    ],
)
def test_says_what_is_wrong(node, options, reason):
    operator, *arrays = node
    with pytest.raises(Refusal, match=rf"node 'node' \({operator}\): .*{re.escape(reason)}"):
        run_node(operator, 26, *arrays, **options)


@pytest.mark.parametrize(
    ("node", "options"),
    [
        (("ConstantOfShape", ints(2**40)), {}),
        (("Expand", X, ints(2**40, 1, 1)), {}),
        (("MelWeightMatrix", *ints(2**40, 16, 8000), *np.float32([0, 4000])), {}),
        (("OneHot", ints(0), np.int64(2**40), np.float32([0, 1])), {}),
        (("Pad", X, ints(0, 0, 0, 2**40)), {"mode": "wrap"}),
        (("RandomNormal",), {"shape": [2**40]}),
        (("Range", *ints(0, 2**40, 1)), {}),
        (("Tile", X, ints(2**20, 2**20)), {}),
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(node, options):
    with pytest.raises(LimitExceeded, match="--max-tensor-bytes"):
        run_node(node[0], 20, *node[1:], **options)


SEQUENCE = """e = SequenceEmpty()  s = Loop<body = b (i, go, t) => (go, u) {
    k = Unsqueeze(i, first)  row = Slice(x, first, k)  u = SequenceInsert(t, row) }>(n, "", e)"""


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            f"{SEQUENCE}  y = ConcatFromSequence<axis = 1>(s)",
            "cannot join float32[0, 3] and float32[1, 3] along axis 1",
        ),
        (f"{SEQUENCE}  y = ConcatFromSequence<axis = 2>(s)", "axis 2 is out of range for rank 2"),
        (f"{SEQUENCE}  y = SequenceAt(s, both)", "input 'position' must be one integer"),
        (
            f"{SEQUENCE}  q = SequenceMap<body = m (a, b) => (a) {{}}>(s)  y = SequenceAt(q, n)",
            "it has 1 inputs, but its body has 2",
        ),
        (
            """y = Loop<body = b (i, go) => (go, row) {
                k = Unsqueeze(i, first)  row = Slice(x, first, k) }>(n, "")""",
            "went from [0, 3] to [1, 3] on trip 1",
        ),
        ('y = Loop<body = b (i, go) => (x, x) {}>(n, "")', "must be a tensor of one element"),
        ("c = Cast<to = 9>(x)  y = Compress<axis = 0>(x, c)", "index 5 is out of range"),
    ],
)
def test_a_node_that_runs_on_the_host_says_what_is_wrong(body, reason):
    head = "(float[2,3] x, int64 n) => (float y)"
    model = parse(f"{head} {{ {body} }}", first=[0], both=[0, 1])
    with pytest.raises(InvalidInput, match=re.escape(reason)):
        InferenceSession(model).run({"x": X, "n": 2})


def test_a_ragged_list_is_refused():
    model, _ = one_node("Neg", 20, X)
    with pytest.raises(InvalidInput, match="input 'x0' must have rows of one length"):
        InferenceSession(model).run({"x0": [[1, 2, 3], [4]]})


def test_one_long_string_cannot_pad_many_short_ones_past_the_limit():
    strings = np.array([""] * 2**15 + ["a " * 2**16], object)
    with pytest.raises(Refusal, match="--max-tensor-bytes"):
        run_node("StringSplit", 20, strings, outputs=2)
