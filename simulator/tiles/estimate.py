"""Cycles at each unit's peak rate, with the work spread evenly over the tiles."""

from collections.abc import Mapping
from dataclasses import dataclass

from simulator.program import Program
from simulator.target import Target
from simulator.work import Contraction, Elementwise, Reduction, Work

SYNC_CYCLES = 600
MACS_PER_CYCLE = 16
EXCHANGE_BYTES_PER_CYCLE = 4


@dataclass(frozen=True)
class Estimate:
    own_cycles: Mapping[Program, int]  # of the program and each body, without the bodies inside
    program: Program

    def cycles_of_run(self, bodies_run: Mapping[Program, int]) -> int:
        nested = sum(count * self.own_cycles[body] for body, count in bodies_run.items())
        return self.own_cycles[self.program] + nested


def estimate(program: Program, target: Target) -> Estimate:
    def cycles(body: Program) -> int:
        phases = [work for node in body.nodes for work in node.primitive.work(node)]
        return round(sum(SYNC_CYCLES + _one_tile(work) / target.tiles_per_ipu for work in phases))

    return Estimate({body: cycles(body) for body in program.nested()}, program)


def _one_tile(work: Work) -> float:
    if isinstance(work, Elementwise):
        return work.elements * work.cycles_per_element
    if isinstance(work, Reduction):
        return work.results * work.partials
    if isinstance(work, Contraction):
        return work.repeats * work.groups * work.rows * work.depth * work.columns / MACS_PER_CYCLE
    return work.nbytes / EXCHANGE_BYTES_PER_CYCLE
