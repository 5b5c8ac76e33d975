import numpy as np
import pytest
from onnx import helper

from engine import InferenceSession
from engine.errors import InvalidInput, InvalidModel, UnsupportedOperators
from engine.profile.graph import view_graph
from tests.support.compiled import compiled, step_names
from tests.support.models import assert_agrees, normal, parse

X = normal(3, 4)
YES, NO = np.array(True), np.array(False)


def branches(then, otherwise, condition="bool c", **weights):
    return parse(
        f"""(float[3,4] x, {condition}) => (float[?,?] y) {{
            y = If <then_branch = t () => (a) {{ {then} }},
                    else_branch = e () => (b) {{ {otherwise} }}> (c) }}""",
        **weights,
    )


def loop(body, *, limit="n", stacks=False, start="", **weights):
    """`body` makes `next` from `v`, and may make `go`; if it stacks, it stacks `v`."""
    return parse(
        f"""(float[3,4] x, int64 n) => (float[?,?] y {", float[?,3,4] s" * stacks}) {{
            y {", s" * stacks} = Loop <body = b (int64 i, bool c, float[?,?] v) =>
                    (bool go, float[?,?] next {", float[3,4] row" * stacks}) {{
                {body} {"go = Identity(c)" * ("go =" not in body)} row = Identity(v)
            }}> ({limit or '""'}, {start or '""'}, x) }}""",
        **weights,
    )


@pytest.mark.parametrize("c", [YES, NO])
def test_branches_of_one_shape_are_one_step(c):
    model = branches(
        "p = Add(x, x)  q = Mul(p, x)  a = Relu(q)", "b = MatMul(x, w)", w=normal(4, 4)
    )
    [node] = view_graph(compiled(model), {}).nodes
    assert (node.op, len(node.bodies[0].nodes)) == ("Branch", 1)  # passes work inside
    assert_agrees(model, {"x": X, "c": c})


def test_only_the_branch_taken_runs():
    model = compiled(branches("a = Gather(x, at)", "b = Neg(x)", "bool c, int64[3] at"))
    inputs = {"x": X, "at": np.array([0, 1, 9])}
    np.testing.assert_array_equal(model.run({**inputs, "c": NO}).outputs["y"], -X)
    with pytest.raises(InvalidInput, match=r"index 9 .*input 'at'"):
        model.run({**inputs, "c": YES})


def test_a_known_condition_folds_away():
    assert step_names(branches("a = Exp(x)", "b = MatMul(x, x)", c=YES)) == ["Codelet"]


@pytest.mark.parametrize("c", [YES, NO])
@pytest.mark.parametrize("then", ["a = Transpose(x)", "z = NonZero(x)  a = Cast <to = 1> (z)"])
def test_branches_of_different_shapes(then, c):
    assert_agrees(branches(then, "b = Neg(x)"), {"x": X, "c": c})


def test_a_branch_that_cannot_run_fails_only_when_taken():
    session = InferenceSession(branches("a = MatMul(x, x)", "b = Neg(x)"))
    np.testing.assert_array_equal(session.run({"x": X, "c": NO})["y"], -X)
    with pytest.raises(InvalidInput, match="MatMul"):
        session.run({"x": X, "c": YES})
    with pytest.raises(InvalidModel, match="neither branch"):
        InferenceSession(branches("a = MatMul(x, x)", "b = MatMul(x, x)")).prepare()


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (branches("a = Exp(x)", "b = Neg(x)"), {"x": X, "c": YES}),
        (loop("next = Add(v, x)"), {"x": X, "n": np.array(2)}),
    ],
)
def test_captures_may_be_listed_as_in_popart(model, inputs):
    expected = assert_agrees(model, inputs)["y"]
    for attribute in model.graph.node[0].attribute:
        attribute.g.input.append(helper.make_empty_tensor_value_info("x"))
    np.testing.assert_array_equal(InferenceSession(model).run(inputs)["y"], expected)


HALVE = "next = Mul(v, half)  most = ReduceMax <keepdims = 0> (next)  go = Greater(most, small)"
NESTED = """odd = Mod(i, two)  pick = Cast <to = 9> (odd)
    next = If <then_branch = t () => (a) { a = Add(v, x) },
               else_branch = e () => (b) {
                   b = Loop <body = l (int64 j, bool k, float[3,4] u) => (bool m, float[3,4] r) {
                       m = Identity(k)  r = Sub(u, x) }> (i, "", v) }> (pick)"""
WEIGHTS = {"half": np.float32(0.5), "small": np.float32(0.1), "two": 2, "yes": True}
LOOPS = {
    "counted": (loop("next = Add(v, x)"), True),
    "known trips, stacking": (loop("next = Tanh(v)", limit="two", stacks=True, **WEIGHTS), True),
    "while": (loop(HALVE, limit="", start="yes", **WEIGHTS), True),
    "nested": (loop(NESTED, **WEIGHTS), True),
    "counted, stacking": (loop("next = Add(v, x)", stacks=True), False),
    "while, stacking": (loop(HALVE, start="yes", stacks=True, **WEIGHTS), False),
    "growing": (loop("next = Concat <axis = 0> (v, x)"), False),
    "shaped by the counter": (
        loop("e = Unsqueeze(i, z)  s = Slice(x, z, e)  next = ReduceSum(s)", z=[0]),
        False,
    ),
}


