"""The geometry that convolution and pooling share."""

from typing import NamedTuple

from simulator.dtypes import Shape
from simulator.errors import DeviceError


class Window(NamedTuple):
    """A window that slides over the spatial axes of a [batch, channels, *spatial] tensor."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape
    pads_after: Shape

    def padded(self, spatial: Shape) -> Shape:
        return tuple(map(sum, zip(spatial, self.pads_before, self.pads_after, strict=True)))

    def positions(self, spatial: Shape) -> Shape:
        """How many places the window takes along each axis."""
        if not spatial or any(len(field) != len(spatial) for field in self):
            raise DeviceError(f"{self} does not suit {len(spatial)} spatial axes")
        if min(self.size + self.strides + self.dilations) < 1:
            raise DeviceError(f"sizes, strides and dilations must be 1 or more, got {self}")
        if min(self.pads_before + self.pads_after) < 0:
            raise DeviceError(f"pads must be 0 or more, got {self}")
        axes = zip(self.padded(spatial), self.size, self.strides, self.dilations, strict=True)
        counts = tuple((n - (size - 1) * gap - 1) // stride + 1 for n, size, stride, gap in axes)
        if min(counts) < 1:
            raise DeviceError(
                f"a window of {list(self.size)} does not fit in {list(self.padded(spatial))}"
            )
        return counts


def channels_last(rank: int) -> tuple[int, ...]:
    """The axes of a [batch, channels, *spatial] tensor in the order that the host keeps them."""
    return (0, *range(2, rank), 1)
