"""Samples are the slices of a request along the first axis of all its inputs."""

from engine.batching.execution import Tensors
from engine.signature import DYNAMIC, Signature


def has_open_first_axis(signature: Signature) -> bool:
    """Whether every input that a request must send takes any number of samples."""
    specs = [spec for spec in signature.inputs if not spec.optional]
    return bool(specs) and all(
        spec.is_tensor and (spec.shape is None or spec.shape[:1] == (DYNAMIC,)) for spec in specs
    )


def count_samples(tensors: Tensors) -> int | None:
    """None unless all have a first axis, of one length."""
    lengths = {len(tensor) if tensor.ndim else None for tensor in tensors.values()}
    return lengths.pop() if len(lengths) == 1 else None
