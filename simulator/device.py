"""A simulated device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from simulator.arena import Arena
from simulator.blas import one_thread
from simulator.errors import DeviceError
from simulator.target import find_target
from simulator.team import Team, configure_numpy


class Device:
    """One or more IPUs of a kind, and the host threads and memory that stand in for them."""

    def __init__(
        self, target: str = "mk2", ipus: int = 1, tiles_per_ipu: int | None = None, threads: int = 1
    ) -> None:
        if threads < 1:
            raise DeviceError(f"threads is {threads}, but must be 1 or more")
        self.target = find_target(target, ipus, tiles_per_ipu)
        self.threads = threads
        self.team = Team(threads)
        self.arena = Arena()
        self._turn = threading.RLock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the device to oneself, with one BLAS thread, and NaN as a value like any other."""
        with self._turn, one_thread(), np.errstate():
            configure_numpy()
            yield
