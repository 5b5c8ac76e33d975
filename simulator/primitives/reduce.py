"""Reductions."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from simulator.dtypes import BOOL, Array, DType, is_float, kind, working_type
from simulator.errors import DeviceError
from simulator.primitive import Primitive
from simulator.program import Node, TensorType, Value
from simulator.rows import Labels, reduced
from simulator.work import Reduction, Work

Combiner = Literal["sum", "mean", "product", "max", "min"]
UFUNCS: dict[Combiner, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced axes stay, with extent 1. Narrow floats accumulate in float32."""

    combiner: Combiner
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        [x] = inputs
        if kind(x.dtype) not in "fiub":
            raise DeviceError(f"cannot take the {self.combiner} of {x.dtype}")
        shape = tuple([1 if axis in self.axes else n for axis, n in enumerate(x.shape)])
        return [TensorType(shape, x.dtype)]

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        dtype = working_type(x.dtype)
        start = identity(self.combiner, dtype)
        total = UFUNCS[self.combiner].reduce(x, self.axes, dtype, keepdims=True, initial=start)
        if self.combiner == "mean":
            total = total / prod(x.shape[axis] for axis in self.axes)
        return [np.asarray(total).astype(x.dtype, copy=False)]

    def work(self, node: Node) -> list[Work]:
        [x], [result] = node.inputs, node.outputs
        return [Reduction(result.size, x.size // max(1, result.size), x.dtype)]

    def rows(self, node: Node, labels: Sequence[Labels]) -> list[Labels]:
        return [reduced(labels[0], self.axes)]


def identity(combiner: Combiner, dtype: DType) -> Any:
    """What a reduction of nothing gives."""
    if combiner not in ("max", "min"):
        return int(combiner == "product")
    if dtype == BOOL:
        return combiner == "min"
    if is_float(dtype):
        return np.inf if combiner == "min" else -np.inf
    return np.iinfo(dtype).max if combiner == "min" else np.iinfo(dtype).min
