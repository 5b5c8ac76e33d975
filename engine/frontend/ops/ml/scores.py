"""What the models share: rows of features in, and scores and labels out."""

from collections.abc import Callable, Sequence, Sized
from functools import partial
from math import inf, pi, sqrt

import numpy as np

from engine.frontend.ops.normalization import divided_unless_zero
from engine.frontend.ops.reduce import softmax_over
from engine.frontend.registry import check_positive, chosen, operator
from engine.frontend.tensor import Tensor, apply, concatenate, emit
from simulator.expr import operations as ops
from simulator.expr.tree import Expr
from simulator.ir.dtypes import FLOAT32, INT64, STRING, Array, DType
from simulator.ir.errors import DeviceError
from simulator.primitives.reduce import ArgReduce

ml_operator = partial(operator, domain="ai.onnx.ml")
Floats = Sequence[float]
Ints = Sequence[int]
Strings = Sequence[str]


def as_rows(x: Tensor, dtype: DType = FLOAT32) -> Tensor:
    """A vector is one row."""
    if x.dtype.kind == "c":
        raise DeviceError(f"features must be real numbers, got {x.dtype}")
    return (x.reshape((1, x.size)) if x.ndim < 2 else x).astype(dtype)


def as_matrix(x: Tensor) -> Tensor:
    """[samples, features], of which there is at least one."""
    x = as_rows(x)
    check_positive(features=x.shape_of_rank(2)[1])
    return x


def listed(strings: Strings = (), ints: Ints = (), floats: Floats = ()) -> Array:
    """The one that is given, of an attribute's spellings for each type."""
    if strings:
        return np.array(strings, STRING)
    return np.array(floats, FLOAT32) if floats else np.array(ints, INT64)


def check_lengths(count: int, each: str, **lists: Sized) -> None:
    for name, values in lists.items():
        if len(values) != count:
            raise DeviceError(
                f"{name} must have {count} entries, one for each {each}, got {len(values)}"
            )


def _softmax_of_non_zeros(x: Tensor) -> Tensor:
    counted = apply(lambda x: ops.select(x, -inf, abs(x) > 1e-7), x)
    top = apply(ops.maximum, counted.reduce("max", [-1]), float(np.finfo(FLOAT32).min))
    weights = apply(ops.exp, counted - top)
    return divided_unless_zero(weights, weights.reduce("sum", [-1]))


def _probit(p: Expr) -> Expr:
    """By Winitzki's approximation of the inverse error function, as onnxruntime has it."""
    x, a = p * 2 - 1, 0.147
    log = ops.log((1 - x) * (1 + x))
    middle = log / 2 + 2 / (pi * a)
    return ops.signum(x) * ops.sqrt(ops.sqrt(ops.square(middle) - log / a) - middle) * sqrt(2)


TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: softmax_over(x, [-1]),
    "LOGISTIC": partial(apply, ops.sigmoid),
    "SOFTMAX_ZERO": _softmax_of_non_zeros,
    "PROBIT": partial(apply, _probit),
}


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """Of a lone score onnxruntime takes only the probit."""
    transform = chosen("post_transform", post_transform, TRANSFORMS)
    return transform(scores) if scores.shape[-1] > 1 or post_transform == "PROBIT" else scores


def two_sided(score: Tensor, post_transform: str, *, is_probability: bool) -> Tensor:
    """The final scores of two classes, from that of the second. onnxruntime takes no softmax."""
    if post_transform == "LOGISTIC":
        is_probability = False
    both = concatenate([1 - score if is_probability else -score, score], 1)
    return (
        both if post_transform in ("SOFTMAX", "SOFTMAX_ZERO") else transformed(both, post_transform)
    )


def best_label(scores: Tensor, labels: Array) -> Tensor:
    if len(labels) != scores.shape[1]:
        raise DeviceError(f"it has {len(labels)} class labels for {scores.shape[1]} scores")
    return _labelled(emit(ArgReduce(1, largest=True), scores).without([1]), labels)


def binary_label(score: Tensor, threshold: float, labels: Array) -> Tensor:
    """The second label where the one score is above the threshold."""
    if len(labels) != 2:
        raise DeviceError(f"one score chooses between 2 class labels, got {len(labels)}")
    return _labelled((score > threshold).astype(INT64).without([1]), labels)


def _labelled(classes: Tensor, labels: Array) -> Tensor:
    if np.array_equal(labels, np.arange(len(labels))):
        return classes
    return classes.trace.constant(labels).take(classes, 0)


@ml_operator("ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> Tensor:
    """It is served as its tensor, with the labels in the model's signature."""
    return as_rows(x)
