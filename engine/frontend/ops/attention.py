"""Attention and rotary embeddings. Heads are laid out [batch, heads, sequence, size]."""

from functools import reduce
from math import inf

from engine.frontend.ops.reduce import softmax_over
from engine.frontend.registry import check_positive, chosen, element_type, operator
from engine.frontend.tensor import Tensor, apply, concatenate, emit, iota
from simulator.expr import operations as ops
from simulator.ir.dtypes import BOOL, FLOAT64, is_float
from simulator.ir.errors import DeviceError
from simulator.primitives.join import Pad


def split_heads(x: Tensor, heads: int) -> Tensor:
    if x.ndim == 4:
        return x
    batch, length, hidden = x.shape_of_rank(3)
    if heads < 1 or hidden % heads:
        raise DeviceError(f"cannot split {list(x.shape)} into {heads} heads")
    return x.reshape((batch, length, heads, hidden // heads)).swapaxes(1, 2)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape((batch, length, heads * size))


def after(past: Tensor | None, x: Tensor) -> Tensor:
    return x if past is None else concatenate([past, x], 2)


def by_head(a: Tensor, b: Tensor) -> Tensor:
    """A product in which neighbouring heads of `a` share one of `b`, which is not repeated."""
    batch, heads, length, size = a.shape_of_rank(4)
    if not b.shape[1] or heads % b.shape[1]:
        raise DeviceError(f"{heads} query heads cannot share {b.shape[1]} key and value heads")
    grouped = a.reshape((batch, b.shape[1], heads // b.shape[1] * length, size))
    return (grouped @ b.widened()).reshape((batch, heads, length, b.shape[3]))


def attention_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    if not is_float(q.dtype):
        raise DeviceError(f"attention needs floats, got {q.dtype}")
    check_positive(head_size=q.shape[3])
    return by_head(q.widened() * (scale or q.shape[3] ** -0.5), k.swapaxes(2, 3))


def capped(scores: Tensor, softcap: float) -> Tensor:
    return apply(lambda x: ops.tanh(x / softcap) * softcap, scores) if softcap else scores


def as_bias(allowed: Tensor, scores: Tensor, penalty: float = -inf) -> Tensor:
    return apply(ops.select, scores.zero(), scores.like(penalty), allowed)


def blanked(x: Tensor, used: Tensor) -> Tensor:
    """Zero where it is not used. A weight of 0 or a bias of -inf would let NaN through."""
    return apply(ops.select, x, x.zero(), used)


def distances(scores: Tensor, offset: Tensor | int) -> Tensor:
    """How far each key lies ahead of each query, when the first query is at `offset`."""
    queries, keys = (iota(scores.trace, scores.shape[axis]).along(axis, 4) for axis in (2, 3))
    return keys - (queries + offset)


@operator("Attention", since=23)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
) -> tuple[Tensor, ...]:
    k = after(past_key, split_heads(k, kv_num_heads))
    v = after(past_value, split_heads(v, kv_num_heads))
    raw = attention_scores(split_heads(q, q_num_heads), k, scale)
    scores = limited = capped(raw, softcap)

    allowed = []
    offset: Tensor | int = 0 if past_key is None else past_key.shape[2]
    if key_counts is not None:
        allowed.append(iota(q.trace, k.shape[2]) < key_counts.along(0, 4))
        offset = offset if past_key else key_counts.along(0, 4) - scores.shape[2]
    if is_causal or right_window_size >= 0:
        allowed.append(distances(scores, offset) <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(distances(scores, offset) >= -left_window_size)
    biases = [as_bias(condition, scores) for condition in allowed]
    if mask is not None:
        biases.append(_mask_bias(mask, scores))

    softened, values, sighted = scores, v, None
    if biases:
        # A query that may see no key gives zeros. The bias, which is small, shows which those are.
        bias = reduce(Tensor.__add__, biases)
        sighted = apply(ops.not_equal, bias.reduce("max", [-1]), -inf)
        is_cache = key_counts is not None or k.shape[2] > scores.shape[2]
        if is_cache and (used := _used_keys(bias)):
            scores, values = blanked(scores, used), blanked(v, used.swapaxes(2, 3))
        scores, softened = scores + bias, scores + apply(ops.select, bias, 0, sighted)
    if element_type(softmax_precision) == FLOAT64:
        softened = softened.astype(FLOAT64)
    weights = softmax_over(softened, [-1]).astype(scores.dtype)
    y = by_head(weights, values)
    if sighted is not None:
        y, weights = y * sighted.astype(y.dtype), weights * sighted.astype(y.dtype)
    segments = dict(enumerate([raw, limited, scores, weights]))
    shown = chosen("qk_matmul_output_mode", qk_matmul_output_mode, segments)
    return (y if q.ndim == 4 else join_heads(y)).astype(q.dtype), k, v, shown.astype(q.dtype)


def _used_keys(bias: Tensor) -> Tensor | None:
    """[batch, 1, 1, keys]: those that some query may see. None if all are known to be."""
    bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
    used = apply(ops.not_equal, bias.reduce("max", [1, 2]), -inf)
    known = used.trace.known(used)
    return None if known is not None and known.all() else used


def _mask_bias(mask: Tensor, scores: Tensor) -> Tensor:
    bias = as_bias(mask, scores) if mask.dtype == BOOL else mask.astype(scores.dtype)
    if (missing := scores.shape[3] - bias.extent(-1)) > 0:
        nothing = (0,) * bias.ndim
        return emit(Pad(nothing, (*nothing[1:], missing)), bias, bias.like(-inf))
    return bias


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    turned = rotary_embedding_dim or heads.shape[3]
    half, leading = turned // 2, heads.shape[:3]
    if positions is not None:
        cos, sin = cos.take(positions, 0), sin.take(positions, 0)
    if (
        turned % 2
        or not 0 < turned <= heads.shape[3]
        or {cos.shape[2:], sin.shape[2:]} != {(half,)}
    ):
        raise DeviceError(
            f"cannot turn {turned} of a head's {heads.shape[3]} numbers, in pairs, "
            f"by cosines of {list(cos.shape)} and sines of {list(sin.shape)}"
        )
    cos, sin = (table.reshape((table.shape[0], 1, table.shape[1], half)) for table in (cos, sin))
    if interleaved:
        real, imaginary = heads.slice(3, 0, turned, 2), heads.slice(3, 1, turned, 2)
    else:
        real, imaginary = heads.slice(3, 0, half), heads.slice(3, half, turned)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        pairs = concatenate([part.reshape((*leading, half, 1)) for part in parts], 4)
        parts = [pairs.reshape((*leading, turned))]
    y = concatenate([*parts, heads.slice(3, turned, None)], 3)
    return y if x.ndim == 4 else join_heads(y)
