"""Activation functions."""

from collections.abc import Callable
from math import pi, sqrt

from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply
from simulator.expr import operations as ops
from simulator.expr.tree import Expr
from simulator.ir.dtypes import FLOAT64, is_float


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return ops.select(ops.expm1(x) * alpha, x, x < 0)


def _gelu_tanh(x: Expr) -> Expr:
    slope = sqrt(2 / pi)
    return (ops.tanh((ops.square(x) * (0.044715 * slope) + slope) * x) + 1) * 0.5 * x


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return ops.clamp(x * alpha + beta, 0, 1)


def _leaky_relu(x: Expr, alpha: Expr | float = 0.01) -> Expr:
    return ops.select(x * alpha, x, x < 0)


def _softplus(x: Expr) -> Expr:
    return ops.relu(x) + ops.log1p(ops.exp(-abs(x)))


def _softsign(x: Expr) -> Expr:
    return x / (abs(x) + 1)


def _thresholded_relu(x: Expr, alpha: float = 1.0) -> Expr:
    return ops.select(x, 0, x > alpha)


# Those that a recurrent or a fused operator may name in an attribute.
ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "elu": _elu,
    "hardsigmoid": _hard_sigmoid,
    "leakyrelu": _leaky_relu,
    "relu": ops.relu,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha,
    "sigmoid": ops.sigmoid,
    "softplus": _softplus,
    "softsign": _softsign,
    "tanh": ops.tanh,
    "thresholdedrelu": _thresholded_relu,
}


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply(lambda x: ops.relu(x) + ops.minimum(ops.expm1(x / alpha) * alpha, 0), x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply(_elu, x, alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    formulas: dict[str, Callable[[Expr], Expr]] = {"none": ops.gelu_erf, "tanh": _gelu_tanh}
    return apply(chosen("approximate", approximate, formulas), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return apply(_hard_sigmoid, x, alpha, beta)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return apply(lambda x: _hard_sigmoid(x, 1 / 6, 0.5) * x, x)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return apply(_leaky_relu, x, alpha)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return apply(lambda x: ops.tanh(_softplus(x)) * x, x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return apply(_leaky_relu, x, slope)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681, gamma: float = 1.05070102214813) -> Tensor:
    return apply(lambda x: _elu(x, alpha) * gamma, x)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def formula(x: Expr) -> Expr:
        return ops.select(x + bias, ops.select(x - bias, 0, x > lambd), x < -lambd)

    return apply(formula, x if is_float(x.dtype) else x.astype(FLOAT64)).astype(x.dtype)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return apply(_softplus, x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return apply(_softsign, x)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply(lambda x: ops.sigmoid(x * alpha) * x, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply(_thresholded_relu, x, alpha)
