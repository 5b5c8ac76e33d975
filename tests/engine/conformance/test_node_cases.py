"""ONNX's node conformance cases, through `engine.backend` and by ONNX's own comparison.

The onnx package takes seconds to generate them, so they are made when a test needs them, and not
as one parameter each whenever tests are collected.
"""

import random
import tomllib
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import ModelProto, TensorProto, defs, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from engine import backend
from engine.errors import UnsupportedOperators
from engine.frontend.opsets import OLDEST
from engine.frontend.registry import find_lowering
from tests.support.models import assert_agrees
from tests.support.mutations import assert_only_refuses

GROUPS = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())
KNOWN = {
    name: (kind, group["reason"])
    for kind, groups in GROUPS.items()
    for group in groups
    for name in group["cases"]
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def plain(data):
    if isinstance(data, list | tuple):
        return list(map(plain, data))
    if isinstance(data, TensorProto):
        return numpy_helper.to_array(data)
    return None if data is None else np.asarray(data)


def check(case, *, runs=1, atol=None):
    model = backend.prepare(case.model)
    for inputs, expected in plain(case.data_sets) * runs:
        for wanted, got in zip(expected, model.run(inputs), strict=True):
            # Given a whole sequence, the runner would trip over a scalar in it.
            pair = (wanted, got) if isinstance(wanted, list) else ([wanted], [got])
            assert isinstance(pair[1], list)
            Runner.assert_similar_outputs(*pair, case.rtol, atol or case.atol)


@pytest.mark.usefixtures("each_kind_of_kernel")
def test_every_case_passes_but_the_known_failures(cases):
    failures = {}
    for name in sorted(cases.keys() - KNOWN.keys()):
        try:
            check(cases[name])
        except Exception as fault:
            failures[name] = fault
    assert not failures, "\n".join(f"{name}: {fault}" for name, fault in failures.items())


def expected_to_fail(name):
    kind, reason = KNOWN[name]
    fault = UnsupportedOperators if kind == "refused" else AssertionError
    return pytest.param(name, marks=pytest.mark.xfail(reason=reason, raises=fault, strict=True))


@pytest.mark.parametrize("name", list(map(expected_to_fail, KNOWN)))
def test_known_failure(cases, name):
    check(cases[name], runs=20)  # one run of a random case can match by chance


@pytest.mark.parametrize(
    ("name", "bound"),
    [(name, group.get("within")) for group in GROUPS["rounding"] for name in group["cases"]],
)
def test_a_rounding_failure_is_small(cases, name, bound):
    [(_, [expected])] = plain(cases[name].data_sets)
    check(cases[name], atol=bound or float(np.finfo(expected.dtype).eps))


@pytest.mark.parametrize("name", [name for group in GROUPS["disputed"] for name in group["cases"]])
def test_a_disputed_answer_is_onnxruntimes(cases, name):
    model, [(inputs, _)] = cases[name].model, plain(cases[name].data_sets)
    assert_agrees(model, {it.name: x for it, x in zip(model.graph.input, inputs, strict=True)})


def test_the_manual_gives_the_score(cases):
    page = Path(__file__).parents[3] / "docs" / "operators.md"
    assert f"{len(cases) - len(KNOWN):,} of the {len(cases):,} node cases" in page.read_text()


def by_operator(cases):
    """The small cases of one node that pass."""
    found = defaultdict(list)
    for name in sorted(cases.keys() - KNOWN.keys()):
        case = cases[name]
        [first, *others], (inputs, _) = case.model.graph.node, plain(case.data_sets[0])
        if not others and sum(getattr(x, "size", 0) for x in inputs) < 5000:
            found[first.op_type].append(case)
    return found


def test_a_damaged_case_runs_or_is_refused(cases):
    for operator, own in by_operator(cases).items():
        for case in random.Random(operator).choices(own, k=3):
            names = [info.name for info in case.model.graph.input]
            inputs = dict(zip(names, plain(case.data_sets[0][0]), strict=True))
            assert_only_refuses(case.model, inputs)


def test_spelling_out_the_default_of_every_attribute_changes_nothing(cases):
    for [case, *_] in by_operator(cases).values():
        model = ModelProto.FromString(case.model.SerializeToString())
        [node], opsets = model.graph.node, {it.domain: it.version for it in model.opset_import}
        schema = defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        taken = {"", *(attribute.name for attribute in node.attribute)}
        defaults = [attribute.default_value for attribute in schema.attributes.values()]
        node.attribute.extend(default for default in defaults if default.name not in taken)
        check(replace(case, model=model))


def test_a_lowering_takes_every_attribute_of_every_version_of_its_operator():
    for schema in defs.get_all_schemas_with_history():
        opset = max(schema.since_version, 1 if schema.domain else OLDEST)
        if lowering := find_lowering(schema.domain, schema.name, opset):
            names = defs.get_schema(schema.name, opset, schema.domain).attributes.keys()
            assert names <= lowering.signature.parameters.keys(), (schema.name, opset)
