"""What the models share: rows of features in, and scores and labels out."""

from collections.abc import Callable, Sequence
from functools import partial
from math import pi, sqrt

import numpy as np

from engine.frontend.ops.normalization import divided_unless_zero
from engine.frontend.ops.reduce import softmax_over
from engine.frontend.registry import chosen, operator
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
    return (x.reshape((1, x.size)) if x.ndim < 2 else x).astype(dtype)


def listed(strings: Strings = (), ints: Ints = (), floats: Floats = ()) -> Array:
    """The one that is given, of an attribute's spellings for each type."""
    if strings:
        return np.array(strings, STRING)
    return np.array(floats, FLOAT32) if floats else np.array(ints, INT64)


def _softmax_of_non_zeros(x: Tensor) -> Tensor:
    def weight(x: Expr, top: Expr) -> Expr:
        return ops.select(ops.exp(x - top), 0, abs(x) > 1e-7)

    weights = apply(weight, x, x.reduce("max", [-1]))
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
    return chosen("post_transform", post_transform, TRANSFORMS)(scores)


def two_sided(score: Tensor, *, is_probability: bool = False) -> Tensor:
    """The scores of two classes, from that of the second."""
    return concatenate([1 - score if is_probability else -score, score], 1)


def best_label(scores: Tensor, labels: Array) -> Tensor:
    if len(labels) != scores.shape[1]:
        raise DeviceError(f"it has {len(labels)} class labels for {scores.shape[1]} scores")
    best = emit(ArgReduce(1, largest=True), scores).without([1])
    if np.array_equal(labels, np.arange(len(labels))):
        return best
    return scores.trace.constant(labels).take(best, 0)


@ml_operator("ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> Tensor:
    """It is served as its tensor, with the labels in the model's signature."""
    return as_rows(x)
