"""Nodes that are out of order."""

import random

import numpy as np
import pytest

from engine import InferenceSession
from engine.errors import InvalidModel
from engine.frontend.load import load_model
from tests.support.models import normal, parse

X = normal(2, 3)
HEAD = "(float[2,3] x, bool c) => (float[2,3] y)"


def answer(body, functions=""):
    model = parse(f"{HEAD} {{ {body} }} {functions}", domains={"my": 1})
    return InferenceSession(model).run({"x": X, "c": np.array(True)})["y"]


def order(body):
    return [node.writes[0].name for node in load_model(parse(f"{HEAD} {{ {body} }}")).graph.nodes]


def test_a_valid_order_is_kept():
    assert order("b = Neg(x)  a = Abs(x)  d = Exp(b)  y = Sum(a, d)") == ["b", "a", "d", "y"]


@pytest.mark.parametrize("seed", range(5))
def test_any_order_gives_the_same_answer(seed):
    nodes = ["k = Constant<value = float {3}>()", "a = Neg(x)", "b = Mul(a, k)", "y = Sub(b, a)"]
    random.Random(seed).shuffle(nodes)
    np.testing.assert_array_equal(answer("  ".join(nodes)), -X * 3 + X)


def test_a_subgraph_is_sorted_and_waits_for_what_it_captures():
    inner = "If<then_branch = t () => (late) {}, else_branch = e () => (x) {}>(c)"
    body = f"""y = If<then_branch = t () => (b) {{ b = Add(a, later)  a = {inner} }},
                      else_branch = e () => (x) {{}}>(c)
        late = Neg(x)  later = Abs(x)"""
    np.testing.assert_array_equal(answer(body), abs(X) - X)


def test_a_loops_own_names_are_not_mistaken_for_captures():
    body = """n = Constant<value = int64 {3}>()
        t = Loop<body = b (i, go, y) => (go, z) { z = Add(y, step) }>(n, c, x)
        y = Neg(t)  step = Abs(x)"""
    np.testing.assert_allclose(answer(body), -X - 3 * abs(X), rtol=1e-6)


def test_a_subgraph_may_read_an_outer_name_and_then_take_it():
    body = """a = Neg(x)  y = If<then_branch = t () => (a) { b = Abs(a)  a = Add(b, b) },
        else_branch = e () => (x) {}>(c)"""
    np.testing.assert_array_equal(answer(body), 2 * abs(X))


def test_a_function_is_sorted():
    function = '<domain: "my", opset_import: ["": 20]> F (p) => (q) { q = Neg(r)  r = Abs(p) }'
    np.testing.assert_array_equal(answer("y = my.F(t)  t = Neg(x)", function), -abs(X))


def test_a_long_chain_in_reverse_is_sorted():
    nodes = [f"t{at + 1} = Neg(t{at})" for at in range(3000)]
    found = order("  ".join(["y = Neg(t3000)", *nodes[::-1], "t0 = Neg(x)"]))
    assert found == [*(f"t{at}" for at in range(3001)), "y"]


@pytest.mark.parametrize(
    ("body", "cycle"),
    [
        ("y = Neg(y)", r"length 1.*: node 'Neg_y' \(Neg\) reads 'y';"),
        (
            "y = Neg(a)  a = Add(x, b)  b = Abs(a)",
            r"length 2.*: node 'Add_a' \(Add\) reads 'b', node 'Abs_b' \(Abs\) reads 'a';",
        ),
        (
            "a = If<then_branch = t () => (y) {}, else_branch = e () => (x) {}>(c)  y = Neg(a)",
            r"length 2.*: node 'If_a' \(If\) reads 'y', node 'Neg_y'",
        ),
    ],
)
def test_a_cycle_is_refused_by_its_own_nodes(body, cycle):
    with pytest.raises(InvalidModel, match=cycle):
        order(body)
