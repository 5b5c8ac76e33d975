"""Element types: numpy's own, ml_dtypes' narrow ones, and `object` for strings."""

import re
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(bool)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)


@cache
def kind(dtype: DType) -> str:
    """numpy's kind letter, also for the types that numpy sees as opaque bytes."""
    for prefix, letter in (("float", "f"), ("bfloat", "f"), ("int", "i"), ("uint", "u")):
        if dtype.name.startswith(prefix):
            return letter
    return dtype.kind


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


def is_integer(dtype: DType) -> bool:
    return kind(dtype) in "iu"


@cache
def bit_width(dtype: DType) -> int:
    """Not always eight times `itemsize`: in memory, a narrower type still takes a whole byte."""
    named = re.search(r"\d+", dtype.name)
    return int(named[0]) if named else 8 * dtype.itemsize


@cache
def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: numpy is slow or silent on narrow ones."""
    if is_float(dtype) and dtype.itemsize < 4:
        return FLOAT32
    if is_integer(dtype) and dtype.kind not in "iu":
        return np.dtype(np.int8)
    return dtype
