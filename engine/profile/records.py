"""A profile as plain data. `dataclasses.asdict` of it is the JSON that the server gives."""

from dataclasses import dataclass

from engine.options import CompileOptions
from engine.passes.pipeline import PassEffect

NOTE = "All figures are estimates from a model of the IPU. No IPU was run."


@dataclass(frozen=True)
class Step:
    """One node of the compiled graph. A branch or a loop includes its bodies."""

    op: str
    name: str
    origin: list[str]  # the ONNX nodes that it came from
    operators: list[str]  # and their operators
    ipu: int
    recompute: bool  # it repeats a computation
    cycles: int  # the sum of the next three
    sync_cycles: int
    exchange_cycles: int
    compute_cycles: int
    live_tile_bytes: int  # on the fullest tile of its IPU, weights and code included
    live_bytes: int  # on all tiles of all IPUs


@dataclass(frozen=True)
class LiveTensor:
    name: str
    kind: str  # "weight" or "activation"
    datatype: str
    shape: list[int]
    bytes: int


@dataclass(frozen=True)
class Breakdown:
    """What the fullest tile holds at the peak, in bytes."""

    weights: int
    activations: int
    temporaries: int
    exchange: int
    code: int


@dataclass(frozen=True)
class Memory:
    tile_bytes: int  # a tile's size
    peak_tile_bytes: int  # the fullest tile
    peak_bytes: int  # all tiles, at the step where their total is highest
    peak_ipu: int
    peak_tile: int
    peak_step: int | None  # a position in `steps`; None if there are none
    breakdown: Breakdown
    largest_tensors: list[LiveTensor]  # on that IPU at that step, largest first
    per_tile_bytes: list[list[int]]  # for each IPU, every tile at that IPU's own peak


@dataclass(frozen=True)
class Stage:
    """The run of steps on one IPU. With few steps, the last IPUs have none."""

    ipu: int
    first_step: int
    step_count: int
    cycles: int
    weight_bytes: int
    link_bytes: int  # received from the IPU before it
    always_live_tile_bytes: int  # weights and code, on its fullest tile
    peak_tile_bytes: int


@dataclass(frozen=True)
class Recomputation:
    steps_added: int
    cycles_added: int
    bytes_saved: int  # of `peak_bytes`
    tile_bytes_saved: int  # of `peak_tile_bytes`


@dataclass(frozen=True)
class Remedy:
    """A change with which the model was compiled again, and did fit."""

    change: str  # such as "batch 64", "precision=fp16" or "ipus=2"
    peak_tile_bytes: int
    seconds: float


@dataclass(frozen=True)
class SweepPoint:
    batch: int
    fits: bool
    peak_tile_bytes: int
    cycles: int
    seconds: float
    samples_per_second: float


@dataclass(frozen=True)
class Sweep:
    points: list[SweepPoint]  # by rising batch
    largest_batch: int  # that fits; 0 if none does
    limited_by_memory: bool  # false if the search ended before it met a batch that does not fit


@dataclass(frozen=True)
class Profile:
    """Estimates for one run. docs/simulator.md explains each field."""

    target: str
    ipus: int
    tiles_per_ipu: int
    clock_hz: float
    shapes: dict[str, list[int]]
    options: CompileOptions
    fits: bool
    complete: bool  # false if it stops at a shape that depends on data
    cycles: int
    seconds: float  # on the chip
    transfer_seconds: float  # inputs from the host, and outputs to it
    load_seconds: float  # weights and code from the host, once
    memory: Memory
    steps: list[Step]
    stages: list[Stage]
    passes: list[PassEffect]
    recomputation: Recomputation
    assumptions: list[str]
    remedies: list[Remedy]  # empty if it fits, or if nothing that was tried helps
    sweep: Sweep | None = None
    note: str = NOTE
