"""How a tensor of a merged run holds the tensors of the solo runs, one for each sample."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from simulator.ir.dtypes import Array, Shape
from simulator.ir.samples import LABEL_TYPE, Labels, SamplesMix, reduced


@dataclass(frozen=True)
class Stacking:
    """The samples take turns along `axis`, `run` positions at a time, until each has `extent`.

    Two samples of four positions, a0..a3 and b0..b3, with a run of 2:  a0 a1 b0 b1 a2 a3 b2 b3.
    """

    samples: int
    axis: int
    extent: int
    run: int

    @property
    def owners(self) -> Array:
        """The sample of each index along the axis."""
        return _owners(self.samples, self.extent, self.run)

    @property
    def positions(self) -> Array:
        """Where each index along the axis is in its own sample's tensor."""
        index = np.arange(self.samples * self.extent)
        return index // (self.samples * self.run) * self.run + index % self.run

    def labels(self, rank: int) -> Labels:
        return self.owners.reshape((1,) * self.axis + (-1,) + (1,) * (rank - self.axis - 1))

    def repeats(self, solo: Array, merged: Array) -> bool:
        """Whether every sample's part of `merged` is `solo`."""
        return identical(solo.take(self.positions, self.axis), merged)


@lru_cache(maxsize=256)
def _owners(samples: int, extent: int, run: int) -> Array:
    return (np.arange(samples * extent) // run % samples).astype(LABEL_TYPE)


def identical(a: Array, b: Array) -> bool:
    """Bit for bit, so that NaN equals NaN and -0 is not 0."""
    if a.shape != b.shape:
        return False
    return np.array_equal(a, b) if a.dtype.hasobject else a.tobytes() == b.tobytes()


def batch_axis(solo: Shape, merged: Shape, samples: int) -> int:
    """The one axis along which `merged` is `samples` times `solo`."""
    if len(solo) == len(merged):
        grown = [axis for axis, extent in enumerate(solo) if merged[axis] != extent]
        if len(grown) == 1 and merged[grown[0]] == samples * solo[grown[0]]:
            return grown[0]
    raise SamplesMix(
        f"a tensor of shape {list(solo)} for one sample has {list(merged)} for {samples} samples"
    )


def find_stacking(labels: Labels, solo: Shape, merged: Shape, samples: int) -> Stacking:
    """The stacking that the labels of a merged tensor spell."""
    axis = batch_axis(solo, merged, samples)
    extent = solo[axis]
    if 0 in merged:
        return Stacking(samples, axis, extent, extent)
    if labels.size != labels.shape[axis]:
        labels = reduced(labels, (other for other in range(len(merged)) if other != axis))
    owners = labels.ravel()
    run = int((owners != 0).argmax())
    if run and extent % run == 0:
        stacking = Stacking(samples, axis, extent, run)
        if owners.shape == stacking.owners.shape and (owners == stacking.owners).all():
            return stacking
    raise SamplesMix("it drops or reorders samples")
