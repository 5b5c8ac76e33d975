"""Matrix products."""

from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 1:
        product = matmul(a.reshape((1, a.size)), b)
        return product.reshape(product.shape[:-2] + product.shape[-1:] if b.ndim > 1 else ())
    if b.ndim == 1:
        return (a @ b.reshape((b.size, 1))).reshape(a.shape[:-1])
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.swapaxes(0, 1) if transA else a) @ (b.swapaxes(0, 1) if transB else b)
    if alpha != 1:
        product = product * alpha
    if c is None or beta == 0:
        return product
    return product + (c if beta == 1 else c * beta)
