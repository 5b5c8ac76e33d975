"""Padding and cropping."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.frontend.parameters import KnownInts
from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply, emit, iota
from simulator.expr import operations as ops
from simulator.expr.tree import Expr
from simulator.ir.errors import DeviceError
from simulator.primitives.join import Pad

# Which of `last + 1` elements stands at a position that may lie outside them.
SOURCES: dict[str, Callable[[Expr, int], Expr] | None] = {
    "constant": None,
    "edge": lambda at, last: ops.clamp(at, 0, last),
    "reflect": lambda at, last: last - abs(ops.floor_remainder(at, max(1, 2 * last)) - last),
    "wrap": lambda at, last: ops.floor_remainder(at, last + 1),
}


@operator("Pad", since=11)
def pad(
    x: Tensor,
    pads: KnownInts,
    fill: Tensor | None = None,
    axes: KnownInts | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    padded = range(x.ndim) if axes is None else list(map(x.axis, axes))
    if len(pads) != 2 * len(padded):
        raise DeviceError(f"pads {list(pads)} must have two entries for each of {len(padded)} axes")
    widths = {axis: (pads[at], pads[len(padded) + at]) for at, axis in enumerate(padded)}
    before, after = [], []
    for axis in range(x.ndim):
        front, back = widths.get(axis, (0, 0))
        extent = front + x.shape[axis] + back
        if extent < 0:
            raise DeviceError(f"cannot crop {-front - back} from an axis of {x.shape[axis]}")
        if min(front, back) < 0:
            x = x.slice(axis, max(-front, 0), back if back < 0 else None)
        before.append(min(max(front, 0), extent))  # a crop can reach into the far side's padding
        after.append(extent - before[-1] - x.shape[axis])
    if (source := chosen("mode", mode, SOURCES)) is None:
        fill = x.zero() if fill is None or not fill.size else fill.reshape(())
        return emit(Pad(tuple(before), tuple(after)), x, fill)
    for axis, (front, extent, back) in enumerate(zip(before, x.shape, after, strict=True)):
        if front or back:
            if not extent:
                raise DeviceError(f"{mode} padding has nothing to repeat: axis {axis} is empty")
            positions = iota(x.trace, front + extent + back) - front
            x = x.take(apply(source, positions, extent - 1), axis)
    return x


@operator("Pad")
def pad_by_attribute(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(x, tuple(pads), x.like(np.array(value)), mode=mode)


@operator("CenterCropPad")
def center_crop_pad(x: Tensor, shape: KnownInts, *, axes: Sequence[int] = ()) -> Tensor:
    axes = axes or range(x.ndim)
    if len(shape) not in (1, len(axes)):
        raise DeviceError(f"shape {list(shape)} must have one entry for each of {len(axes)} axes")
    growth = np.subtract(shape, list(map(x.extent, axes)))
    before = np.sign(growth) * (abs(growth) // 2)
    return pad(x, (*before.tolist(), *(growth - before).tolist()), None, tuple(axes))
