"""The host threads that share one run's work. numpy lets go of the GIL inside its loops."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from simulator.dtypes import Array

# numpy copies a broadcast operand into a buffer, unless a row is about as long as the buffer.
BUFFER_ELEMENTS = 2048


def configure_numpy() -> None:
    """For this thread: NaN is a value like any other, and buffers fit in the first cache."""
    np.seterr(all="ignore")
    np.setbufsize(BUFFER_ELEMENTS)


class Team:
    """The caller is one of the `size` threads. The others start when they are first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._helpers = ThreadPoolExecutor(max(1, size - 1), "device", configure_numpy)

    def run(self, kernels: Sequence[Callable[..., object]], *arrays: Array) -> None:
        """Call the kernels at once. Whatever one of them raises, none is left running."""
        others = [self._helpers.submit(kernel, *arrays) for kernel in kernels[1:]]
        try:
            kernels[0](*arrays)
        finally:
            faults = [other.exception() for other in others]
        for fault in filter(None, faults):
            raise fault
