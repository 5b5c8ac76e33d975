"""Normalisations. A variance is always taken about the mean."""

from collections.abc import Sequence
from math import prod

from engine.frontend.registry import chosen, element_type, operator
from engine.frontend.tensor import Tensor, apply, emit
from simulator.expr import operations as ops
from simulator.ir.dtypes import FLOAT32
from simulator.ir.errors import DeviceError
from simulator.ir.window import Window
from simulator.primitives.pool import Pool

LARGEST_OFFSET = 256  # beyond this, x * scale - mean * scale would cancel too many digits


def _as_rows(x: Tensor, axis: int) -> Tensor:
    """Widened, with `axis` and those after it merged."""
    axis = x.axis(axis)
    return x.widened().reshape((*x.shape[:axis], prod(x.shape[axis:])))


def _inverse_rms(rows: Tensor, epsilon: float) -> Tensor:
    return apply(ops.variance_to_inv_std_dev, apply(ops.square, rows).reduce("mean", [-1]), epsilon)


def _affine(y: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = y * scale.astype(y.dtype)
    return y if bias is None else y + bias.astype(y.dtype)


def _statistic(rows: Tensor, x: Tensor, stash_type: int) -> Tensor:
    dtype = element_type(stash_type) if stash_type else FLOAT32  # 0 leaves it undefined
    return rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim)).astype(dtype)


def _channels(x: Tensor) -> int:
    if x.ndim < 2:
        raise DeviceError(f"expected [batch, channels, ...], got {list(x.shape)}")
    return x.shape[1]


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = _as_rows(x, axis)
    mean = rows.reduce("mean", [-1])
    centred = rows - mean
    inverse = _inverse_rms(centred, epsilon)
    y = _affine((centred * inverse).reshape(x.shape), scale, bias).astype(x.dtype)
    return y, _statistic(mean, x, stash_type), _statistic(inverse, x, stash_type)


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization")  # onnxruntime puts its own in the standard domain
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    rows = _as_rows(x, axis)
    inverse = _inverse_rms(rows, epsilon)
    y = _affine((rows * inverse).reshape(x.shape), scale, None).astype(scale.dtype)
    return y, _statistic(inverse, x, stash_type)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
) -> Tensor:
    channels = _channels(x)
    if num_groups < 1 or channels % num_groups:
        raise DeviceError(f"cannot split {channels} channels into {num_groups} groups")
    rows = x.widened().reshape((x.shape[0], num_groups, prod(x.shape[1:]) // num_groups))
    centred = rows - rows.reduce("mean", [-1])
    y = centred * _inverse_rms(centred, epsilon)
    if scale.size != num_groups:  # until opset 21 there was one scale for each group
        y = y.reshape(x.shape)
    y = _affine(y, scale.along(1, y.ndim), bias.along(1, y.ndim))
    return y.astype(x.dtype).reshape(x.shape)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, epsilon=epsilon, num_groups=_channels(x))


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Without `spatial` the statistics have more axes than the channels', and need nothing else."""
    wide = x.widened()

    def aligned(statistic: Tensor) -> Tensor:
        trailing = (1,) * (x.ndim - 1 - statistic.ndim)
        return statistic.astype(wide.dtype).reshape(statistic.shape + trailing)

    def updated(old: Tensor, new: Tensor) -> Tensor:
        blend = old.astype(wide.dtype) * momentum + new.reshape(old.shape) * (1 - momentum)
        return blend.astype(old.dtype)

    centre, spread, running = aligned(mean), aligned(variance), []
    if training_mode:
        others = [0, *range(2, x.ndim)]
        centre = wide.reduce("mean", others)
        spread = apply(ops.square, wide - centre).reduce("mean", others)
        running = [updated(mean, centre), updated(variance, spread)]
    factor = aligned(scale) / apply(ops.sqrt, spread + epsilon)
    if _is_small(offset := centre * factor):  # a scale and a shift fold into the layer before
        y = wide * factor + (aligned(bias) - offset)
    else:
        y = (wide - centre) * factor + aligned(bias)
    return y.astype(x.dtype), *running


def _is_small(offset: Tensor) -> bool:
    known = offset.trace.known(offset)
    return known is not None and bool((abs(known) <= LARGEST_OFFSET).all())


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """ONNX's own definition takes E[x²] - E[x]², which cancels."""
    wide, axes = x.widened(), axes or range(x.ndim)
    centred = wide - wide.reduce("mean", axes)
    deviation = apply(ops.sqrt, apply(ops.square, centred).reduce("mean", axes))
    return (centred / (deviation + epsilon)).astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = x.widened()
    total = apply(chosen("p", p, {1: ops.absolute, 2: ops.square}), wide).reduce("sum", [axis])
    return divided_unless_zero(wide, total if p == 1 else apply(ops.sqrt, total)).astype(x.dtype)


def divided_unless_zero(x: Tensor, norm: Tensor) -> Tensor:
    return x / apply(lambda norm: ops.select(1, norm, ops.equal(norm, 0)), norm)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    if size < 1:
        raise DeviceError(f"size must be 1 or more, got {size}")
    wide, channels = x.widened(), _channels(x)
    across_channels = Window((size,), (1,), (1,), ((size - 1) // 2,), (size // 2,))
    squares = (
        apply(ops.square, wide).reshape((x.shape[0], channels, prod(x.shape[2:]))).swapaxes(1, 2)
    )
    total = emit(Pool("sum", across_channels), squares).swapaxes(1, 2).reshape(x.shape)
    damping = apply(lambda total: ops.power(total * (alpha / size) + bias, -beta), total)
    return (wide * damping).astype(x.dtype)