@pytest.mark.parametrize("trips", [0, 1, 7])
@pytest.mark.parametrize("name", LOOPS)
def test_loops(name, trips):
    model, on_device = LOOPS[name]
    assert ("Loop" in step_names(model)) == on_device
    assert_agrees(model, {"x": X, "n": np.array(trips)})


def test_cycles_count_the_trips_that_ran():
    model = compiled(LOOPS["counted"][0])
    none, one, ten = (model.run({"x": X, "n": np.array(n)}).cycles for n in (0, 1, 10))
    assert ten - none == 10 * (one - none) > 0


def test_a_loop_that_is_not_entered_cannot_fail():
    session = InferenceSession(loop("next = MatMul(v, v)"))
    np.testing.assert_array_equal(session.run({"x": X, "n": np.array(0)})["y"], X)
    with pytest.raises(InvalidModel, match="MatMul"):
        InferenceSession(loop("next = MatMul(v, v)", limit="two", two=2)).prepare()


def scan(attributes, row="row = Mul(next, w)", opset=20):
    return parse(
        f"""(float[4] s, float[?,?] x, float[?,4] z) => (float[4] y, float[?,?] rows) {{
            w = Neg(s)
            y, rows = Scan <num_scan_inputs = 2, {attributes}
                body = b (float[4] v, float[4] p, float[4] q) => (float[4] next, float[?] row) {{
                    t = Add(v, p)  next = Mul(t, q)  {row} }}> (s, x, z) }}""",
        opset=opset,
    )


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (scan(""), X),
        (scan("scan_input_axes = [-1, 0], scan_input_directions = [1, 0],"), X.T.copy()),
        (scan("scan_output_axes = [1], scan_output_directions = [1],"), X),
        (scan("", "nz = NonZero(w)  f = Cast <to = 1> (nz)  g = Squeeze(f) row = Add(g, t)"), X),
    ],
)
def test_scan(model, x):
    assert_agrees(model, {"s": normal(4), "x": x, "z": normal(3, 4, seed=1)})


def test_scan_8_is_refused_by_name():
    with pytest.raises(UnsupportedOperators, match=r"Scan \(domain ai.onnx, version 8\)"):
        InferenceSession(scan("", opset=8))


def test_a_sequence_that_grows_in_a_loop_does_not_recompile_the_body():
    model = parse("""(float[3,4] x, int64 n) => (float[?,3,4] y, float[3,4] last) {
        empty = SequenceEmpty()
        all = Loop <body = b (int64 i, bool c, seq(float[3,4]) s) => (bool go, seq(float[3,4]) t) {
            go = Identity(c)  f = Cast <to = 1> (i)  item = Mul(x, f)  t = SequenceInsert(s, item)
        }> (n, "", empty)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        one = Constant <value_int = 1> ()  at = Sub(n, one)  last = SequenceAt(all, at) }""")
    assert_agrees(model, {"x": X, "n": np.array(3)})
    ours = compiled(model)
    ours.run({"x": X, "n": np.array(2)})
    compiles = ours.meter.compiles
    assert ours.run({"x": X, "n": np.array(50)}).outputs["y"].shape == (50, 3, 4)
    assert ours.meter.compiles == compiles


def test_a_sequence_of_known_length_stays_on_the_device():
    model = parse(
        """(float[3,4] x) => (float[?,?] y) {
            rows = SplitToSequence <keepdims = 0> (x)  first = SequenceAt(rows, zero)
            fewer = SequenceErase(rows, one)  more = SequenceInsert(fewer, first, back)
            y = ConcatFromSequence <axis = -1, new_axis = 1> (more) }""",
        zero=0,
        one=1,
        back=-1,
    )
    assert view_graph(compiled(model), {}).complete
    assert_agrees(model, {"x": X})


def test_sequences_and_optionals_pass_through_python():
    session = InferenceSession(
        parse("""(seq(float[?]) s, optional(float[2]) o) => (seq(float[?]) t, bool has) {
            t = SequenceMap <body = b (float[?] v) => (float[?] w) { w = Neg(v) }> (s)
            has = OptionalHasElement(o) }""")
    )
    outputs = session.run({"s": [X[0], X[1, :2]], "o": None})
    assert [item.tolist() for item in outputs["t"]] == [(-X[0]).tolist(), (-X[1, :2]).tolist()]
    assert not outputs["has"]
    assert session.run({"s": [], "o": X[0, :2]}) == {"t": [], "has": True}


def test_a_position_outside_a_sequence_is_refused():
    text = "(float[3,4] x, int64 at) => (float y) { s = SplitToSequence(x) y = SequenceAt(s, at) }"
    with pytest.raises(InvalidInput, match="position 3 is out of range for a sequence of 3"):
        InferenceSession(parse(text)).run({"x": X, "at": np.array(3)})
