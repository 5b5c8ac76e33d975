"""What the pool reports. A model's counters have the names and meanings of Triton's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

FailureReason = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]
DeviceState = Literal["starting", "idle", "busy"]


@dataclass(slots=True)
class Duration:
    count: int = 0
    ns: int = 0

    def add(self, ns: int, count: int = 1) -> None:
        """Record `count` events of `ns` each."""
        self.count += count
        self.ns += ns * count


@dataclass(slots=True)
class BatchStats:
    """The runs of one batch size. Input is the time spent merging, and output splitting."""

    compute_input: Duration = field(default_factory=Duration)
    compute_infer: Duration = field(default_factory=Duration)
    compute_output: Duration = field(default_factory=Duration)

    def add(self, input_ns: int, infer_ns: int, output_ns: int, count: int = 1) -> None:
        self.compute_input.add(input_ns, count)
        self.compute_infer.add(infer_ns, count)
        self.compute_output.add(output_ns, count)


@dataclass(slots=True)
class ModelStats(BatchStats):
    """Totals since the model was loaded. Its own durations count requests, not runs."""

    last_inference: int = 0  # milliseconds since the epoch
    inference_count: int = 0  # rows
    execution_count: int = 0  # runs
    pending: int = 0  # requests that wait in the queue now
    success: Duration = field(default_factory=Duration)
    fail: Duration = field(default_factory=Duration)
    queue: Duration = field(default_factory=Duration)
    failures: Counter[FailureReason] = field(default_factory=Counter)
    batch_stats: defaultdict[int, BatchStats] = field(
        default_factory=lambda: defaultdict(BatchStats)
    )

    def add_failure(self, reason: FailureReason, ns: int = 0) -> None:
        self.fail.add(ns)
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
