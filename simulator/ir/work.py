"""What a primitive asks of the chip, in terms that hold on any target. `chip` prices it."""

from dataclasses import dataclass
from typing import NamedTuple

from simulator.ir.dtypes import DType


class Elementwise(NamedTuple):
    """Independent work on each of `elements`, on the tiles that hold the result."""

    elements: int
    dtype: DType
    cycles_per_element: float  # of a tile, with all its workers busy


class Reduction(NamedTuple):
    """`results` values, each combined from `partials` others."""

    results: int
    partials: int
    dtype: DType


class Contraction(NamedTuple):
    """`groups` products of a [rows, depth] matrix and a [depth, columns] one.

    In a convolution, depth is input channels times `taps`, and neighbouring rows share inputs.
    """

    groups: int
    rows: int
    depth: int
    columns: int
    dtype: DType
    taps: int = 1
    repeats: int = 1  # one after another, as the steps of a recurrent layer are


class Rearrangement(NamedTuple):
    """Bytes that move between tiles with no arithmetic."""

    nbytes: int


@dataclass(frozen=True)  # as a tuple, it would equal a Rearrangement of as many bytes
class HostWork:
    """Work that an IPU leaves to its host. The operands cross the link and back."""

    nbytes: int


Work = Elementwise | Reduction | Contraction | Rearrangement | HostWork
