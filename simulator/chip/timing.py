"""What each kind of work costs on a target."""

from collections.abc import Hashable, Sequence
from math import ceil

from simulator.chip.cost import (
    EXCHANGE_BYTES_PER_CYCLE,
    EXCHANGE_START_CYCLES,
    LAUNCH_CYCLES,
    LOCAL_BYTES_PER_CYCLE,
    SYNC_CYCLES,
    Cost,
    in_turn,
)
from simulator.chip.memory import spread
from simulator.chip.planner import plan_contraction
from simulator.chip.target import Target
from simulator.ir.program import Node
from simulator.ir.work import Contraction, Elementwise, HostWork, Rearrangement, Reduction, Work

LINK_LATENCY_SECONDS = 0.65e-6
HOST_LATENCY_SECONDS = 8.8e-6

# A plan may use this share of the memory that is free. With less than the minimum it would need
# so many passes that nobody would call the program a fit.
PLAN_SHARE = 0.6
MIN_PLAN_BYTES = 16 << 10

# The allowance for code, on every tile. Steps that do the same work share theirs.
RUNTIME_BYTES = 16 << 10  # stacks, and the library's vertices
CODE_BYTES_PER_KIND = 256  # exchange code and vertex state
CODE_BYTES_PER_CALL = 8


class Pricer:
    """Layers repeat, so each kind of step is looked into once."""

    def __init__(self, target: Target, half_partials: bool) -> None:
        self.target = target
        self._half_partials = half_partials
        self._work_of_kind: dict[Hashable, tuple[Work, ...]] = {}
        self._work: dict[Node, tuple[Work, ...]] = {}
        self._with_room: dict[tuple[Work, ...], Cost] = {}

    def work(self, node: Node) -> tuple[Work, ...]:
        if node not in self._work:
            kind = (node.primitive, *[(value.shape, value.dtype) for value in node.inputs])
            if (phases := self._work_of_kind.get(kind)) is None:
                phases = self._work_of_kind[kind] = tuple(node.primitive.work(node))
            self._work[node] = phases
        return self._work[node]

    def code_bytes(self, nodes: Sequence[Node]) -> int:
        bodies = [inner for n in nodes for body in n.primitive.bodies for inner in body.nested()]
        nested = [node for body in bodies for node in body.nodes]
        calls = [work for node in (*nodes, *nested) for work in self.work(node)]
        kinds = len(set(calls))
        return RUNTIME_BYTES + kinds * CODE_BYTES_PER_KIND + len(calls) * CODE_BYTES_PER_CALL

    def with_room(self, phases: tuple[Work, ...]) -> Cost:
        if (cost := self._with_room.get(phases)) is None:
            cost = self._with_room[phases] = self._within(phases, self.target.tile_bytes)
        return cost

    def price(self, phases: tuple[Work, ...], free_bytes: int) -> Cost:
        """The cost of a step, when the fullest tile has `free_bytes` left."""
        roomy = self.with_room(phases)
        if roomy.working_bytes <= PLAN_SHARE * free_bytes:
            return roomy
        tight = self._within(phases, free_bytes)
        if tight.working_bytes <= free_bytes:
            return tight
        # If it overflows, report the least that it needs, and the time it would take with room.
        return tight._replace(sync=roomy.sync, exchange=roomy.exchange, compute=roomy.compute)

    def _within(self, phases: tuple[Work, ...], free_bytes: int) -> Cost:
        budget = max(MIN_PLAN_BYTES, int(PLAN_SHARE * free_bytes))
        return in_turn([self._phase(work, budget) for work in phases])

    def _phase(self, work: Work, budget: int) -> Cost:
        target, tiles = self.target, self.target.tiles_per_ipu
        match work:
            case Contraction():
                return plan_contraction(work, target, self._half_partials, budget)
            case Elementwise():
                return _elementwise(work, tiles)
            case Reduction():
                return _reduction(work, tiles)
            case Rearrangement():
                share, _ = spread(work.nbytes, tiles)
                return Cost(
                    sync=SYNC_CYCLES, exchange=_receive_cycles(share), compute=LAUNCH_CYCLES
                )
            case HostWork():
                seconds = host_seconds(work.nbytes, target) + HOST_LATENCY_SECONDS
                return Cost(sync=SYNC_CYCLES, exchange=ceil(seconds * target.clock_hz))


def host_seconds(nbytes: int, target: Target) -> float:
    return HOST_LATENCY_SECONDS + nbytes / target.host_bytes_per_second


def link_cost(nbytes: int, target: Target) -> Cost:
    seconds = LINK_LATENCY_SECONDS + nbytes / target.link_bytes_per_second
    return Cost(sync=SYNC_CYCLES, exchange=ceil(seconds * target.clock_hz))


def _elementwise(work: Elementwise, tiles: int) -> Cost:
    """Large operands lie with the result. The exchange brings small ones, such as a bias."""
    share, _ = spread(work.elements * work.dtype.itemsize, tiles)
    cycles = share / work.dtype.itemsize * work.cycles_per_element
    return Cost(
        sync=SYNC_CYCLES, exchange=EXCHANGE_START_CYCLES, compute=LAUNCH_CYCLES + ceil(cycles)
    )


def _reduction(work: Reduction, tiles: int) -> Cost:
    """Each tile reduces what it holds. Tiles that share a result then exchange their partials."""
    size = work.dtype.itemsize
    share, used = spread(work.results * work.partials * size, tiles)
    local = Cost(sync=SYNC_CYCLES, compute=LAUNCH_CYCLES + share // LOCAL_BYTES_PER_CYCLE)
    if not 0 < work.results < used:
        return local
    partials = ceil(used / work.results) * size
    across_tiles = Cost(
        sync=SYNC_CYCLES,
        exchange=_receive_cycles(partials),
        compute=LAUNCH_CYCLES + partials // LOCAL_BYTES_PER_CYCLE,
        exchange_bytes=partials,
        tiles=work.results,
    )
    return in_turn([local, across_tiles])


def _receive_cycles(nbytes: int) -> int:
    return EXCHANGE_START_CYCLES + nbytes // EXCHANGE_BYTES_PER_CYCLE
