"""The host memory that a device's runs work in. Runs take turns, so they all share it."""

import mmap
from bisect import bisect_left, insort
from contextlib import suppress
from math import prod
from typing import Protocol
from weakref import WeakSet

import numpy as np

from simulator.ir.dtypes import Array, DType, Shape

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
        self._end = 0  # of the last range that is taken
        self._gaps: list[tuple[int, int]] = []  # (size, start), in order
        self._other_edge: dict[int, int] = {}  # a gap's stop by its start, and the reverse

    def take(self, nbytes: int) -> tuple[int, int]:
        size = max(1, -(-nbytes // ALIGNMENT)) * ALIGNMENT
        at = bisect_left(self._gaps, (size, 0))
        if at < len(self._gaps):
            start = self._gaps[at][1]
            self._open(start + size, self._close(start))
        elif self._end + size > self.capacity_bytes:
            raise ArenaFull(self._end + size)
        else:
            start, self._end = self._end, self._end + size
        return start, start + size

    def give_back(self, span: tuple[int, int]) -> None:
        start, stop = (self._close(edge) if edge in self._other_edge else edge for edge in span)
        if stop == self._end:
            self._end = start
        else:
            self._open(start, stop)

    def is_free(self, span: tuple[int, int]) -> bool:
        first, last = span
        gaps = self._gaps
        return first >= self._end or any(at <= first and last <= at + size for size, at in gaps)

    def _open(self, start: int, stop: int) -> None:
        if start < stop:
            insort(self._gaps, (stop - start, start))
            self._other_edge |= {start: stop, stop: start}

    def _close(self, edge: int) -> int:
        """Remove the gap that has this edge, and give its other one."""
        other = self._other_edge.pop(edge)
        del self._other_edge[other]
        del self._gaps[bisect_left(self._gaps, (abs(other - edge), min(edge, other)))]
        return other
