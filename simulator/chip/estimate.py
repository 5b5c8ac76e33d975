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
    if target.ipus > 1 or any(node.primitive.bodies for node in program.nodes):
        return None
    tensors = {*program.inputs, *program.outputs}
    for node in program.nodes:
        tensors.update(node.inputs, node.outputs)
    room = target.tile_bytes - largest_share([t.nbytes for t in tensors], target.tiles_per_ipu)
    if room < 0:
        return None
    prices = [pricer.price(node) for node in program.nodes]
    working = (
        price.cost.working_bytes + price.copy_bytes + price.product_bytes for price in prices
    )
    if max(working, default=0) + code_bytes(prices) > room:
        return None
    cycles = sum(price.cost.cycles for price in prices)
    return Estimate(floor_fits=True, cycles=cycles, own_cycles=cycles, body_cycles={})
