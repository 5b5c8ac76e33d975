"""The record of one run, which may have served several requests."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

Tensors = Mapping[str, NDArray[Any]]


class Execution(NamedTuple):
    outputs: list[Tensors]  # for each request, in order
    cycles: int
    seconds: float
    merge_ns: int
    run_ns: int
    split_ns: int
