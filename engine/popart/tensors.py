"""The types of tensors, under PopART's names."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from engine.errors import InvalidOption
from engine.popart.enums import DataType
from simulator.ir.dtypes import Array


def type_code(dataType: Any) -> int:
    """ONNX's number for a type. PopART's names come before numpy's: "float" is 32 bits wide."""
    name = dataType.name if isinstance(dataType, DataType) else dataType
    if isinstance(name, str) and name.upper() in DataType.__members__:
        return TensorProto.DataType.Value(name.upper())
    try:
        return helper.np_dtype_to_tensor_dtype(np.dtype(name))
    except (TypeError, ValueError) as fault:
        known = ", ".join(DataType.__members__)
        raise InvalidOption(
            f"unknown type {name!r}; use a numpy dtype or one of {known}"
        ) from fault


class TensorInfo:
    """Of a type and a shape, or of an array."""

    def __init__(self, dataType: Any | Array, shape: Iterable[int] | None = None) -> None:
        if shape is None:
            if not isinstance(dataType, np.ndarray):
                raise InvalidOption(f"a tensor of {dataType!r} needs a shape")
            dataType, shape = dataType.dtype, dataType.shape
        self._code = type_code(dataType)
        self._shape = [int(extent) for extent in shape]

    def data_type(self) -> str:
        return TensorProto.DataType.Name(self._code)

    def data_type_lcase(self) -> str:
        return helper.tensor_dtype_to_np_dtype(self._code).name

    def shape(self) -> list[int]:
        return list(self._shape)

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * helper.tensor_dtype_to_np_dtype(self._code).itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self._shape})"


class InputShapeInfo:
    """The shapes of inputs that a model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        self._infos[id] = info

    def has(self, id: str) -> bool:
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        return self._infos[id]
