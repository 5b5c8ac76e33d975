"""Reading and writing scattered points of a tensor. Negative indices count from the end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simulator.dtypes import Array, Shape, is_integer
from simulator.errors import DeviceError
from simulator.primitive import Primitive
from simulator.primitives.gather import check_indices
from simulator.primitives.reduce import UFUNCS, Combiner
from simulator.program import Node, TensorType, Value
from simulator.rows import Labels, RowsMix, combined, reduced
from simulator.work import Rearrangement, Work

Key = tuple[Array, ...]  # what numpy indexes by


@dataclass(frozen=True)
class AlongAxis:
    """Each index gives one coordinate of a point. Its own position gives the others."""

    axis: int

    def selected(self, data: Shape, indices: Shape) -> Shape | None:
        fits = len(data) == len(indices) and all(
            indices[axis] <= data[axis] for axis in range(len(data)) if axis != self.axis
        )
        return indices if fits else None

    def key(self, data: Shape, indices: Array) -> Key:
        check_indices(indices, data[self.axis])
        own = np.indices(indices.shape, sparse=True)
        return (*own[: self.axis], indices, *own[self.axis + 1 :])

    def reachable(self, data: Labels, indices: Labels, shape: Shape) -> Labels:
        """The labels of the points, whatever values the indices, of `shape`, may have."""
        return combined(reduced(data, [self.axis])[tuple(map(slice, shape))], indices)


@dataclass(frozen=True)
class ByCoordinates:
    """The last axis of the indices lists coordinates, which follow the shared `batch_axes`."""

    batch_axes: int = 0

    def selected(self, data: Shape, indices: Shape) -> Shape | None:
        batch = self.batch_axes
        fits = 0 <= batch < len(indices) and 0 < indices[-1] <= len(data) - batch
        if not fits or data[:batch] != indices[:batch]:
            return None
        return indices[:-1] + data[batch + indices[-1] :]

    def key(self, data: Shape, indices: Array) -> Key:
        coordinates = [indices[..., at] for at in range(indices.shape[-1])]
        for coordinate, extent in zip(coordinates, data[self.batch_axes :], strict=False):
            check_indices(coordinate, extent)
        return (*np.indices(indices.shape[:-1], sparse=True)[: self.batch_axes], *coordinates)

    def reachable(self, data: Labels, indices: Labels, shape: Shape) -> Labels:
        batch, end = self.batch_axes, self.batch_axes + shape[-1]
        before, after = data.shape[:batch], data.shape[end:]
        between = (1,) * (len(shape) - 1 - batch)
        source = reduced(data, range(batch, end)).reshape(before + between + after)
        chooser = reduced(indices, [-1]).reshape(indices.shape[:-1] + (1,) * len(after))
        return combined(source, chooser)


Addressing = AlongAxis | ByCoordinates


def _selected(addressing: Addressing, data: Value, indices: Value) -> TensorType:
    shape = addressing.selected(data.shape, indices.shape)
    if shape is None or not is_integer(indices.dtype):
        raise DeviceError(f"cannot index {data.type} by {indices.type}")
    return TensorType(shape, data.dtype)


@dataclass(frozen=True)
class Pick(Primitive):
    addressing: Addressing

    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        return [_selected(self.addressing, *inputs)]

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        data, indices = inputs
        return [data[(*self.addressing.key(data.shape, indices), ...)]]

    def work(self, node: Node) -> list[Work]:
        return [Rearrangement(node.outputs[0].nbytes)]

    def rows(self, node: Node, labels: Sequence[Labels]) -> list[Labels]:
        data, indices = labels
        return [self.addressing.reachable(data, indices, node.inputs[1].shape)]


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of the data, with updates written to the points, or combined with them."""

    addressing: Addressing
    combiner: Combiner | None = None

    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        data, indices, updates = inputs
        if updates.type != (expected := _selected(self.addressing, data, indices)):
            raise DeviceError(f"the updates must be {expected}, got {updates.type}")
        return [data.type]

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        data, indices, updates = inputs
        result, key = data.copy(), self.addressing.key(data.shape, indices)
        if self.combiner is None:
            result[(*key, ...)] = updates
        else:
            UFUNCS[self.combiner].at(result, key, updates)
        return [result]

    def work(self, node: Node) -> list[Work]:
        return [Rearrangement(node.inputs[0].nbytes), Rearrangement(node.inputs[2].nbytes)]

    def rows(self, node: Node, labels: Sequence[Labels]) -> list[Labels]:
        data, indices, _ = node.inputs
        if isinstance(self.addressing, AlongAxis):
            axis = self.addressing.axis
            if all(n == indices.shape[at] for at, n in enumerate(data.shape) if at != axis):
                return [combined(*(reduced(own, [axis]) for own in labels))]
        raise RowsMix("its indices could write to any row")
