from dataclasses import replace

import numpy as np
import pytest

from engine.passes.epilogues import fuse_epilogues
from engine.passes.fuse import fuse_maps
from tests.support.models import normal, parse
from tests.support.programs import checked, steps, traced


def fused(body, outputs="float[] y", passes=(fuse_maps,), **weights):
    text = f"(float[4,4] x, float[4] row) => ({outputs}) {{ {body} }}"
    return checked(traced(parse(text, w=normal(4, 4), **weights)), *passes)


def test_a_diamond_with_broadcasts_and_two_outputs_is_one_codelet():
    body = "a = Add(x, row)  b = Tanh(a)  c = Relu(x)  d = Mul(b, c)  y = Mul(d, two)"
    [node] = fused(body, "float[] y, float[] a", two=np.float32(2)).nodes
    assert [value.name for value in node.inputs] == ["x", "row"]
    assert [value.name for value in node.outputs] == ["a", "y"]
    assert [origin.operator for origin in node.origins] == ["Add", "Tanh", "Relu", "Mul", "Mul"]


def test_a_scalar_that_raises_the_rank_stays_an_operand():
    [node] = fused("y = Mul(row, two)", two=np.float32([[2]])).nodes
    assert len(node.inputs) == 2


def test_fusion_makes_no_cycle():
    program = fused("a = Relu(x)  b = MatMul(a, w)  y = Add(a, b)")
    assert steps(program) == ["Codelet", "MatMul", "Codelet"]


def test_a_small_map_is_not_repeated_over_a_large_one():
    assert len(fused("a = Exp(row)  y = Add(x, a)").nodes) == 2


def test_fusion_stops_at_a_change_of_mark():
    program = traced(parse("(float[4] x) => (float[4] y) { a = Exp(x)  y = Tanh(a) }"))
    first, second = program.nodes
    marked = replace(program, nodes=(replace(first, mark="recompute"), second))
    assert len(checked(program, fuse_maps).nodes) == 1
    assert len(checked(marked, fuse_maps).nodes) == 2


def test_bias_and_activation_join_the_matmul():
    body = "h = MatMul(x, w)  b = Sub(row, h)  y = Relu(b)"
    [node] = fused(body, passes=(fuse_maps, fuse_epilogues)).nodes
    assert node.primitive.name == "MatMul"
    assert [origin.operator for origin in node.origins] == ["MatMul", "Sub", "Relu"]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("h = MatMul(x, w)  y = Relu(h)", "float[] y, float[] h"),
        ("h = MatMul(x, w)  y = Add(h, stack)", "float[] y"),
    ],
)
def test_a_product_that_is_wanted_or_widened_keeps_its_step(body, outputs):
    program = fused(body, outputs, (fuse_maps, fuse_epilogues), stack=normal(3, 1, 1))
    assert steps(program) == ["MatMul", "Codelet"]
