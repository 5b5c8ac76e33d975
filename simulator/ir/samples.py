"""Sample labels: for each element of a tensor, which sample of the batch it was computed from.

Labels are an integer array of the tensor's rank, with extent 1 along every axis where they do
not vary. SHARED labels an element that no sample has touched, such as a weight. A primitive that
would compute one element from two samples raises SamplesMix.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from simulator.ir.dtypes import Array, Shape

Labels: TypeAlias = Array
LABEL_TYPE = np.dtype(np.int16)
SHARED = -1


class SamplesMix(Exception):
    """The samples of a batch do not, or might not, stay apart."""


def shared(rank: int) -> Labels:
    return np.full((1,) * rank, SHARED, LABEL_TYPE)


def combined(*operands: Labels) -> Labels:
    """The labels of elements that are each computed from one element of every operand."""
    result = operands[0]
    for other in operands[1:]:
        if ((result != other) & (result != SHARED) & (other != SHARED)).any():
            raise SamplesMix("it combines elements of different samples")
        result = np.maximum(result, other)
    return result


def reduced(labels: Labels, axes: Iterable[int]) -> Labels:
    """The labels of elements that are each computed from everything along `axes`."""
    result: Labels = labels.max(axis=tuple(axes), keepdims=True, initial=SHARED)
    if ((labels != result) & (labels != SHARED)).any():
        raise SamplesMix("it works across the batch axis")
    return result


def spread(labels: Labels, shape: Shape, axes: Iterable[int]) -> Labels:
    """The same labels, at the tensor's full extent along `axes`."""
    extents = list(labels.shape)
    for axis in axes:
        extents[axis] = shape[axis]
    return np.broadcast_to(labels, extents)


def compact(labels: Labels) -> Labels:
    """The same labels, with extent 1 along every axis where they do not vary."""
    for axis in range(labels.ndim):
        if labels.shape[axis] > 1 and (labels == (first := labels.take([0], axis))).all():
            labels = first
    return labels
