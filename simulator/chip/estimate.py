"""All that serving needs to know of a program on a chip, and a quick way to it."""

from collections.abc import Mapping
from dataclasses import dataclass

from simulator.chip.memory import largest_share
from simulator.chip.pricing import Pricer, code_bytes
from simulator.ir.program import Program


@dataclass(frozen=True)
class Estimate:
    floor_fits: bool  # the tiles can hold its weights, its code and its live tensors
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
    prices = []
    tensors = {*program.inputs, *program.outputs}
    for node in program.nodes:
        prices.append(pricer.price(node))
        if node.primitive.bodies:
            return None
        tensors.update(node.inputs, node.outputs)
    needed = largest_share([value.nbytes for value in tensors], target.tiles_per_ipu)
    needed += max(
        (p.cost.working_bytes + p.copy_bytes + p.product_bytes for p in prices), default=0
    )
    if needed + code_bytes(prices) > target.tile_bytes:
        return None
    cycles = sum(price.cost.cycles for price in prices)
    return Estimate(floor_fits=True, cycles=cycles, own_cycles=cycles, body_cycles={})
