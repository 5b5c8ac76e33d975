"""Arrays as tritonclient wants them."""

from tritonclient.http import InferInput
from tritonclient.utils import np_to_triton_dtype


def tensors(arrays, binary=True):
    return [
        InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in arrays.items()
    ]
