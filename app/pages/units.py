"""Figures as people read them, the same on a page and in the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Units:
    """Names for one quantity, each with its size, smallest first."""

    sizes: Sequence[tuple[str, float]]

    def suiting(self, value: float) -> tuple[str, float]:
        """The largest unit in which the value is at least one."""
        return next((unit for unit in reversed(self.sizes) if value >= unit[1]), self.sizes[0])

    def __call__(self, value: float) -> str:
        name, size = self.suiting(value)
        return f"{figure(value / size)} {name}" if value else "0"


BYTES = Units([("B", 1), ("KiB", 2**10), ("MiB", 2**20), ("GiB", 2**30), ("TiB", 2**40)])
SECONDS = Units([("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3), ("s", 1)])


def figure(value: float) -> str:
    """Three significant digits, or the whole number where that has more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def share(part: float, whole: float) -> str:
    return "<0.1%" if 0 < part < whole / 1000 else f"{part / whole:,.1%}"


def portion(part: float, whole: float, noun: str) -> str:
    """As in 45.0% of a tile, or 12 times a tile."""
    return (
        f"{times(part, whole)} {noun}" if part >= 10 * whole else f"{share(part, whole)} of {noun}"
    )


def times(value: float, base: float) -> str:
    ratio = value / base
    return f"{ratio:.2f} times" if 0.1 <= ratio < 10 else f"{figure(ratio)} times"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
