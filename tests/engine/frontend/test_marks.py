import pytest

from engine import Builder, annotate_recompute
from engine.errors import InvalidOption
from engine.frontend.marks import _intervals
from tests.support.compiled import compiled
from tests.support.models import normal, parse


def diamond(checkpoints, first="exp"):
    builder = Builder()
    ops = builder.ai_onnx(9)
    op1 = getattr(ops, first)([builder.add_input_tensor("float32", [8])], debug_name="op1")
    op4 = ops.add([ops.relu([op1], "op2"), ops.tanh([op1], "op3")], "op4")
    builder.add_output_tensor(ops.reducesum([op4], debug_name="final"))
    for name in checkpoints:
        builder.checkpoint_output(f"{name}:0")
    return builder.get_model_proto()


def recomputed(model, mode, shapes=None):
    marks = annotate_recompute(model, mode, shapes)
    return [name for name, mark in marks.items() if mark == "recompute"]


def chain(count, wide):
    """Step `at` makes t<at>, which has N times 4 elements if it is in `wide`, and else one."""
    steps = [
        f"t{at} = Add(t{at - 1}, x)" if at in wide else f"t{at} = ReduceMax(t{at - 1})"
        for at in range(1, count)
    ]
    return parse(f"(float[N,4] x) => (float t{count - 1}) {{ t0 = Neg(x) {' '.join(steps)} }}")


def test_all_stops_at_the_users_checkpoints():
    assert annotate_recompute(diamond(["op2", "op3", "final"]), "all") == {
        "op1:0": "recompute",
        **{f"{name}:0": "checkpoint" for name in ("op2", "op3", "op4", "final")},
    }


@pytest.mark.parametrize("checkpoints", [[], ["op2"], ["final"]])
def test_all_recomputes_nothing_that_the_last_segment_reaches(checkpoints):
    assert recomputed(diamond(checkpoints), "all") == []


def test_a_random_operator_is_never_recomputed():
    assert recomputed(diamond(["op4"], "randomnormallike"), "all") == ["op2:0", "op3:0"]


def test_norm_only():
    text = """(float[1,2,4] x) => (float y) {
        a = Exp(x)  n = InstanceNormalization(a, s, s)  y = Relu(n) }"""
    assert recomputed(parse(text, s=normal(2)), "norm_only") == ["n"]


@pytest.mark.parametrize(
    ("count", "lengths"),
    [(1, [1]), (7, [1] * 7), (8, [2] + [1] * 6), (25, [4, 3, 2] + [1] * 16)],
)
def test_standard_intervals(count, lengths):
    assert list(map(len, _intervals(count))) == lengths


def test_standard_keeps_the_cheapest_step_of_each_interval():
    model = chain(25, wide={1, 3, 4, 7})
    assert recomputed(model, "standard") == ["t0", "t1", "t3", "t4", "t6", "t7"]
    assert recomputed(chain(7, wide=()), "standard", {"x": (5, 4)}) == []


@pytest.mark.parametrize(
    ("mode", "marks"),
    [
        ("none", [None, None, None, None]),
        ("auto", [None, "checkpoint", "checkpoint", None]),
        ("all", ["recompute", "checkpoint", "checkpoint", "checkpoint"]),
        ("norm_only", ["checkpoint"] * 4),
    ],
)
def test_the_option_decides_the_marks_that_are_traced(mode, marks):
    nodes = compiled(diamond(["op2", "op3"]), recompute=mode).trace({}).program.nodes
    assert [node.mark for node in nodes[:4]] == marks


def test_standard_marks_each_shape_that_is_served():
    nodes = compiled(chain(8, wide=()), recompute="standard").trace({"x": (3, 4)}).program.nodes
    assert [node.origins[0].name for node in nodes if node.mark == "recompute"] == ["Neg_t0"]


def test_an_unknown_mode_is_refused():
    with pytest.raises(InvalidOption, match=r"'most'.*norm_only"):
        annotate_recompute(diamond([]), "most")
