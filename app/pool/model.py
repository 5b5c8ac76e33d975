"""A model in the pool: what is known of it, what waits for it, and how that is grouped."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from app.pool.messages import SLICE_SECONDS, Description
from app.pool.queue import Request, RequestQueue
from app.pool.settings import ModelSpec
from app.pool.stats import ModelStats
from engine.batching.execution import Tensors, count_samples
from engine.batching.ruling import Ruling
from engine.cache import Cache
from engine.signature import Signature

log = logging.getLogger("ipuserve.pool")

MAX_KINDS = 4096  # that are remembered
RARE_GROUP_PATIENCE = 32  # a guess at how many merged pairs repay a proof and a compile
_ids = itertools.count()


class Batch(NamedTuple):
    requests: list[Request]
    merge: bool


class PooledModel:
    """The handle that `Pool.load` gives. Its weights are on whichever devices need them now."""

    signature: Signature
    batching: Ruling

    def __init__(self, spec: ModelSpec, max_batch: int) -> None:
        self.id = next(_ids)
        self.spec = spec
        self.stats = ModelStats()
        self.queue = RequestQueue()
        self.unfinished: set[asyncio.Future[object]] = set()
        self.is_open = True  # to new requests
        self.merges = False
        self.has_samples = False
        self.weight_bytes = 0
        self.file_stamp: tuple[int, int] | None = None
        self.load_seconds = 0.0
        self.request_seconds = math.inf  # of a device's time, lately
        self.can_spread = True  # false once a second device has failed to load it
        self._max_samples = 1 if max_batch == 1 else spec.scheduling.max_batch_size or max_batch
        self._declined = Cache[Ruling](MAX_KINDS)
        self._sightings = Cache[int](MAX_KINDS)

    def __str__(self) -> str:
        return f"model {self.spec.name!r}"

    @property
    def labels(self) -> dict[str, str]:
        return {"model": self.spec.name, "version": self.spec.version}

    def move(self, *, path: Path, version: str) -> None:
        """Follow the files to their new place."""
        self.spec = replace(self.spec, path=path, version=version)

    def describe(self, description: Description) -> None:
        self.signature = description.signature
        self.weight_bytes = description.weight_bytes
        self.file_stamp = description.file_stamp
        scheduling = self.spec.scheduling
        self.has_samples = (
            self.spec.dataflow is None
            and scheduling.max_batch_size != 0
            and self.signature.is_batched
        )
        by_proof = scheduling.max_batch_size is None and description.batching.proved is not False
        self.merges = (
            self.has_samples and self._max_samples > 1 and (scheduling.insists or by_proof)
        )
        self._announce(description.batching)

    def learn(self, kind: Hashable, ruling: Ruling) -> None:
        """Take note of the proof for the shapes of real requests."""
        if not ruling.proved and not self.spec.scheduling.insists:
            self._declined.put(kind, ruling)
        if ruling.proved != self.batching.proved:
            self._announce(ruling)

    def _announce(self, ruling: Ruling) -> None:
        self.batching = ruling
        fields = {**self.labels, "proved": ruling.proved, "reason": ruling.reason}
        if ruling.proved is False and self.merges and self.spec.scheduling.insists:
            log.warning("merging requests without a proof, as the config asks", extra=fields)
        else:
            log.info("batching proof", extra=fields)

    def classify(self, inputs: Tensors) -> tuple[int, Hashable | None]:
        """A request's samples, and the kind that it shares with those it can be merged with."""
        if not self.has_samples or (samples := count_samples(inputs)) is None:
            return 1, None
        if not self.merges or samples == 0:
            return samples, None
        return samples, frozenset((name, x.dtype, x.shape[1:]) for name, x in inputs.items())

    def next_batch(self, devices: int) -> Batch | float:
        """The share of one of `devices` free devices, or the seconds for which to hold it back."""
        head, scheduling = self.queue.head, self.spec.scheduling
        if head.kind is None or self._declined.find(head.kind):
            fit_slice = 1 + int(SLICE_SECONDS / self.request_seconds)
            share = math.ceil(len(self.queue) / devices)
            return Batch(self.queue.first_calls(min(share, fit_slice)), merge=False)

        group, is_full = self.queue.like_head(self._max_samples)
        if preferred := _longest_prefix(group, scheduling.preferred_batch_sizes.__contains__):
            group = preferred
        elif scheduling.max_queue_delay:
            left = scheduling.max_queue_delay - (time.monotonic_ns() - head.arrived_ns) / 1e9
            if left > 0 and not is_full and self.is_open:
                return left
        else:
            group = group[: math.ceil(len(self.queue) / devices)]
            # Each new size costs a proof and an executable, so keep to a few where that merges.
            round_group = _longest_prefix(group, lambda samples: samples.bit_count() == 1)
            group = round_group if len(round_group) > 1 else group
            if self._is_rare(group):
                group = [head]
        return Batch(group, merge=len(group) > 1)

    def _is_rare(self, group: list[Request]) -> bool:
        """A chance pair in a queue of many shapes repays its compile only if it keeps coming."""
        if not 1 < len(group) < min(4, len(self.queue) / 2):
            return False
        earlier = self._sightings.find(group[0].kind, 0)
        return self._sightings.put(group[0].kind, earlier + 1) < RARE_GROUP_PATIENCE


def _longest_prefix(group: list[Request], suits: Callable[[int], bool]) -> list[Request]:
    totals = itertools.accumulate(request.samples for request in group)
    return group[: max((n for n, samples in enumerate(totals, 1) if suits(samples)), default=0)]
