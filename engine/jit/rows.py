"""Tables that tell a tile where its rows are, for a matrix or under a sliding window."""

from functools import lru_cache
from itertools import accumulate, product
from operator import mul
from typing import NamedTuple

import numpy as np

from engine.jit.calls import Table
from engine.jit.operand import Operand
from simulator.ir.dtypes import INT64, Array, DType
from simulator.ir.window import Window

NO_WINDOW = Window((), (), (), (), ())
MOST_PADDED_TAPS = 63  # each takes a bit of a word


def padded_taps(window: Window) -> list[int]:
    """How many bits each axis takes."""
    axes = zip(window.size, window.pads_before, window.pads_after, strict=True)
    return [size if before or after else 0 for size, before, after in axes]


class Rows(NamedTuple):
    """`x` is [..., channels]. The window slides over the axes before the last."""

    x: Operand
    window: Window = NO_WINDOW
    fill: float = 0

    def entries(self) -> tuple[Array, Array]:
        """Two short tables of [offset, bits]. A row's entry is the sum of one from each."""
        shape, strides, window = self.x.shape[:-1], self.x.strides[:-1], self.window
        plain = len(shape) - len(window.size)
        axes = [np.outer(np.arange(shape[at]), (strides[at], 0)) for at in range(plain)]
        for axis, count in enumerate(window.positions(shape[plain:]) if window.size else ()):
            taps = window.coordinates(axis, count)
            is_outside = (taps < 0) | (taps >= shape[plain + axis])
            bits = is_outside @ np.array(self._bits()[axis])
            axes.append(np.stack([taps[:, 0] * strides[plain + axis], bits], axis=1))
        lines = np.zeros((1, 2), INT64)
        for entries in axes[:-1]:
            lines = (lines[:, None] + entries).reshape(-1, 2)
        return lines, axes[-1]

    def taps(self) -> list[tuple[int, int]]:
        """The offset and the bits of each."""
        window, bits = self.window, self._bits()
        gaps = list(map(mul, window.dilations, self.x.strides[-1 - len(window.size) : -1]))
        return [
            (sum(map(mul, tap, gaps)), sum(bits[axis][at] for axis, at in enumerate(tap)))
            for tap in product(*map(range, window.size))
        ]

    def padding(self, length: int) -> Table | int:
        """What a tap reads outside the image."""
        return _filled(self.fill, self.x.dtype, length) if any(padded_taps(self.window)) else 0

    def _bits(self) -> list[list[int]]:
        counts = padded_taps(self.window)
        return [
            [1 << (first + tap) if count else 0 for tap in range(size)]
            for size, count, first in zip(
                self.window.size, counts, accumulate([0, *counts]), strict=False
            )
        ]


@lru_cache(maxsize=64)
def _filled(fill: float, dtype: DType, length: int) -> Table:
    return Table.of(np.full(length + -length % 8, fill, dtype).view(INT64))
