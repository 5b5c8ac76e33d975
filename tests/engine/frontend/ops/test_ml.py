"""The ai.onnx.ml domain against onnxruntime."""

import gc

import numpy as np
import pytest
from onnx import numpy_helper

from engine import InferenceSession
from engine.errors import EngineError
from simulator.primitives.forest import Forest
from tests.support.domains import in_domain
from tests.support.models import assert_agrees, normal
from tests.support.mutations import assert_only_refuses

X = normal(40, 4)
SPECIAL = np.array([-np.inf, -1, 0, 1, 2, np.inf, np.nan], np.float32)
AWKWARD = np.random.default_rng(0).choice(SPECIAL, (300, 4))
MODES = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
LABELLED = ("int64", "float32")


def agrees(*node, version=3, **options):
    case = in_domain("ai.onnx.ml", version, *node, **options)
    assert_only_refuses(*case)
    return assert_agrees(*case)


def numbers(*shape):
    return normal(*shape).ravel().tolist()


def forest(prefix, targets, modes=MODES, thresholds=SPECIAL[:-1], branches=14, positive=False):
    """Three lopsided trees of random tests, with a weight for each target at every leaf."""
    random, nodes, leaves = np.random.default_rng(1), [], []
    for tree in range(3):
        tips = [0]
        for child in range(1, 2 * branches, 2):
            test = random.choice(modes), random.integers(4), float(random.choice(thresholds))
            split = tips.pop(-random.integers(1, min(2, len(tips)) + 1))
            nodes.append((tree, split, *test, child, child + 1, random.integers(2)))
            tips += [child, child + 1]
        nodes += [(tree, tip, "LEAF", 0, 0.0, 0, 0, 0) for tip in tips]
        for tip in tips:
            weights = random.uniform(0 if positive else -1, 1 / 3, targets)
            leaves += [(tree, tip, *scored) for scored in enumerate(weights)]
    fields = (
        "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    )
    names = [f"nodes_{field}" for field in fields.split()]
    names += [f"{prefix}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*sorted(nodes), strict=True), *zip(*leaves, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


@pytest.mark.parametrize("modes", [*([mode] for mode in MODES), MODES])
@pytest.mark.parametrize("rows", [1, 300])
def test_every_kind_of_branch_at_ties_infinities_and_nan(modes, rows):
    agrees("TreeEnsembleRegressor", AWKWARD[:rows], n_targets=2, **forest("target", 2, modes))


@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
def test_aggregates(aggregate):
    options = {"aggregate_function": aggregate, "n_targets": 3, "base_values": [1.0, 2.0, 0.0]}
    agrees("TreeEnsembleRegressor", X, **options, **forest("target", 2))


def test_doubles_are_compared_as_doubles():
    trees = forest("target", 1, MODES[:1], thresholds=[1])
    trees["nodes_values_as_tensor"] = numpy_helper.from_array(np.array(trees.pop("nodes_values")))
    agrees("TreeEnsembleRegressor", 1 + X.astype(float) * 1e-12, n_targets=1, **trees)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_classifiers(transform):
    options = {"post_transform": transform, "classlabels_strings": [*"abc"], "types": ("O", "f")}
    agrees("TreeEnsembleClassifier", X, base_values=numbers(3), **forest("class", 3), **options)
    agrees("LinearClassifier", X, coefficients=numbers(3, 4), intercepts=numbers(3), **options)


@pytest.mark.parametrize(
    ("transform", "positive"), [("NONE", True), ("NONE", False), ("LOGISTIC", False)]
)
def test_trees_that_score_one_of_two_classes(transform, positive):
    trees = forest("class", 1, MODES[:1], [-1, 0, 1], positive=positive)
    options = {"post_transform": transform, "base_values": [0.0 if positive else 1.0]}
    got = agrees(
        "TreeEnsembleClassifier", X, types=LABELLED, classlabels_int64s=[3, 7], **options, **trees
    )
    assert set(got["y0"]) == {3, 7}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_models_with_one_score(transform):
    line = {"coefficients": numbers(4), "post_transform": transform}
    binary = {"classlabels_ints": [3, 7], "types": LABELLED}
    agrees("LinearClassifier", X, intercepts=[0.25], **line, **binary)
    agrees("LinearClassifier", X, intercepts=[0.25], types=LABELLED, **line)
    agrees("LinearRegressor", X, **line)
    agrees("SVMRegressor", X, rho=[0.1, 5.0], kernel_params=[0.0] * 3, **line)
    agrees("TreeEnsembleRegressor", X, n_targets=1, post_transform=transform, **forest("target", 1))
    vectors = {"support_vectors": numbers(4, 4), "vectors_per_class": [1, 3], "rho": [0.1]}
    agrees("SVMClassifier", X, kernel_params=[0.0] * 3, **vectors, **line, **binary)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(("column", "base"), [(0, None), (0, [0.1]), (0, [0.1, 0.3]), (1, None)])
def test_every_way_to_score_one_of_two_classes(transform, positive, column, base):
    trees = forest("class", 1, MODES[:1], [-1, 0, 1], positive=positive)
    trees["class_ids"] = [column] * len(trees["class_ids"])
    options = {"post_transform": transform, "base_values": base, "classlabels_int64s": [3, 7]}
    agrees("TreeEnsembleClassifier", X, types=LABELLED, **options, **trees)


def test_a_class_that_no_leaf_scored_cannot_win():
    trees = forest("class", 1, MODES[:1], [-1, 0, 1])
    trees["class_ids"] = [at % 4 for at in range(len(trees["class_ids"]))]
    options = {"classlabels_int64s": [0, 1, 2, 3], "types": LABELLED}
    got = agrees("TreeEnsembleClassifier", X, **options, **trees)
    assert (got["y0"] != got["y1"].argmax(1)).any()


def test_two_classes_with_a_score_each_go_to_the_higher():
    options = {"classlabels_int64s": [3, 7], "types": LABELLED, **forest("class", 2, positive=True)}
    model, inputs = in_domain("ai.onnx.ml", 3, "TreeEnsembleClassifier", X, **options)
    labels, scores = InferenceSession(model).run(inputs).values()
    assert labels.tolist() == [(3, 7)[best] for best in scores.argmax(1)]


def test_a_softmax_of_non_zeros_far_below_zero():
    options = {"coefficients": [1.0, 0.0, 1.0], "targets": 3, "post_transform": "SOFTMAX_ZERO"}
    x = np.array([[-200], [0]], np.float32)
    model, inputs = in_domain("ai.onnx.ml", 3, "LinearRegressor", x, **options)
    assert InferenceSession(model).run(inputs)["y0"].tolist() == [[0.5, 0, 0.5], [0, 0, 0]]


def test_lists_that_onnxruntime_reads_leniently():
    agrees("LinearRegressor", X, coefficients=numbers(2, 4), targets=2, intercepts=[5.0])
    agrees("Imputer", AWKWARD, imputed_value_floats=numbers(3), replaced_value_float=np.nan)
    twice = {"keys_int64s": [1, 1], "values_int64s": [4, 5], "types": ["int64"]}
    agrees("LabelEncoder", np.array([1, 2]), **twice)


def test_the_largest_feature_is_never_nan():
    agrees("Normalizer", np.array([[np.nan, 2, -4]], np.float32), norm="MAX")


def test_probit():
    options = {"coefficients": [0.1, 0.0, 0.0, 0.0], "intercepts": [0.5]}
    agrees("LinearRegressor", X, post_transform="PROBIT", **options)


def test_trees_are_built_once_for_all_shapes():
    def forests():
        return {found for found in gc.get_objects() if type(found) is Forest}

    others = forests()
    model, _ = in_domain("ai.onnx.ml", 3, "TreeEnsembleRegressor", X, **forest("target", 1))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    session = InferenceSession(model)
    assert [len(session.run({"x0": X[:rows]})["y0"]) for rows in (0, 1, 9)] == [0, 1, 9]
    assert len(forests() - others) == 1


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("calibrated", [False, True])
def test_support_vector_classifier(kernel, classes, calibrated):
    pairs = classes * (classes - 1) // 2
    odds = {"prob_a": [-1.5] * pairs, "prob_b": numbers(pairs, 1)} if calibrated else {}
    agrees(
        "SVMClassifier",
        X,
        types=LABELLED,
        classlabels_ints=list(range(5, 5 + classes)),
        coefficients=numbers(classes - 1, 2 * classes),
        kernel_params=[0.3, 0.5, 3.0],
        kernel_type=kernel,
        rho=numbers(pairs),
        support_vectors=numbers(2 * classes, 4),
        vectors_per_class=[1, 3, 2, 2][:classes],
        **odds,
    )


@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressor(one_class):
    options = {"one_class": one_class, "rho": [0.1], "kernel_params": [0.3, 0.0, 0.0]}
    vectors = {"n_supports": 3, "support_vectors": numbers(3, 4), "kernel_type": "RBF"}
    agrees("SVMRegressor", X, coefficients=numbers(3), **vectors, **options)
    agrees("SVMRegressor", X, coefficients=numbers(4), **options)


def test_scalers_and_imputers():
    agrees("Scaler", (X * 9).astype(np.int64), offset=numbers(4), scale=numbers(4, 1))
    for norm in ("MAX", "L1", "L2"):
        agrees("Normalizer", np.vstack([X, X[:1] * 0]), norm=norm)
    agrees("Imputer", AWKWARD, imputed_value_floats=numbers(4), replaced_value_float=np.nan)
    agrees(
        "Imputer", np.arange(4), types=["int64"], imputed_value_int64s=[9], replaced_value_int64=2
    )
    agrees("FeatureVectorizer", X, X[:, :2], inputdimensions=[3, 4])


def test_encoders():
    words, codes = np.array([["b", "?"], ["é", "a"]], object), np.array([7, 0, 5])
    strings, ints = ["é", "a", "b"], [5, 6, 7]
    agrees("OneHotEncoder", words, cats_strings=strings)
    agrees("OneHotEncoder", codes.astype("f"), cats_int64s=ints)
    for x, result in ((words, "int64"), (codes, "O")):
        agrees("CategoryMapper", x, types=[result], cats_strings=strings, cats_int64s=ints)
        agrees("LabelEncoder", x, version=1, types=[result], classes_strings=strings)
    agrees("LabelEncoder", words, keys_strings=strings, values_floats=numbers(3), default_float=2.0)
    agrees(
        "LabelEncoder",
        SPECIAL,
        version=4,
        types=["int64"],
        keys_floats=[np.nan, 1.0],
        values_int64s=[4, 5],
    )


def broken(field, value):
    trees = forest("target", 1)
    trees[field][0] = value
    return trees


@pytest.mark.parametrize(
    ("operator", "x", "attributes", "message"),
    [
        ("TreeEnsembleRegressor", X, broken("nodes_truenodeids", 0), "a tree has a cycle"),
        ("TreeEnsembleRegressor", X, broken("nodes_truenodeids", 99), "refers to a node"),
        ("TreeEnsembleRegressor", X, broken("nodes_featureids", 8), "rows of 9 features"),
        ("TreeEnsembleRegressor", X, broken("nodes_modes", "MAYBE"), "mode must be one of"),
        ("TreeEnsembleRegressor", X, forest("target", 1) | {"nodes_values": [0.0]}, "87 entries"),
        ("TreeEnsembleRegressor", X, forest("target", 1) | {"target_ids": [0]}, "each weight"),
        ("FeatureVectorizer", X, {"inputdimensions": [2, 2]}, "one for each input, got 2"),
        ("LinearRegressor", X[:, :0], {"coefficients": [1.0]}, "features must be positive"),
        ("LinearRegressor", X, {"coefficients": numbers(3)}, "1 vectors of 4 features"),
        ("OneHotEncoder", np.array([1, 2]), {"cats_int64s": [1], "zeros": 0}, "2 is not among"),
    ],
)
def test_refusals(operator, x, attributes, message):
    model, inputs = in_domain("ai.onnx.ml", 3, operator, x, **attributes)
    with pytest.raises(EngineError, match=message):
        InferenceSession(model).run(inputs)
