"""The totals of a simulation: all that an executable keeps of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from simulator.ir.program import Program


@dataclass(frozen=True)
class Estimate:
    fits: bool
    peak_tile_bytes: int
    peak_bytes: int
    cycles: int  # with what the simulation assumed of branches and loops
    own_cycles: int  # without their bodies
    body_cycles: Mapping[Program, int]  # of one run of each body, without the bodies inside it

    def cycles_of_run(self, bodies_run: Mapping[Program, int]) -> int:
        cycles = self.own_cycles
        for body, count in bodies_run.items():
            cycles += count * self.body_cycles[body]
        return cycles
