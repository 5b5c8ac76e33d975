"""Brings a model's weights into memory that is mapped from files.

A kernel often wants its own arrangement of a weight. Once that is made, the pages of the original
are given back, so that a model costs its size once and not twice.
"""

import mmap
import tempfile
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from engine.errors import InvalidModel
from simulator.constant import SMALL_BYTES, Constant
from simulator.dtypes import Array
from simulator.program import TensorType


def load_weights(tensors: Sequence[TensorProto], folder: Path | None) -> list[Constant]:
    """`folder` is where external data lies, if the model came from a file."""
    constants: dict[int, Constant] = {}
    spilled: dict[int, tuple[int, TensorType]] = {}
    files: dict[str, mmap.mmap] = {}
    with tempfile.TemporaryFile() as spill:
        for at, tensor in enumerate(tensors):
            if tensor.data_location == TensorProto.EXTERNAL:
                constants[at] = _external(tensor, folder, files)
                continue
            array = read_tensor(tensor)
            if array.nbytes <= SMALL_BYTES or array.dtype.hasobject:
                constants[at] = Constant.of(array)
                continue
            offset = spill.seek(-spill.tell() % mmap.PAGESIZE, 1)
            spill.write(array.reshape(-1).view(np.uint8).data)
            spilled[at] = offset, TensorType(array.shape, array.dtype)
        if spilled:
            spill.flush()
            pages = mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ)
            constants |= {at: _mapped(pages, *place) for at, place in spilled.items()}
    return [constants[at] for at in range(len(tensors))]


def read_tensor(tensor: TensorProto) -> Array:
    """The values of a tensor that is stored in the model itself."""
    if tensor.data_location == TensorProto.EXTERNAL:
        raise InvalidModel(f"tensor {tensor.name!r} is an attribute, and cannot be external data")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as fault:
        raise InvalidModel(
            f"the data of tensor {tensor.name!r} does not suit its shape {list(tensor.dims)} "
            f"and type: {fault}"
        ) from fault


def _external(tensor: TensorProto, folder: Path | None, files: dict[str, mmap.mmap]) -> Constant:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    if location not in files:
        path = None if folder is None else (folder / location).resolve()
        if not (path and folder and path.is_relative_to(folder.resolve()) and path.is_file()):
            raise InvalidModel(
                f"tensor {tensor.name!r} is stored in the file {location!r}, which is missing; "
                "send it with the model"
            )
        with path.open("rb") as file:
            files[location] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    type = TensorType(tuple(tensor.dims), helper.tensor_dtype_to_np_dtype(tensor.data_type))
    return _mapped(files[location], int(fields.get("offset", 0)), type)


def _mapped(pages: mmap.mmap, offset: int, type: TensorType) -> Constant:
    array = np.frombuffer(pages, type.dtype, prod(type.shape), offset).reshape(type.shape)
    constant = Constant.of(array)
    if type.nbytes > SMALL_BYTES:
        start = offset - offset % mmap.PAGESIZE
        length = offset + type.nbytes - start
        constant.page_out = partial(pages.madvise, mmap.MADV_DONTNEED, start, length)
    return constant
