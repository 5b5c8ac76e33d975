"""A node is held to the annotations of its lowering, and read leniently where it is only sloppy."""

import re
from typing import Literal

import numpy as np
import pytest

from engine import InferenceSession
from engine.errors import InvalidModel, Refusal, UnsupportedOperators
from engine.frontend.load import load_model
from engine.frontend.registry import LOWERINGS, Lowering
from tests.support.models import normal, parse

X = normal(2, 3)


def model(body, opset=20, **weights):
    return parse(f"(float[2,3] x) => (float y) {{ {body} }}", opset=opset, **weights)


def answer(*arguments, **options):
    return InferenceSession(model(*arguments, **options)).run({"x": X})["y"]


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ('Softmax<axis = "last">(x)', "attribute 'axis' must be an integer, got 'last'"),
        ("Softmax<axis = 0.5>(x)", "attribute 'axis' must be an integer, got 0.5"),
        ("Elu<alpha = [1.0, 2.0]>(x)", "attribute 'alpha' must be a number, got a list of 2"),
        ('Transpose<perm = ["a"]>(x)', "each item of attribute 'perm' must be an integer"),
        ("If<then_branch = 1, else_branch = 2>(x)", "'then_branch' must be a graph, got 1"),
        ('HannWindow<periodic = "no">(x)', "attribute 'periodic' must be an integer"),
        ("Relu<x = 1>(x)", "unexpected attribute 'x'"),
        ("Split<trace = 1>(x)", "unexpected attribute 'trace'"),
    ],
)
def test_an_attribute_of_the_wrong_type_is_refused_at_load(node, reason):
    with pytest.raises(InvalidModel, match=re.escape(reason)):
        load_model(model(f"y = {node}"))


@pytest.mark.parametrize(
    ("body", "k", "reason"),
    [
        ("s = SplitToSequence(x)  y = Neg(s)", 0, "input 'x' must be a tensor, got a sequence"),
        ("y = SequenceAt(x, k)", 0, "input 'items' must be a sequence, got a tensor"),
        ('y = MatMul("", x)', 0, "input 'a' must be a tensor, got nothing"),
        ('y = Concat<axis = 0>(x, "", x)', 0, "input 'rest' must be a tensor, got nothing"),
        ("y = Reshape(x, k)", [1.5, 4], "input 'shape' must hold 64-bit integers, got [1.5, 4.0]"),
        ("y = Reshape(x, k)", np.array(["6"], object), "must hold real numbers, got object"),
        ("y, at = TopK(x, k)", [1, 2], "input 'k' must be one integer, got [1, 2]"),
        ("y = Range(k, k, k)", np.nan, "input 'start' must be one finite number, got nan"),
        ("y = DepthToSpace<blocksize = 1>(x)", 0, "expected a tensor of rank 4, got float32[2, 3]"),
    ],
)
def test_an_input_of_the_wrong_kind_is_refused(body, k, reason):
    with pytest.raises(Refusal, match=rf"node '\w+' \(\w+\): .*{re.escape(reason)}"):
        answer(body, k=k)


@pytest.mark.parametrize(
    ("node", "k", "expected"),
    [
        ("LeakyRelu<alpha = 2>(x)", 0, np.minimum(X, 2 * X)),
        ("Flatten<axis = 0.0>(x)", 0, X.reshape(1, 6)),
        ("ReduceMax<keepdims = [0], axes = 1>(x)", 0, X.max(1)),
        ("Transpose<perm = int64[2] {1, 0}>(x)", 0, X.T),
        ("Unsqueeze<axes = [0]>(x)", 0, X[None]),
        ("Reshape(x, k)", [3.0, 2.0], X.reshape(3, 2)),
        ("Reshape(x, k)", 6, X.ravel()),
    ],
)
def test_a_sloppy_node_runs(node, k, expected):
    np.testing.assert_array_equal(answer(f"y = {node}", k=k), expected, strict=True)


def test_a_range_of_halves_may_leave_its_stash_type_open():
    ends = dict(zip("abc", np.float16([0, 3, 1]), strict=True))
    got = answer("r = Range<stash_type = 0>(a, b, c)  y = Cast<to = 1>(r)", 27, **ends)
    np.testing.assert_array_equal(got, [0, 1, 2])


def test_a_literal_attribute_is_supported_at_its_own_values_only(monkeypatch):
    def negate(x, *, twice: Literal[0] = 0):
        return -x

    monkeypatch.setitem(LOWERINGS, ("", "Neg"), [Lowering(negate)])
    np.testing.assert_array_equal(answer("y = Neg<twice = 0>(x)"), -X)
    with pytest.raises(UnsupportedOperators, match="'twice' can only be 0, got 1, at node 'Neg_y'"):
        load_model(model("t = Neg<twice = 0>(x)  y = Neg<twice = 1>(t)"))


def test_a_bug_in_a_lowering_is_no_refusal(monkeypatch):
    monkeypatch.setitem(LOWERINGS, ("", "Neg"), [Lowering(lambda x: x.misspelt)])
    with pytest.raises(AttributeError, match="misspelt"):
        answer("y = Neg(x)")


def test_every_attribute_is_annotated():
    for lowering in (it for versions in LOWERINGS.values() for it in versions):
        for parameter in lowering.signature.parameters.values():
            assert parameter.kind != parameter.VAR_KEYWORD, lowering
            if parameter.kind == parameter.KEYWORD_ONLY:
                assert parameter.annotation is not parameter.empty, lowering
