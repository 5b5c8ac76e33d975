"""What each step of a program costs. As on the chip, that does not depend on what else is live."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from simulator.chip.cost import FREE, SYNC_CYCLES, Cost, in_turn
from simulator.chip.memory import spread
from simulator.chip.planner import Planning
from simulator.chip.target import Target
from simulator.chip.timing import price_phase
from simulator.ir.program import Node, Program
from simulator.ir.work import Work
from simulator.primitives.contraction import Convolution, MatMul, product_type
from simulator.primitives.control import Loop
from simulator.primitives.epilogue import WithEpilogue
from simulator.primitives.view import View

# The allowance for code, on every tile. Steps that do the same work share theirs.
RUNTIME_BYTES = 16 << 10  # stacks, and the library's vertices
CODE_BYTES_PER_KIND = 256  # exchange code and vertex state
CODE_BYTES_PER_CALL = 8


class Price(NamedTuple):
    """A branch or a loop includes its bodies. The bytes are on a tile, and outside any budget."""

    cost: Cost
    phases: tuple[Work, ...]
    body_cycles: int = 0  # the part of the cost that is assumed of its bodies
    copy_bytes: int = 0  # a product's operands, in its plan's layout
    product_bytes: int = 0  # a product, which exists in full before anything is added to it


_OF_A_VIEW = Price(FREE, ())


class Pricer:
    """Layers repeat, so each kind of step is priced once."""

    def __init__(self, target: Target, planning: Planning) -> None:
        self.target = target
        self.body_cycles: dict[Program, int] = {}  # of one run, without the bodies inside it
        self._planning = planning
        self._of_kind: dict[Hashable, Price] = {}

    def price(self, node: Node) -> Price:
        if isinstance(node.primitive, View):
            return _OF_A_VIEW
        operands = [(value.shape, value.dtype, value.constant is None) for value in node.inputs]
        kind = (node.primitive, node.hints, *operands)
        if (price := self._of_kind.get(kind)) is None:
            price = self._of_kind[kind] = self._price(node)
        return price

    def _price(self, node: Node) -> Price:
        phases, planning = tuple(node.primitive.work(node)), self._planning_for(node)
        price = Price(in_turn([price_phase(w, self.target, planning) for w in phases]), phases)
        if node.primitive.bodies:
            return self._with_bodies(node, price)
        if isinstance(node.primitive, MatMul | Convolution | WithEpilogue):
            return self._with_copies(node, price)
        return price

    def _planning_for(self, node: Node) -> Planning:
        hints, usual = node.hints, self._planning
        return Planning(
            usual.half_partials if hints.half_partials is None else hints.half_partials,
            hints.memory_proportion or usual.memory_proportion,
        )

    def _with_copies(self, node: Node, price: Price) -> Price:
        """Weights are stored in the layout that the plan wants. Other operands are copied to it."""
        operands, tiles = node.inputs[:2], self.target.tiles_per_ipu
        copies = [spread(value.nbytes, tiles)[0] for value in operands if value.constant is None]
        product, _ = spread(node.outputs[0].size * product_type(*operands).itemsize, tiles)
        return price._replace(copy_bytes=sum(copies), product_bytes=product)

    def _with_bodies(self, node: Node, own: Price) -> Price:
        phases, runs = list(own.phases), []
        for body in node.primitive.bodies:
            prices = [self.price(inner) for inner in body.nodes]
            agreement = Cost(sync=SYNC_CYCLES)  # of all tiles, to run it
            run = in_turn([agreement, *(price.cost for price in prices)])
            self.body_cycles[body] = run.cycles - sum(price.body_cycles for price in prices)
            phases += [work for price in prices for work in price.phases]
            runs.append(run)
        inside = max(runs, key=lambda run: run.cycles).repeated(_assume(node).runs)
        return Price(in_turn([own.cost, inside]), tuple(phases), inside.cycles)


def code_bytes(prices: Iterable[Price]) -> int:
    calls = [work for price in prices for work in price.phases]
    return RUNTIME_BYTES + len(set(calls)) * CODE_BYTES_PER_KIND + len(calls) * CODE_BYTES_PER_CALL


def assumptions(program: Program) -> list[str]:
    """What the prices of a program's branches and loops rest on."""
    found = []
    for node in (node for body in program.nested() for node in body.nodes):
        if node.primitive.bodies:
            name = f"{node.primitive.name} {node.origins[0].name!r}" if node.origins else "A step"
            found.append(f"{name} is assumed to {_assume(node).words}.")
    return found


class _Assumption(NamedTuple):
    runs: int
    words: str


def _assume(node: Node) -> _Assumption:
    if not isinstance(node.primitive, Loop):
        return _Assumption(1, "take its costlier branch")
    if (trips := node.primitive.trip_count) is None:
        return _Assumption(1, "run once, as its number of iterations depends on data")
    return _Assumption(trips, f"run all of its {trips} iterations")
