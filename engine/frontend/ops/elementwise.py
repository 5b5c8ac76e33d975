"""Arithmetic, comparison and logic."""

from collections.abc import Callable

from onnx import helper

from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor, apply
from simulator.expr import operations as ops
from simulator.expr.tree import Expr

UNARY = {"Erf": ops.erf, "Relu": ops.relu, "Sqrt": ops.sqrt, "Tanh": ops.tanh, "Exp": ops.exp}
BINARY = {"Add": ops.add, "Div": ops.divide, "Mul": ops.multiply, "Sub": ops.subtract}
SMALL_POWERS: dict[float, Callable[[Expr], Expr]] = {2: ops.square, 3: lambda x: ops.square(x) * x}


def _unary(operation: ops.Operation) -> Callable[[Tensor], Tensor]:
    return lambda x: apply(operation, x)


def _binary(operation: ops.Operation) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: apply(operation, a, b)


for _name, _operation in UNARY.items():
    operator(_name)(_unary(_operation))
for _name, _operation in BINARY.items():
    operator(_name)(_binary(_operation))


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    scalar = y.constant if y.size == 1 and y.ndim <= x.ndim else None
    if scalar and (formula := SMALL_POWERS.get(scalar.array.item())):
        return apply(formula, x)
    return apply(ops.power, x, y.astype(x.dtype))


@operator("Cast")
def cast(x: Tensor, *, to: int) -> Tensor:
    return x.astype(helper.tensor_dtype_to_np_dtype(to))
