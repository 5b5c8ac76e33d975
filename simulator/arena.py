"""The host memory that a device's runs work in. Runs take turns, so they all share it."""

import mmap
from bisect import insort
from contextlib import suppress
from math import prod
from typing import Protocol
from weakref import WeakSet

import numpy as np

from simulator.dtypes import Array, DType, Shape

ALIGNMENT = 64
FIRST_BYTES = 64 << 20  # address space only: a page costs nothing until it is touched


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """Like `np.empty`, but no vector that is loaded from it straddles two cache lines."""
    memory = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


class ArenaFull(Exception):
    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


class Tenant(Protocol):
    def unbind(self) -> None:
        """Let go of every view of the arena."""


class Arena:
    def __init__(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)
        self.tenants: WeakSet[Tenant] = WeakSet()

    def release(self) -> None:
        """Give the pages back. Each tenant binds again when it next runs."""
        for tenant in self.tenants:
            tenant.unbind()
        self.tenants.clear()
        self.memory = np.empty(0, np.uint8)

    def grow(self, needed_bytes: int) -> None:
        self.release()
        pages = mmap.mmap(-1, max(FIRST_BYTES, needed_bytes * 5 // 4), flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # not every system has huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.memory = np.frombuffer(pages, np.uint8)


class Allocator:
    """Hands out byte ranges, the tightest gap first, so that a run reuses memory that is warm."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.peak_bytes = 0
        self._taken: list[tuple[int, int]] = []  # (start, stop), in order

    def take(self, nbytes: int) -> tuple[int, int]:
        size = max(1, -(-nbytes // ALIGNMENT)) * ALIGNMENT
        best, best_gap, end = None, self.capacity_bytes + 1, 0
        for start, stop in self._taken:
            if size <= start - end < best_gap:
                best, best_gap = end, start - end
            end = stop
        start = end if best is None else best
        if start + size > self.capacity_bytes:
            raise ArenaFull(start + size)
        self.peak_bytes = max(self.peak_bytes, start + size)
        insort(self._taken, (start, start + size))
        return start, start + size

    def give_back(self, span: tuple[int, int]) -> None:
        self._taken.remove(span)
