"""What the pool reports. A model's counters have the meanings of Triton's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

from engine.batching.execution import Execution

FailureReason = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]
DeviceState = Literal["starting", "idle", "busy"]


@dataclass(slots=True)
class BatchStats:
    """The runs of one batch size."""

    count: int = 0
    merge_ns: int = 0
    run_ns: int = 0
    split_ns: int = 0

    def add(self, run: Execution) -> None:
        self.count += 1
        self.merge_ns += run.merge_ns
        self.run_ns += run.compile_ns + run.run_ns
        self.split_ns += run.split_ns


@dataclass(slots=True)
class ModelStats(BatchStats):
    """Totals since the model was loaded. Its own count and times are of requests, not runs."""

    last_inference: int = 0  # milliseconds since the epoch
    inference_count: int = 0  # samples
    success_ns: int = 0
    queue_ns: int = 0
    failure_ns: int = 0
    failures: Counter[FailureReason] = field(default_factory=Counter)
    batch_stats: defaultdict[int, BatchStats] = field(
        default_factory=lambda: defaultdict(BatchStats)
    )

    @property
    def execution_count(self) -> int:
        return sum(runs.count for runs in self.batch_stats.values())

    def add_failure(self, reason: FailureReason, ns: int = 0) -> None:
        self.failure_ns += ns
        self.failures[reason] += 1


@dataclass(frozen=True)
class ResidentModel:
    name: str
    version: str
    weight_bytes: int


@dataclass(frozen=True)
class DeviceMemory:
    """Host memory, in bytes. A model's profile has the memory of the simulated tiles."""

    resident_bytes: int  # of the worker process
    limit_bytes: int
    weight_bytes: int
    weight_budget_bytes: int


@dataclass(frozen=True)
class DeviceStatus:
    """One device, now. The counts run on when its worker is replaced."""

    id: int
    pid: int
    target: str
    state: DeviceState
    models: tuple[ResidentModel, ...]  # least recently used first
    memory: DeviceMemory
    utilisation: float  # the share of about the last ten seconds that it was busy, 0 to 1
    compiles: int
    cache_hits: int
    restarts: int
