"""Walks through a program, and keeps count of the cycles and of the bytes on every tile."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simulator.chip.cost import FREE, SYNC_CYCLES, Cost, in_turn
from simulator.chip.estimate import Estimate
from simulator.chip.liveness import Buffer, find_buffers
from simulator.chip.memory import Allocation, TileMemory, place_weights
from simulator.chip.stages import split_stages, weights_of
from simulator.chip.target import Target
from simulator.chip.timing import Pricer, link_cost
from simulator.ir.dtypes import Array
from simulator.ir.program import Node, Program, Value
from simulator.primitives.control import Loop


class Step(NamedTuple):
    ipu: int
    cost: Cost
    body_cycles: int  # the part of the cost that is assumed of its bodies
    tile_bytes: int  # on the fullest tile of its IPU
    total_bytes: int  # on all IPUs


class Peak(NamedTuple):
    step: int | None
    cost: Cost
    tile_bytes: int
    held: Array  # on each tile, without what the step itself needs
    live: list[Value]

    @property
    def tiles(self) -> Array:
        """The bytes on each tile. The step is taken to work on the fullest one and those after."""
        working = (np.arange(len(self.held)) < self.cost.tiles) * self.cost.working_bytes
        return self.held + np.roll(working, self.held.argmax())


@dataclass(eq=False)
class Ipu:
    steps: range
    weights: list[Value]
    weight_tiles: Array  # bytes of weights on each tile
    code_bytes: int  # on each tile
    resident_bytes: int  # weights and code, on all tiles
    link_bytes: int
    peak: Peak

    @property
    def always_live_tile_bytes(self) -> int:
        return int(self.weight_tiles.max()) + self.code_bytes


class Simulation(NamedTuple):
    estimate: Estimate
    peak_tile_bytes: int
    peak_bytes: int
    steps: list[Step]
    ipus: list[Ipu]
    assumptions: list[str]


def simulate(program: Program, target: Target, *, half_partials: bool = False) -> Simulation:
    """The IPUs work one after another, so the cycles are the latency of one run."""
    walker = _Walker(program, target, half_partials)
    buffers = list(dict.fromkeys(find_buffers(program).values()))
    stages = split_stages(program, buffers, target.ipus)
    runs = [walker.run_stage(number, stage, buffers) for number, stage in enumerate(stages)]
    ipus = [ipu for ipu, _ in runs]
    resident = sum(ipu.resident_bytes for ipu in ipus)
    steps = [
        step._replace(total_bytes=step.total_bytes + resident - ipu.resident_bytes)
        for ipu, own in runs
        for step in own
    ]
    peak_tile_bytes = max(ipu.peak.tile_bytes for ipu in ipus)
    cycles = sum(step.cost.cycles for step in steps)
    estimate = Estimate(
        fits=peak_tile_bytes <= target.tile_bytes,
        cycles=cycles,
        own_cycles=cycles - sum(step.body_cycles for step in steps),
        body_cycles=walker.body_cycles,
    )
    peak_bytes = max((step.total_bytes for step in steps), default=resident)
    return Simulation(estimate, peak_tile_bytes, peak_bytes, steps, ipus, walker.assumptions)


class _Walker:
    def __init__(self, program: Program, target: Target, half_partials: bool) -> None:
        self.program = program
        self.target = target
        self.pricer = Pricer(target, half_partials)
        self.body_cycles: dict[Program, int] = {}
        self.assumptions: list[str] = []

    def run_stage(self, number: int, stage: range, buffers: list[Buffer]) -> tuple[Ipu, list[Step]]:
        nodes = self.program.nodes[stage.start : stage.stop]
        weights = list(weights_of(nodes, () if number else self.program.outputs).values())
        code_bytes = self.pricer.code_bytes(nodes)
        weight_tiles = place_weights(tuple([w.nbytes for w in weights]), self.target.tiles_per_ipu)
        memory = TileMemory(weight_tiles + code_bytes)
        resident_bytes = memory.total_bytes

        # The host sends an input straight to the first IPU that reads it.
        received = [b for b in buffers if b.uses and b.uses[0] < stage.start <= b.uses[-1]]
        link_bytes = sum(buffer.value.nbytes for buffer in received)
        own = [b for b in buffers if (b.uses[0] in stage if b.uses else number == 0)]
        steps, peak = self._walk(self.program, stage, received + own, memory, number)
        if number and steps:
            arrival = in_turn([steps[0].cost, link_cost(link_bytes, self.target)])
            steps[0] = steps[0]._replace(cost=arrival)
        ipu = Ipu(stage, weights, weight_tiles, code_bytes, resident_bytes, link_bytes, peak)
        return ipu, steps

    def _walk(
        self, program: Program, stage: range, buffers: list[Buffer], memory: TileMemory, ipu: int
    ) -> tuple[list[Step], Peak]:
        """Leaves the memory as it found it."""
        births, deaths = _lifetimes(buffers, stage)
        live: dict[Value, Allocation] = {}

        def advance(to: int) -> None:
            for value in deaths.get(to, ()):
                memory.free(live.pop(value))
            for value in births.get(to, ()):
                live[value] = memory.allocate(value.nbytes)

        advance(stage.start - 1)
        peak = Peak(None, FREE, memory.fullest(), memory.used.copy(), [])
        steps = []
        for at in stage:
            advance(at)
            used = memory.fullest()
            cost, body_cycles = self._cost(program.nodes[at], memory, used, ipu)
            working = cost.working_bytes
            total = memory.total_bytes + cost.tiles * working
            steps.append(Step(ipu, cost, body_cycles, used + working, total))
            if used + working > peak.tile_bytes or peak.step is None:
                peak = Peak(at, cost, used + working, memory.used.copy(), [])
        for allocation in live.values():
            memory.free(allocation)
        until = stage.start - 1 if peak.step is None else peak.step
        gone = set(_up_to(until, deaths))
        return steps, peak._replace(live=[v for v in _up_to(until, births) if v not in gone])

    def _cost(self, node: Node, memory: TileMemory, used: int, ipu: int) -> tuple[Cost, int]:
        """The cost of a step, and how many of its cycles are those of its bodies."""
        if not self.pricer.work(node) and not node.primitive.bodies:
            return FREE, 0
        own = self.pricer.price(self.pricer.work(node), self.target.tile_bytes - used)
        if not node.primitive.bodies:
            return own, 0
        runs = [self._run_body(body, memory, ipu) for body in node.primitive.bodies]
        needed = max(tile_bytes for _, tile_bytes in runs) - used
        costliest = max((cost for cost, _ in runs), key=lambda cost: cost.cycles)
        inside = self._assume(node, costliest)._replace(
            exchange_bytes=0, temporary_bytes=needed, tiles=self.target.tiles_per_ipu
        )
        return in_turn([own, inside]), inside.cycles

    def _run_body(self, body: Program, memory: TileMemory, ipu: int) -> tuple[Cost, int]:
        """The cost of one run, and the fullest tile. A body's inputs are its caller's buffers."""
        buffers = [b for b in dict.fromkeys(find_buffers(body).values()) if not b.is_input]
        steps, peak = self._walk(body, range(len(body.nodes)), buffers, memory, ipu)
        agreement = Cost(sync=SYNC_CYCLES)  # of all tiles, to run it
        cost = in_turn([agreement, *(step.cost for step in steps)])
        self.body_cycles[body] = cost.cycles - sum(step.body_cycles for step in steps)
        return cost, peak.tile_bytes

    def _assume(self, node: Node, costliest_body: Cost) -> Cost:
        subject = f"{node.primitive.name} {node.origins[0].name!r}" if node.origins else "A step"
        if not isinstance(node.primitive, Loop):
            trips, assumed = 1, "take its costlier branch"
        elif node.primitive.trip_count is None:
            trips, assumed = 1, "run once, as its number of iterations depends on data"
        else:
            trips = node.primitive.trip_count
            assumed = f"run all of its {trips} iterations"
        self.assumptions.append(f"{subject} is assumed to {assumed}.")
        return costliest_body.repeated(trips)


def _up_to(step: int, events: dict[int, list[Value]]) -> list[Value]:
    return [value for at, values in events.items() if at <= step for value in values]


def _lifetimes(
    buffers: Iterable[Buffer], stage: range
) -> tuple[dict[int, list[Value]], dict[int, list[Value]]]:
    """The values that appear at each step, and those that are gone by then.

    Inputs are there before the stage starts, and outputs stay until it ends.
    """
    births, deaths = defaultdict(list), defaultdict(list)
    for buffer in buffers:
        if not buffer.is_stored:
            continue
        made_here = not buffer.is_input and buffer.uses[0] in stage
        births[buffer.uses[0] if made_here else stage.start - 1].append(buffer.value)
        if not buffer.is_output:
            last = buffer.uses[-1] if buffer.uses else stage.start
            deaths[last if buffer.is_overwritten else last + 1].append(buffer.value)
    return births, deaths
