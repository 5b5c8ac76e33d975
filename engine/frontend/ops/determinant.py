"""The determinant, which is left to the host."""

import numpy as np

from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor, emit
from simulator.ir.errors import DeviceError
from simulator.primitives.host import HostMap


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise DeviceError(f"expected square matrices, got {list(x.shape)}")
    return emit(HostMap(np.linalg.det, x.dtype, item_rank=2), x.as_float())
