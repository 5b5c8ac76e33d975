"""What each kind of work costs on a target."""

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
from simulator.chip.planner import Planning, plan_contraction
from simulator.chip.target import Target
from simulator.ir.work import Contraction, Elementwise, HostWork, Rearrangement, Reduction, Work

LINK_LATENCY_SECONDS = 0.65e-6
HOST_LATENCY_SECONDS = 8.8e-6


def price_phase(work: Work, target: Target, planning: Planning) -> Cost:
    tiles = target.tiles_per_ipu
    match work:
        case Contraction():
            return plan_contraction(work, target, planning)
        case Elementwise():
            return _elementwise(work, tiles)
        case Reduction():
            return _reduction(work, tiles)
        case Rearrangement():
            share, _ = spread(work.nbytes, tiles)
            return Cost(sync=SYNC_CYCLES, exchange=_receive_cycles(share), compute=LAUNCH_CYCLES)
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
