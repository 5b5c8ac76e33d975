"""Gives an output the element type that its model declares, which the metadata promises.

The two differ where an exporter has its own idea of an operator: skl2onnx declares float64 for
trees whose scores ONNX makes float32.
"""

from typing import Any

import numpy as np

from engine.frontend.tensor import Tensor, emit
from simulator.ir.dtypes import Array, DType, is_float
from simulator.ir.errors import DeviceError
from simulator.primitives.host import HostMap


def as_declared(result: Any, dtype: DType | None) -> Any:
    """Of a traced result, or of one that the host has computed."""
    if dtype is None:
        return result
    if isinstance(result, list):
        return [as_declared(item, dtype) for item in result]
    if not isinstance(result, Tensor | np.ndarray) or result.dtype == dtype:
        return result
    if {result.dtype.kind, dtype.kind} & set("Oc"):  # strings and complex numbers
        raise DeviceError(f"it gives {result.dtype} for an output of {dtype}; mend the declaration")
    if is_float(dtype) and is_float(result.dtype):
        return result.astype(dtype)
    if isinstance(result, Tensor):
        return emit(HostMap(_exactly, dtype, (dtype,)), result)
    return _exactly(result, dtype)


def _exactly(values: Array, dtype: DType) -> Array:
    converted = values.astype(dtype)
    if (changed := converted != values).any():
        raise DeviceError(
            f"its output is declared {dtype}, which cannot hold {values[changed][0]}; "
            f"declare it {values.dtype}"
        )
    return converted
