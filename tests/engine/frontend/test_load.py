"""Local functions, opsets, limits, and models that are malformed."""

import random
from dataclasses import fields

import numpy as np
import onnx
import pytest

from engine import InferenceSession
from engine.errors import InvalidModel, LimitExceeded, Refusal, UnsupportedOperators
from engine.frontend.load import load_model
from engine.limits import Limits
from tests.support.compiled import compiled
from tests.support.models import assert_agrees, normal, parse

X = normal(2, 3)
FUNCTION = '<domain: "my", opset_import: ["": 20, "my": 1]>'


def calling(body, *functions):
    declared = " ".join(f"{FUNCTION} {function}" for function in functions)
    return parse(f"(float[2,3] x) => (float[2,3] y) {{ {body} }} {declared}", domains={"my": 1})


def test_local_functions_take_attributes_and_optional_inputs():
    model = calling(
        "t = my.Twice <slope = 0.5> (x)  y = my.Leak(t)",
        """Leak <a: float = 0.25> (x, low) => (y) {
            t = LeakyRelu <alpha: float = @a> (x)  y = Clip(t, low) }""",
        """Twice <slope> (x) => (y) { k = Constant <value = float {-0.2}> ()
            t = my.Leak <a: float = @slope> (x)  y = my.Leak(t, k) }""",
    )
    got = InferenceSession(model).run({"x": X})["y"]
    np.testing.assert_allclose(got, np.where(X < 0, np.maximum(X / 8, -0.2) / 4, X), rtol=1e-6)


def test_a_function_may_hold_a_subgraph():
    choose = """Choose (x) => (y) { s = ReduceSum <keepdims = 0> (x)  c = Cast <to = 9> (s)
        y = If <then_branch = t () => (float[2,3] a) { a = Neg(x) },
                else_branch = e () => (float[2,3] b) { b = Exp(x) }> (c) }"""
    assert_agrees(calling("t = my.Choose(x)  y = my.Choose(t)", choose), {"x": X})


def test_recursion_is_refused():
    with pytest.raises(InvalidModel, match="'F' calls itself"):
        load_model(
            calling("y = my.F(x)", "F (x) => (y) { y = my.G(x) }", "G (x) => (y) { y = my.F(x) }")
        )


def test_functions_are_counted_as_inlined():
    functions = ["F0 (t0) => (t9) { t9 = Neg(t0) }"]
    for level in range(12):
        calls = " ".join(f"t{at + 1} = my.F{level}(t{at})" for at in range(9))
        functions.append(f"F{level + 1} (t0) => (t9) {{ {calls} }}")
    with pytest.raises(LimitExceeded, match="--max-nodes"):
        load_model(calling("y = my.F12(x)", *functions))


def test_an_old_opset_is_accepted_only_where_the_meaning_is_the_same():
    old = parse("(float[2,3] x) => (float[2,3] y) { y = Relu(x) }", opset=6)
    np.testing.assert_array_equal(InferenceSession(old).run({"x": X})["y"], np.maximum(X, 0))
    for opset in (6, onnx.defs.onnx_opset_version() + 1):
        with pytest.raises(UnsupportedOperators, match=rf"Add .*version {opset}.*opset from 7"):
            load_model(parse("(float x) => (float y) { y = Add(x, x) }", opset=opset))


def test_every_unsupported_operator_is_listed():
    with pytest.raises(UnsupportedOperators, match=r"One \(domain my, version 1\).*Two.*'Two_y'"):
        load_model(calling("t = my.One(x)  y = my.Two(t)"))


NESTED = "b = If <then_branch = t () => (x) {}, else_branch = e () => (x) {}> (c)"
OVER_THE_LIMIT = {
    "max_nodes": (2, "a = Neg(x)  b = Neg(a)  y = Neg(b)"),
    "max_subgraph_depth": (
        1,
        f"y = If <then_branch = t () => (b) {{ {NESTED} }}, else_branch = e () => (x) {{}}> (c)",
    ),
    "max_tensor_rank": (3, "s = Constant <value_ints = [1, 1, 2, 3]> ()  y = Reshape(x, s)"),
    "max_tensor_bytes": (1 << 16, "s = Constant <value_ints = [9999, 2, 3]> ()  y = Expand(x, s)"),
    "max_folded_bytes": (
        1 << 16,
        "s = Constant <value_ints = [99999]> ()  k = ConstantOfShape(s)  y = NonZero(k)",
    ),
}


@pytest.mark.parametrize("setting", [field.name for field in fields(Limits)])
def test_each_limit_is_enforced_and_named(setting):
    limit, body = OVER_THE_LIMIT[setting]
    model = parse(f"(float[2,3] x, bool c) => (float y) {{ {body} }}")
    compiled(model).prepare({})
    with pytest.raises(LimitExceeded, match="--" + setting.replace("_", "-")):
        compiled(model, {setting: limit}).prepare({})


