"""Convolution and pooling."""

from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor, emit
from simulator.errors import DeviceError
from simulator.primitives.contraction import Convolution
from simulator.primitives.pool import Pool
from simulator.window import Window

Ints = tuple[int, ...]


def window(size: Ints, strides: Ints, dilations: Ints, pads: Ints) -> Window:
    rank = len(size)
    pads = pads or (0,) * 2 * rank
    return Window(size, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:])


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    geometry = window(kernel_shape or w.shape[2:], strides, dilations, pads)
    y = emit(Convolution(geometry, group), x, w)
    return y if bias is None else y + bias.along(1, y.ndim)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    if ceil_mode:
        raise DeviceError("ceil_mode is not supported")
    return emit(Pool("max", window(kernel_shape, strides, dilations, pads)), x)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.reduce("mean", range(2, x.ndim))
