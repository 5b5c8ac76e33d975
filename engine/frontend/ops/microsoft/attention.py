"""onnxruntime's attention operators."""

from itertools import accumulate, pairwise
from typing import Any

from engine.frontend.attributes import forwards_attributes
from engine.frontend.ops.attention import (
    after,
    as_bias,
    attention_scores,
    by_head,
    capped,
    distances,
    join_heads,
    rotary_embedding,
    split_heads,
)
from engine.frontend.ops.indexing import tensor_scatter
from engine.frontend.ops.microsoft.fused import microsoft_operator, plus
from engine.frontend.ops.quantization import scaled_matmul
from engine.frontend.ops.reduce import softmax_over
from engine.frontend.registry import Known
from engine.frontend.tensor import Tensor, apply, concatenate, iota
from simulator.expr import operations as ops
from simulator.ir.dtypes import INT64
from simulator.ir.errors import DeviceError


def _visible(mask: Tensor, scores: Tensor) -> Tensor:
    """A mask is flags, or else for each row where its keys end, and perhaps where they start."""
    batch, _, queries, keys = scores.shape
    if mask.shape in ((batch, keys), (batch, queries, keys)):
        return mask.reshape((batch, *[1] * (4 - mask.ndim), *mask.shape[1:])) > 0
    at, bounds = iota(mask.trace, keys), mask.astype(INT64)
    if mask.shape in ((batch,), (batch, 1)):
        return at < bounds.along(0, 4)
    if mask.shape == (2 * batch,):
        ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, batch, None)
        return apply(ops.logical_and, at < ends.along(0, 4), at >= starts.along(0, 4))
    raise DeviceError(f"a mask of {list(mask.shape)} does not suit scores of {list(scores.shape)}")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> Tensor:
    scores = plus(attention_scores(q, k, scale), bias and bias.widened())
    if mask is not None:
        scores = scores + as_bias(_visible(mask, scores), scores, mask_filter_value)
    if unidirectional:
        scores = scores + as_bias(distances(scores, k.shape[2] - q.shape[2]) <= 0, scores)
    return join_heads(by_head(softmax_over(scores, [-1]), v)).astype(q.dtype)


def _thirds(x: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    bounds = accumulate(sizes or (x.shape[-1] // 3,) * 3, initial=0)
    return [x.slice(-1, start, stop) for start, stop in pairwise(bounds)]


def _self_attention(
    packed: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The keys and values of the past, and of the present, are stacked in one tensor."""
    q, k, v = (split_heads(x, num_heads) for x in _thirds(packed, qkv_hidden_sizes))
    if past is not None:
        k, v = (after(past.slice(0, at, at + 1).without([0]), x) for at, x in enumerate((k, v)))
    y = _attend(q, k, v, mask, bias, **attributes)
    if len(y.trace.node.outputs) == 1:
        return (y,)
    return y, concatenate([x.reshape((1, *x.shape)) for x in (k, v)], 0)


@microsoft_operator("Attention")
@forwards_attributes(_self_attention, _attend)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _self_attention(plus(x @ weights, bias), mask, past, attention_bias, **attributes)


@microsoft_operator("QAttention")
@forwards_attributes(_self_attention, _attend)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    packed = scaled_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero)
    return _self_attention(packed.astype(bias.dtype) + bias, mask, past, None, **attributes)


@microsoft_operator("MultiHeadAttention")
@forwards_attributes(_attend)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    def unpacked(x: Tensor) -> list[Tensor]:
        batch, length, heads, parts, size = x.shape
        shape = (batch, length, heads * size)
        return [x.slice(3, at, at + 1).reshape(shape) for at in range(parts)]

    parts = unpacked(q) if k is None else [q, *unpacked(k)] if v is None else [q, k, v]
    if bias is not None:  # keys and values that come as heads have had theirs added
        hidden = parts[0].shape[2]
        biases = _thirds(bias, (hidden, hidden, bias.size - 2 * hidden))
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, biases, strict=True)]
    q, k, v = (split_heads(x, num_heads) for x in parts)
    k, v = after(past_key, k), after(past_value, v)
    return _attend(q, k, v, mask, attention_bias, **attributes), k, v


@microsoft_operator("GroupQueryAttention")
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Known,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's new keys and values go into the cache where its own past ends."""
    (batch, length, hidden), total = q.shape, total_length.item()
    if k is None or v is None:
        size = hidden // (num_heads + 2 * kv_num_heads)
        q, k, v = _thirds(q, (num_heads * size, kv_num_heads * size, kv_num_heads * size))
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    starts = apply(ops.relu, last_positions.astype(INT64).reshape([batch]) + (1 - length))
    if do_rotary:
        if cos is None or sin is None:
            raise DeviceError("do_rotary needs the tables of cosines and sines")
        positions = starts.along(0, 2) + iota(q.trace, length)
        turning = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[1]}
        q, k = (rotary_embedding(x, cos, sin, positions, **turning) for x in (q, k))

    def cached(past: Tensor | None, new: Tensor) -> Tensor:
        room = max(0, total - (past.shape[2] if past else 0))
        cache = after(past, new.zero().broadcast_to((*new.shape[:2], room, new.shape[3])))
        return tensor_scatter(cache, new, starts)

    k, v = cached(past_key, k), cached(past_value, v)
    scores = capped(attention_scores(q, k.slice(2, 0, total), scale), softcap)
    ahead = distances(scores, starts.along(0, 4))
    bias = as_bias(ahead <= 0, scores)
    if local_window_size > 0:
        bias = bias + as_bias(ahead > -local_window_size, scores)
    y = by_head(softmax_over(scores + bias, [-1]), v.slice(2, 0, total))
    return join_heads(y).astype(q.dtype), k, v


@microsoft_operator("RotaryEmbedding")
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """One position stands for a run that starts there. onnxruntime ignores `scale` too."""
    if positions.ndim < 2:
        positions = positions.reshape((1, 1)) + iota(x.trace, x.shape[-2])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
