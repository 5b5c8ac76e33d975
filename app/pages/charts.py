"""The geometry of stacked column charts. Positions are percentages of the plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.pages.units import Units

MAX_COLUMNS = 240  # whatever the number of tiles or steps, so that a page stays small
MAX_TICKS = 7


class Tick(NamedTuple):
    percent: float
    label: str


class Column(NamedTuple):
    start: float
    stop: float
    heights: Sequence[float]  # one for each layer, from the bottom
    title: str


@dataclass(frozen=True)
class Axis:
    """From zero to `end`, labelled in a unit of size `unit`."""

    title: str
    end: float
    unit: float = 1
    is_count: bool = False

    @classmethod
    def measuring(cls, title: str, end: float, units: Units) -> "Axis":
        name, size = units.suiting(end)
        return cls(f"{title} ({name})", end, size)

    def percent(self, value: float) -> float:
        return round(100.0 * value / self.end, 2)

    @property
    def ticks(self) -> list[Tick]:
        span = self.end / self.unit
        least = max(span / MAX_TICKS, 1 if self.is_count else 0)
        decade = 10.0 ** math.floor(math.log10(least))
        gap = next(decade * round_ for round_ in (1, 2, 5, 10) if decade * round_ >= least)
        values = [gap * index for index in range(int(span / gap) + 1)]
        return [Tick(self.percent(value * self.unit), f"{value:,.10g}") for value in values]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    layers: Sequence[str]
    columns: Sequence[Column]
    limit: float | None = None
    ipu_starts: Sequence[float] = ()  # where each IPU's part of the x axis begins

    @property
    def ipu_spans(self) -> list[tuple[float, float]]:
        return list(pairwise(map(self.x.percent, [*self.ipu_starts, self.columns[-1].stop])))

    @property
    def outlines(self) -> list[tuple[str, str]]:
        """Each layer and its SVG path down to the baseline, in painting order: the top first."""
        heights = np.transpose([column.heights for column in self.columns])
        layers = zip(self.layers, heights, heights.cumsum(axis=0), strict=True)
        return [(name, self._path(tops)) for name, own, tops in layers if own.any()][::-1]

    def _path(self, tops: NDArray[np.float64]) -> str:
        moves = (
            f"V{100 - self.y.percent(top):.4g}H{self.x.percent(column.stop):g}"
            for column, top in zip(self.columns, tops, strict=True)
        )
        return f"M0 100{''.join(moves)}V100Z"


def tallest_of_each_column(heights: NDArray[np.int64]) -> list[tuple[int, int, int]]:
    """Share items among columns: the start, stop and tallest item of each, so no peak is lost."""
    edges = np.linspace(0, len(heights), min(len(heights), MAX_COLUMNS) + 1).round().astype(int)
    return [
        (start, stop, start + int(heights[start:stop].argmax()))
        for start, stop in pairwise(edges.tolist())
    ]
