"""The geometry that convolution and pooling share."""

from typing import NamedTuple

import numpy as np

from simulator.ir.dtypes import Array, Shape
from simulator.ir.errors import DeviceError


class Window(NamedTuple):
    """A window that slides over the spatial axes of a [batch, channels, *spatial] tensor."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape
    pads_after: Shape

    def padded(self, spatial: Shape) -> Shape:
        return tuple(map(sum, zip(spatial, self.pads_before, self.pads_after, strict=True)))

    @property
    def spans(self) -> Shape:
        """From its first tap to its last, along each axis."""
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.size, self.dilations, strict=True))

    def check(self, spatial: Shape) -> None:
        if not spatial or any(len(field) != len(spatial) for field in self):
            raise DeviceError(f"{self} does not suit {len(spatial)} spatial axes")
        if min(self.size + self.strides + self.dilations) < 1:
            raise DeviceError(f"sizes, strides and dilations must be 1 or more, got {self}")

    def positions(self, spatial: Shape) -> Shape:
        """How many places the window takes along each axis."""
        self.check(spatial)
        if min(self.pads_before + self.pads_after) < 0:
            raise DeviceError(f"pads must be 0 or more, got {self}")
        axes = zip(self.padded(spatial), self.spans, self.strides, strict=True)
        counts = tuple((n - span) // stride + 1 for n, span, stride in axes)
        if min(counts) < 1:
            raise DeviceError(
                f"a window of {list(self.size)} does not fit in {list(self.padded(spatial))}"
            )
        return counts

    def coordinates(self, axis: int, count: int) -> Array:
        """[count, taps]: where each tap of each place falls along a spatial axis."""
        size, stride, gap, before, _ = (field[axis] for field in self)
        return np.arange(count)[:, None] * stride + np.arange(size) * gap - before

    def spread(self, axis: int, coordinates: Array) -> Array:
        """The same coordinates, shaped to broadcast over [*size, *places]."""
        rank = len(self.size)
        others = [other for other in range(2 * rank) if other % rank != axis]
        return np.expand_dims(coordinates.T, others)

    def reach(self, axis: int, extent: int, count: int) -> list[tuple[int, slice, slice]]:
        """Each tap that meets data along a spatial axis, what it meets, and from which places."""
        size, stride, gap, before, _ = (field[axis] for field in self)
        taps = []
        # Padding can make a window far longer than the data: most of its taps then meet nothing.
        earliest = max(0, (before - (count - 1) * stride) // gap)
        for tap in range(earliest, min(size, (extent - 1 + before) // gap + 1)):
            offset = tap * gap - before
            first = max(0, -(offset // stride))
            stop = min(count, (extent - 1 - offset) // stride + 1)
            if first < stop:
                met = slice(first * stride + offset, (stop - 1) * stride + offset + 1, stride)
                taps.append((tap, met, slice(first, stop)))
        return taps


def channels_last(rank: int) -> tuple[int, ...]:
    """The axes of a [batch, channels, *spatial] tensor in the order that the host keeps them."""
    return (0, *range(2, rank), 1)
