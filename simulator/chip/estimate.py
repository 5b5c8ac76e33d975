"""All that serving needs to know of a program on a chip, and a quick way to it."""

from collections.abc import Mapping
from dataclasses import dataclass

from simulator.chip.memory import largest_share
from simulator.chip.timing import PLAN_SHARE, Pricer
from simulator.ir.program import Program


@dataclass(frozen=True)
class Estimate:
    fits: bool
    cycles: int  # with what the simulation assumed of branches and loops
    own_cycles: int  # without their bodies
    body_cycles: Mapping[Program, int]  # of one run of each body, without the bodies inside it

    def cycles_of_run(self, bodies_run: Mapping[Program, int]) -> int:
        cycles = self.own_cycles
        for body, count in bodies_run.items():
            cycles += count * self.body_cycles[body]
        return cycles


def with_ample_room(program: Program, pricer: Pricer) -> Estimate | None:
    """The estimate, if one IPU could hold all the tensors at once. Then no tile need be counted."""
    target = pricer.target
    if target.ipus > 1:
        return None
    sizes = [value.nbytes for value in (*program.inputs, *program.constants)]
    cycles = working_bytes = 0
    for node in program.nodes:
        if node.primitive.bodies:
            return None
        if phases := pricer.work(node):
            cost = pricer.with_room(phases)
            cycles += cost.cycles
            working_bytes = max(working_bytes, cost.working_bytes)
            sizes += [value.nbytes for value in node.outputs]
    held_bytes = largest_share(sizes, target.tiles_per_ipu) + pricer.code_bytes(program.nodes)
    is_ample = working_bytes <= PLAN_SHARE * (target.tile_bytes - held_bytes)
    return (
        Estimate(True, cycles, cycles, {}) if is_ample and held_bytes <= target.tile_bytes else None
    )
