"""Tree ensembles, in both of ONNX's encodings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.frontend.attributes import forwards_attributes, once_per_node
from engine.frontend.ops.ml.scores import (
    TRANSFORMS,
    Floats,
    Ints,
    Strings,
    as_rows,
    best_label,
    listed,
    ml_operator,
    transformed,
    two_sided,
)
from engine.frontend.registry import chosen
from engine.frontend.tensor import Tensor, apply, emit
from simulator.expr import operations as ops
from simulator.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from simulator.ir.errors import DeviceError
from simulator.primitives.forest import Branches, Forest, Test, TreeEnsemble
from simulator.primitives.reduce import UFUNCS, Combiner, identity

AGGREGATES: dict[str, Combiner] = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}
MODES = {"LEAF": Test.LEAF} | {f"BRANCH_{test.name}": test for test in Test if test < Test.MEMBER}


def _evaluated(x: Tensor, combiner: Combiner, build: Callable[[DType], Forest]) -> Tensor:
    x = as_rows(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    forest = once_per_node(x.trace, lambda: build(x.dtype), x.dtype)
    y = emit(TreeEnsemble(forest, combiner), x)
    if combiner in ("min", "max"):  # a target that no leaf scored is 0
        return apply(lambda y: ops.select(0, y, ops.equal(y, identity(combiner, x.dtype))), y)
    return y / len(forest.roots) if combiner == "mean" else y


def _scores(
    shape: tuple[int, int], nodes: Array, targets: Ints, weights: Array, combiner: Combiner
) -> Array:
    if min(targets, default=0) < 0 or max(targets, default=0) >= shape[1]:
        raise DeviceError(f"a leaf scores a target that is not among the {shape[1]}")
    table = np.full(shape, identity(combiner, weights.dtype), weights.dtype)
    UFUNCS[combiner].at(table, (nodes, np.array(targets, int)), weights)
    return table


def _either(values: Floats, tensor: Array | None) -> Array:
    return np.array(values) if tensor is None else tensor.ravel()


def _flags(values: Ints, count: int) -> Array:
    return np.array(values, bool) if values else np.zeros(count, bool)


def _forest_by_ids(
    dtype: DType,
    combiner: Combiner,
    target_count: int,
    leaves: tuple[Ints, Ints, Ints, Array],
    *,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings,
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
) -> Forest:
    """In the older encoding a node is known by two ids, and each tree lists its root first."""
    trees, count = np.array(nodes_treeids), len(nodes_treeids)
    keys = (trees << 32) + nodes_nodeids
    order = keys.argsort()

    def positions(trees: Ints | Array, nodes: Ints) -> Array:
        """-1 where there is no such node."""
        wanted = (np.array(trees, int) << 32) + np.array(nodes, int)
        found = order.take(keys.searchsorted(wanted, sorter=order), mode="clip")
        return np.where(keys[found] == wanted, found, -1)

    tests = {mode: chosen("a node's mode", mode, MODES) for mode in set(nodes_modes)}
    branches = Branches(
        np.fromiter(map(tests.get, nodes_modes), int),
        np.array(nodes_featureids),
        _either(nodes_values, nodes_values_as_tensor).astype(dtype),
        positions(trees, nodes_truenodeids),
        positions(trees, nodes_falsenodeids),
        _flags(nodes_missing_value_tracks_true, count),
    )
    leaf_trees, leaf_nodes, targets, weights = leaves
    if ((scored := positions(leaf_trees, leaf_nodes)) < 0).any():
        raise DeviceError("a weight belongs to a node that no tree has")
    scores = _scores((count, target_count), scored, targets, weights.astype(dtype), combiner)
    return Forest(branches, np.sort(np.unique(trees, return_index=True)[1]), scores)


@ml_operator("TreeEnsembleRegressor")
@forwards_attributes(_forest_by_ids)
def tree_regressor(
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int = 1,
    post_transform: str = "NONE",
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    **nodes: Any,
) -> Tensor:
    combiner = chosen("aggregate_function", aggregate_function, AGGREGATES)

    def build(dtype: DType) -> Forest:
        weights = _either(target_weights, target_weights_as_tensor)
        leaves = target_treeids, target_nodeids, target_ids, weights
        return _forest_by_ids(dtype, combiner, n_targets, leaves, **nodes)

    y, base = _evaluated(x, combiner, build), _either(base_values, base_values_as_tensor)
    return transformed(y + y.like(base) if base.size else y, post_transform).astype(FLOAT32)


@ml_operator("TreeEnsembleClassifier")
@forwards_attributes(_forest_by_ids)
def tree_classifier(
    x: Tensor,
    *,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Tensor, Tensor]:
    """Of two classes the trees may score only the second: a probability, or else a margin."""
    labels = listed(classlabels_strings, classlabels_int64s)
    one_sided = len(labels) == 2 and len(set(class_ids)) == 1
    weights = _either(class_weights, class_weights_as_tensor)

    def build(dtype: DType) -> Forest:
        targets = [0] * len(class_ids) if one_sided else class_ids
        leaves = class_treeids, class_nodeids, targets, weights
        return _forest_by_ids(dtype, "sum", len(labels) - one_sided, leaves, **nodes)

    y, base = _evaluated(x, "sum", build), _either(base_values, base_values_as_tensor)
    if base.size:
        y = y + y.like(base[-1:] if one_sided else base)
    if one_sided:
        y = two_sided(y, is_probability=post_transform in ("NONE", "PROBIT") and weights.min() >= 0)
    return best_label(y, labels), transformed(y, post_transform).astype(FLOAT32)


@ml_operator("TreeEnsemble", since=5)
def tree_ensemble(
    x: Tensor,
    *,
    aggregate_function: int = 1,
    leaf_targetids: Ints,
    leaf_weights: Array,
    membership_values: Array | None = None,
    n_targets: int = 1,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    post_transform: int = 0,
    tree_roots: Ints,
) -> Tensor:
    """The newer encoding lists the leaves apart. Here they follow the branches."""
    combiner = chosen(
        "aggregate_function", aggregate_function, dict(enumerate(AGGREGATES.values()))
    )
    count, leaves = len(nodes_modes), len(leaf_weights)

    def extended(values: Ints | Array, fill: int = 0) -> Array:
        return np.pad(values, (0, leaves), constant_values=fill)

    def build(dtype: DType) -> Forest:
        members = _either((), membership_values).astype(dtype)
        sets = np.split(members, np.flatnonzero(np.isnan(members)))
        sets = [found for own in sets if (found := own[~np.isnan(own)]).size]
        if len(sets) != (nodes_modes == Test.MEMBER).sum() or (nodes_modes > Test.MEMBER).any():
            raise DeviceError("each node needs a mode of 0 to 6, and those of mode 6 a set each")
        branches = Branches(
            extended(nodes_modes, Test.LEAF),
            extended(nodes_featureids),
            extended(nodes_splits).astype(dtype),
            extended(np.array(nodes_trueleafs) * count + nodes_truenodeids),
            extended(np.array(nodes_falseleafs) * count + nodes_falsenodeids),
            extended(_flags(nodes_missing_value_tracks_true, count)),
            sets,
        )
        shape, scored = (count + leaves, n_targets), np.arange(leaves) + count
        scores = _scores(shape, scored, leaf_targetids, leaf_weights.astype(dtype), combiner)
        return Forest(branches, np.array(tree_roots), scores)

    transform = chosen("post_transform", post_transform, dict(enumerate(TRANSFORMS.values())))
    return transform(_evaluated(x, combiner, build)).astype(x.dtype)
