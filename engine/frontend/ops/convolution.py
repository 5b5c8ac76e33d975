"""Convolution, forward and transposed."""

from math import prod

from engine.frontend.parameters import KnownInts
from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, emit
from simulator.ir.dtypes import Shape
from simulator.ir.errors import DeviceError
from simulator.ir.window import Window, channels_last
from simulator.primitives.contraction import Convolution
from simulator.primitives.overlap import OverlapAdd

Ints = tuple[int, ...]
AUTO_PADS = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def window(
    spatial: Shape, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str = "NOTSET"
) -> Window:
    """The window that ONNX's attributes describe."""
    rank = len(spatial)
    pads = pads if pads and auto_pad in ("NOTSET", "") else (0, 0) * rank
    found = Window(size, strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:])
    found.check(spatial)
    if not chosen("auto_pad", auto_pad, AUTO_PADS):
        return found
    axes = zip(spatial, found.spans, found.strides, strict=True)
    totals = [max(0, span - (n - 1) % stride - 1) for n, span, stride in axes]
    return _padded_by(found, totals, auto_pad)


def _padded_by(window: Window, totals: list[int], auto_pad: str) -> Window:
    halves = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    before, after = halves if auto_pad == "SAME_UPPER" else halves[::-1]
    return window._replace(pads_before=before, pads_after=after)


def biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.along(1, y.ndim)


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    geometry = window(x.shape[2:], kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    return biased(emit(Convolution(geometry, group), x, w), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """A pointwise convolution turns each pixel into a window, and the windows are summed."""
    geometry = window(x.shape[2:], kernel_shape or w.shape[2:], strides, dilations, pads, auto_pad)
    if w.extent(0) != x.shape[1] or group < 1 or w.shape[0] % group or geometry.size != w.shape[2:]:
        raise DeviceError(
            f"cannot convolve {list(x.shape)} with transposed weights {list(w.shape)}, "
            f"a window of {list(geometry.size)} and {group} groups"
        )
    places = x.shape[2:]
    full = covered(geometry, places, output_padding)
    if AUTO_PADS[auto_pad] and not output_shape:
        output_shape = tuple(n * step for n, step in zip(places, geometry.strides, strict=True))
    if spatial := output_shape[-len(places) :]:
        if len(spatial) < len(places):
            raise DeviceError(f"output_shape {list(spatial)} lacks some of {len(places)} axes")
        totals = [max(0, n - wanted) for n, wanted in zip(full, spatial, strict=True)]
        geometry = _padded_by(geometry, totals, auto_pad)
    else:
        spatial = cropped(geometry, full)
    y = emit(OverlapAdd(geometry, spatial), _windows(x, w, group).widened())
    return biased(y.astype(x.dtype), bias)


def _windows(x: Tensor, w: Tensor, groups: int) -> Tensor:
    """[batch, filters, *taps, *places]: what each pixel adds to the pixels around it."""
    batch, channels, *places = x.shape
    depth, filters, taps = channels // groups, w.shape[1], prod(w.shape[2:])
    stacked = w.reshape((groups, depth, filters, taps))
    if depth == 1:  # there is nothing to sum
        pixels = x.transpose(channels_last(x.ndim)).reshape((batch, 1, prod(places), groups, 1))
        windows = (pixels * stacked.transpose((3, 1, 0, 2))).transpose((0, 3, 4, 1, 2))
    else:
        shape = (groups * taps * filters, depth, *[1] * len(places))
        windows = conv(x, stacked.transpose((0, 3, 2, 1)).reshape(shape), group=groups)
        windows = windows.reshape((batch, groups, taps, filters, *places)).swapaxes(2, 3)
    return windows.reshape((batch, groups * filters, *w.shape[2:], *places))


def covered(window: Window, places: Shape, extra: Shape = ()) -> Shape:
    """The extents that a window covers from so many places, padding included."""
    if extra and len(extra) != len(places):
        raise DeviceError(f"output_padding {list(extra)} does not suit {len(places)} spatial axes")
    axes = zip(places, window.strides, window.spans, extra or (0,) * len(places), strict=True)
    return tuple((n - 1) * stride + span + more for n, stride, span, more in axes)


def cropped(window: Window, padded: Shape) -> Shape:
    axes = zip(padded, window.pads_before, window.pads_after, strict=True)
    return tuple(n - before - after for n, before, after in axes)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image: KnownInts,
    block: KnownInts,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    geometry = window(image, block, strides, dilations, pads)
    shape = (x.extent(0), x.extent(1) // prod(block), *block, *geometry.positions(image))
    return emit(OverlapAdd(geometry, image), x.reshape(shape))
