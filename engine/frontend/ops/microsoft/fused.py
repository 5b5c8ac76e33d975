"""Chains of standard operators under one name. Spelled out, they fuse like any others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from engine.frontend.attributes import forwards_attributes
from engine.frontend.ops.activations import ACTIVATIONS, gelu, swish
from engine.frontend.ops.convolution import conv
from engine.frontend.ops.linear import gemm, matmul, transposed
from engine.frontend.ops.normalization import layer_norm, rms_norm
from engine.frontend.registry import chosen, operator
from engine.frontend.tensor import Tensor, apply, iota
from simulator.expr import operations as ops
from simulator.ir.dtypes import INT32

microsoft_operator = partial(operator, domain="com.microsoft")


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@microsoft_operator("Gelu")
@microsoft_operator("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias))


@microsoft_operator("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(plus(x, bias), approximate="tanh")


@microsoft_operator("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@microsoft_operator("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x, bias) + skip
    return *layer_norm(total, gamma, beta, epsilon=epsilon), total


@microsoft_operator("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x, bias) + skip
    y, inverse = rms_norm(total, gamma, epsilon=epsilon)
    return y, inverse.zero().broadcast_to(inverse.shape), inverse, total


@microsoft_operator("EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    positions = positions or iota(tokens.trace, tokens.shape[1])
    total = word_table.take(tokens, 0) + position_table.take(positions, 0)
    if segments and segment_table:
        total = total + segment_table.take(segments, 0)
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], mask_lengths(tokens, mask), total


def mask_lengths(tokens: Tensor, mask: Tensor | None) -> Tensor:
    real = apply(ops.equal, mask or tokens.zero().broadcast_to(tokens.shape), 1)
    return real.astype(INT32).reduce("sum", [1], keepdims=False)


@microsoft_operator("FusedMatMul")
@microsoft_operator("TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_inside: int, turned: int) -> Tensor:
        return transposed(
            x.transpose([*range(1, x.ndim - 1), 0, -1]) if batch_inside else x, turned
        )

    y = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    formulas = ACTIVATIONS | {"clip": ops.clamp}
    return apply(chosen("activation", name.lower(), formulas), x, *parameters) if name else x


@microsoft_operator("FusedGemm")
@forwards_attributes(gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = [given for given in (activation_alpha, activation_beta) if given is not None]
    return _activated(gemm(a, b, c, **attributes), activation, parameters)


@microsoft_operator("FusedConv")
@forwards_attributes(conv)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    return _activated(plus(conv(x, w, bias, **attributes), residual), activation, activation_params)
