"""Joining tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simulator.dtypes import Array
from simulator.errors import DeviceError
from simulator.primitive import Kernel, Primitive
from simulator.primitives.map import memory_order_of
from simulator.program import Node, TensorType, Value
from simulator.rows import Labels, compact, spread
from simulator.work import Rearrangement, Work
from simulator.workspace import Workspace


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        axis, first = self.axis, inputs[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in inputs:
            if (x.ndim, x.dtype) != (first.ndim, first.dtype) or (
                (x.shape[:axis], x.shape[axis + 1 :]) != (before, after)
            ):
                raise DeviceError(f"cannot join {first.type} and {x.type} along axis {axis}")
        return [TensorType((*before, sum([x.shape[axis] for x in inputs]), *after), first.dtype)]

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.concatenate(inputs, self.axis)]

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], space: Workspace) -> Kernel:
        return lambda *arrays: np.concatenate(arrays[:-1], self.axis, arrays[-1])

    def work(self, node: Node) -> list[Work]:
        return [Rearrangement(node.outputs[0].nbytes)]

    def rows(self, node: Node, labels: Sequence[Labels]) -> list[Labels]:
        varying = {axis for own in labels for axis, n in enumerate(own.shape) if n != 1}
        parts = zip(labels, node.inputs, strict=True)
        whole = [spread(own, x.shape, varying | {self.axis}) for own, x in parts]
        return [compact(np.concatenate(whole, self.axis))]

    def memory_order(self, node: Node, inputs: Sequence[Array]) -> Sequence[int] | None:
        largest = max(inputs, key=lambda array: array.size)
        return memory_order_of(largest) if all(largest.strides) else None
