"""Which tiles hold a tensor, and so how full each tile is."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simulator.ir.dtypes import Array

GRAIN_BYTES = 8  # a vector, which is never split between tiles
MIN_SHARE_BYTES = 128  # less than this is not worth a tile's while


def spread(nbytes: int, tiles: int) -> tuple[int, int]:
    """The bytes on each tile and the number of tiles, when a tensor is spread evenly."""
    share = max(min(nbytes, MIN_SHARE_BYTES), -(-nbytes // tiles))
    share += -share % GRAIN_BYTES
    return share, -(-nbytes // (share or 1))


def largest_share(sizes: Sequence[int], tiles: int) -> int:
    """No tile holds more than this of so many tensors, wherever each of them starts."""
    return sum(sizes) // tiles + len(sizes) * (MIN_SHARE_BYTES + GRAIN_BYTES)


class Allocation(NamedTuple):
    first_tile: int
    tile_count: int
    share: int


class TileMemory:
    """The bytes in use on each tile of one IPU.

    A tensor starts on the tile after the last one's end, so that small ones do not pile up.
    """

    def __init__(self, resident: Array) -> None:
        self.used = resident.astype(float)  # exact up to petabytes, and cannot wrap around
        self.total_bytes = int(self.used.sum())
        self._next_tile = 0

    def fullest(self) -> int:
        return int(self.used[self.used.argmax()])  # quicker than `max`

    def allocate(self, nbytes: int) -> Allocation:
        share, count = spread(nbytes, len(self.used))
        allocation = Allocation(self._next_tile, count, share)
        self._next_tile = (self._next_tile + count) % len(self.used)
        self._add(*allocation)
        return allocation

    def free(self, allocation: Allocation) -> None:
        self._add(allocation.first_tile, allocation.tile_count, -allocation.share)

    def _add(self, first: int, count: int, share: int) -> None:
        held = self.used[first : first + count]
        held += share
        if wrapped := count - len(held):
            held = self.used[:wrapped]
            held += share
        self.total_bytes += count * share


@lru_cache(maxsize=128)  # every shape of a model has the same weights
def place_weights(sizes: tuple[int, ...], tiles: int) -> Array:
    """The bytes on each tile."""
    memory = TileMemory(np.zeros(tiles))
    for nbytes in sizes:
        memory.allocate(nbytes)
    return memory.used