def test_limits_hold_for_shapes_that_come_from_data():
    model = compiled(parse("(int64[2] s) => (float y) { y = ConstantOfShape(s) }"))
    for shape in ([1 << 40, 1 << 40], [0, 1 << 62]):
        with pytest.raises(LimitExceeded, match="--max-tensor-bytes"):
            model.run({"s": np.array(shape)})


def test_a_loop_cannot_stack_without_end():
    model = parse("""(float[2,3] x, bool c) => (float y) {
        y = Loop <body = b (i, go) => (go, x) {}> ("", c) }""")
    with pytest.raises(LimitExceeded, match="--max-tensor-bytes"):
        compiled(model, {"max_tensor_bytes": 1000}).run({"x": X, "c": np.array(True)})


def test_running_out_of_memory_is_a_refusal():
    model = parse("(float x) => (float y) { y = Expand(x, s) }", s=[1 << 25, 1 << 25])
    with pytest.raises(LimitExceeded, match="ran out of memory"):
        compiled(model, {"max_tensor_bytes": 1 << 60}, enforce_memory=False).run({"x": X[0, 0]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, x)", "MatMul"),
        ("y = Add(x, z)", "reads 'z'"),
        ("a = Neg(y)  y = Neg(a)", "reads 'y'"),
        ("y = Neg(x)  y = Neg(x)", "defined twice"),
        ("y, z = Neg(x)", "2 outputs"),
    ],
)
def test_a_static_model_that_could_never_run_is_refused(body, message):
    with pytest.raises(InvalidModel, match=message):
        InferenceSession(parse(f"(float[2,3] x) => (float y) {{ {body} }}")).prepare()


def test_a_file_that_cannot_be_read_is_named_without_its_path(tmp_path):
    with pytest.raises(InvalidModel, match=r"^'absent\.onnx' cannot be read"):
        load_model(tmp_path / "absent.onnx")


SOUND = parse(
    f"""(float[2,3] x, bool c) => (float[?,?] y, int64[?,?] z) {{
        h = Gemm <transB = 1, alpha = 0.5> (x, w)  r = Reshape(h, s)  p = Softmax <axis = 0> (r)
        q = my.F <a = 0.1> (p)  parts = SplitToSequence(q)
        u = ConcatFromSequence <axis = 1> (parts)
        v = Loop <body = b (int64 i, bool k, float[1,8] t) => (bool m, float[1,8] o) {{
            m = Identity(k)  o = Tanh(t) }}> (n, c, u)
        y = If <then_branch = t () => (a) {{ a = Transpose <perm = [1, 0]> (v) }},
                else_branch = e () => (b) {{ b = Gather(x, n) }}> (c)
        z = NonZero(y) }}
    {FUNCTION} F <a> (x) => (y) {{ y = Elu <alpha: float = @a> (x) }}""",
    domains={"my": 1},
    w=normal(4, 3),
    s=[4, -1],
    n=1,
)
NUMBERS = [-(1 << 31), -2, -1, 0, 1, 2, 3, 7, 9, 16, (1 << 31) - 1]
WORDS = ["", "x", "y", "c", "s", "n", "parts", "my", "F", "If", "Add", "Scan", "axis", "body"]


def filled_fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from filled_fields(item)


def with_a_field_changed(rng):
    model = onnx.ModelProto.FromString(SOUND.SerializeToString())
    message, field = rng.choice(list(filled_fields(model)))
    value = getattr(message, field.name)
    other = rng.choice(WORDS if field.type == field.TYPE_STRING else NUMBERS)
    if field.is_repeated and (field.message_type or rng.random() < 0.3):
        del value[rng.randrange(len(value))]
    elif field.is_repeated:
        value[rng.randrange(len(value))] = other
    elif field.message_type or field.enum_type or isinstance(value, bytes):
        message.ClearField(field.name)
    else:
        setattr(message, field.name, other)
    return model.SerializeToString()


def with_a_byte_changed(rng):
    contents = bytearray(SOUND.SerializeToString())
    contents[rng.randrange(len(contents))] ^= 1 << rng.randrange(8)
    return bytes(contents)


@pytest.mark.parametrize("mutated", [with_a_field_changed, with_a_byte_changed])
def test_a_malformed_model_runs_or_is_refused(mutated):
    limits, refusals = {"max_tensor_bytes": 1 << 20}, 0
    for seed in range(MUTATIONS := 150):
        try:
            model = compiled(mutated(random.Random(seed)), limits)
            model.run({"x": X, "c": np.array(seed % 2 == 0)})
        except Refusal as refusal:
            assert "engine/" not in str(refusal)
            refusals += 1
    assert 0 < refusals < MUTATIONS
