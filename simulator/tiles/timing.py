"""What each kind of work costs on a target."""

from functools import lru_cache
from math import ceil, sqrt

from simulator.target import Target
from simulator.tiles.cost import (
    EXCHANGE_BYTES_PER_CYCLE,
    EXCHANGE_START_CYCLES,
    LAUNCH_CYCLES,
    LOCAL_BYTES_PER_CYCLE,
    SYNC_CYCLES,
    Cost,
    in_turn,
)
from simulator.tiles.memory import spread
from simulator.tiles.planner import plan_contraction
from simulator.work import Contraction, Elementwise, HostWork, Rearrangement, Reduction, Work

LINK_LATENCY_SECONDS = 0.65e-6
HOST_LATENCY_SECONDS = 8.8e-6
RECEIVE_BUFFER_BYTES = 8 << 10  # work that streams through its operands takes them in pieces


def price(work: Work, target: Target, half_partials: bool, budget: int) -> Cost:
    """`budget` is the memory of a tile that a plan may use."""
    tiles = target.tiles_per_ipu
    match work:
        case Contraction():
            return plan_contraction(work, target, half_partials, budget)
        case Elementwise():
            return _elementwise(work, tiles)
        case Reduction():
            return _reduction(work, tiles)
        case Rearrangement(nbytes):
            share, _ = spread(nbytes, tiles)
            return Cost(SYNC_CYCLES, _receive_cycles(share), LAUNCH_CYCLES)
        case HostWork(nbytes):
            seconds = host_seconds(nbytes, target) + HOST_LATENCY_SECONDS
            return Cost(SYNC_CYCLES, ceil(seconds * target.clock_hz))


def host_seconds(nbytes: int, target: Target) -> float:
    return HOST_LATENCY_SECONDS + nbytes / target.host_bytes_per_second


def link_cost(nbytes: int, target: Target) -> Cost:
    seconds = LINK_LATENCY_SECONDS + nbytes / target.link_bytes_per_second
    return Cost(SYNC_CYCLES, ceil(seconds * target.clock_hz))


@lru_cache(maxsize=1024)
def _elementwise(work: Elementwise, tiles: int) -> Cost:
    share, _ = spread(work.elements * work.dtype.itemsize, tiles)
    cycles = share / work.dtype.itemsize * work.cycles_per_element
    return Cost(SYNC_CYCLES, 0, LAUNCH_CYCLES + ceil(cycles))


@lru_cache(maxsize=1024)
def _reduction(work: Reduction, tiles: int) -> Cost:
    """With fewer results than tiles, several tiles share each result, and a second round adds."""
    sharers = max(1, min(tiles // max(1, work.results), int(sqrt(work.partials))))
    results = ceil(work.results * sharers / tiles)
    used = min(tiles, work.results * sharers)

    def one_round(partials: int) -> Cost:
        nbytes = results * partials * work.dtype.itemsize
        compute = LAUNCH_CYCLES + nbytes // LOCAL_BYTES_PER_CYCLE
        buffer = min(nbytes, RECEIVE_BUFFER_BYTES)
        return Cost(SYNC_CYCLES, _receive_cycles(nbytes), compute, buffer, 0, used)

    first = one_round(ceil(work.partials / sharers))
    return in_turn([first, one_round(sharers)]) if sharers > 1 else first


def _receive_cycles(nbytes: int) -> int:
    return EXCHANGE_START_CYCLES + nbytes // EXCHANGE_BYTES_PER_CYCLE
