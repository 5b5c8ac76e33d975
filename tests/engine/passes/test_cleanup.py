"""Folding, dead code, duplicates, no-ops and views."""

import numpy as np
import pytest

from engine.passes.duplicates import merge_duplicates
from engine.passes.no_ops import drop_no_ops
from engine.passes.rewrite import drop_dead_code
from engine.passes.views import merge_views
from tests.support.compiled import compiled
from tests.support.models import normal, parse
from tests.support.programs import checked, steps, traced


def test_shape_arithmetic_folds_as_it_is_traced():
    text = """(float[2,6] x) => (float[?,?] y) {
        s = Shape(x)  half = Div(s, divisor)  t = Mul(half, factor)  y = Reshape(x, t) }"""
    program = traced(parse(text, divisor=[1, 2], factor=[2, 1]))
    assert (steps(program), program.outputs[0].shape) == (["Reshape"], (4, 3))


def test_a_large_broadcast_is_not_folded():
    text = "(float[1] x) => (float[?,?] y) { wide = Mul(column, row)  y = Add(wide, x) }"
    program = traced(parse(text, column=normal(200, 1), row=normal(200)))
    assert steps(program) == ["Codelet", "Codelet"]
    assert sum(value.size for value in program.constants) == 400


def test_dead_code():
    text = "(float[2] x) => (int64[1] n, float[2] y) { h = Exp(x)  n = Shape(h)  y = Relu(x) }"
    program = compiled(parse(text)).trace({}).program
    assert len(program.nodes) == 2
    alive = checked(program, drop_dead_code)
    assert [node.origins[0].operator for node in alive.nodes] == ["Relu"]
    assert drop_dead_code(alive) is alive


def test_duplicates_merge_through_chains():
    text = """(float[3] x) => (float[3] y) {
        a = Exp(x)  b = Exp(x)  c = Tanh(a)  d = Tanh(b)  y = Add(c, d) }"""
    assert len(checked(traced(parse(text)), merge_duplicates).nodes) == 3


@pytest.mark.parametrize(
    "pair", ["a = Sub(x, z)  b = Sub(z, x)", "a = RandomUniformLike(x)  b = RandomUniformLike(x)"]
)
def test_look_alikes_are_not_duplicates(pair):
    program = traced(parse(f"(float[3] x, float[3] z) => (float[3] a, float[3] b) {{ {pair} }}"))
    assert merge_duplicates(program) is program


CONSTANTS = {
    "same": [3, 3],
    "zero": [0],
    "end": [3],
    "last": [-1],
    "before": [-4],
    "one": np.float32(1),
    "nought": np.float32(0),
    "ones": np.ones((1, 1, 1), np.float32),
}


def one_step(step):
    return traced(parse(f"(float[3,3] x) => (float[?,?] y) {{ y = {step} }}", **CONSTANTS))


@pytest.mark.parametrize(
    "step",
    [
        "Reshape(x, same)",
        "Expand(x, same)",
        "Transpose<perm=[0,1]>(x)",
        "Slice(x, zero, end)",
        "Concat<axis=0>(x)",
        "Mul(one, x)",
        "Div(x, one)",
    ],
)
def test_no_ops_go(step):
    assert steps(checked(one_step(step), drop_no_ops)) == []


@pytest.mark.parametrize(
    "step",
    [
        "Transpose(x)",
        "Slice(x, last, before, zero, last)",
        "Add(x, nought)",
        "Div(one, x)",
        "Mul(x, ones)",
    ],
)
def test_steps_that_only_keep_the_shape_or_the_size_stay(step):
    program = one_step(step)
    assert drop_no_ops(program) is program


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = Transpose<perm=[1,2,0,3]>(x)  y = Transpose<perm=[2,0,1,3]>(t)", []),
        ("t = Transpose<perm=[1,2,0,3]>(x)  y = Transpose<perm=[1,2,0,3]>(t)", ["Transpose"]),
        ("t = Reshape(x, stack)  y = Reshape(t, own)", []),
        (
            "s = Reshape(x, stack)  t = Transpose<perm=[0,2,1]>(s)  y = Reshape(t, swapped)",
            ["Transpose"],
        ),
        (
            "s = Reshape(x, stack)  t = Transpose<perm=[0,2,1]>(s)  y = Reshape(t, own)",
            ["Reshape", "Transpose", "Reshape"],
        ),
        ("e = Expand(row, own)  y = Add(x, e)", ["Codelet"]),
        ("e = Expand(row, own)  y = Relu(e)", ["Broadcast", "Codelet"]),
    ],
)
def test_views(body, expected):
    text = f"(float[2,3,4,5] x, float[5] row) => (float[?,?,?,?] y) {{ {body} }}"
    program = traced(parse(text, stack=[6, 4, 5], own=[2, 3, 4, 5], swapped=[2, 3, 5, 4]))
    assert steps(checked(program, merge_views, drop_no_ops)) == expected
