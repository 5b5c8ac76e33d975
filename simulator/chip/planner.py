"""Splits a matmul or a convolution over the tiles, within a budget of memory.

Each tile gets one block of the groups x rows x depth x columns of multiply-adds. It receives the
block's two operands, lays them out for its matrix units and multiplies them; if the depth was
split, tiles then exchange partial sums and add them. Every split is priced at once, as arrays. If
the fastest needs more than the budget, each tile works through its block in several passes.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simulator.chip.cost import (
    EXCHANGE_BYTES_PER_CYCLE,
    EXCHANGE_START_CYCLES,
    FREE,
    LAUNCH_CYCLES,
    LOCAL_BYTES_PER_CYCLE,
    SYNC_CYCLES,
    Cost,
)
from simulator.chip.target import Target
from simulator.ir.dtypes import Array
from simulator.ir.work import Contraction

WORKERS = 6  # they take turns, so one cycle of a worker is six of its tile
WIDE_PARTIAL_UNITS = 8  # the matrix units that can add halves into float32 partials
UNIT_DEPTH_BYTES = 32  # of a row, that the units take at a time: 16 halves or 8 floats
WEIGHT_LOAD_CYCLES = 170  # to load the units' weights and fill their pipeline
VECTOR_BYTES_PER_CYCLE = 4  # of multiply-adds without the units, as in a depthwise convolution
SHORTLIST = 6  # the splits that are tried with passes

# Ways to split one axis: dense where rounding matters, and then about a third apart.
_LADDER = np.unique(np.round(2 ** np.arange(0, 11, 0.4)))
# A block's axis is cut into its extent to one of these powers.
_POWERS = (0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1)


class _Problem(NamedTuple):
    work: Contraction
    tiles: int
    units: int
    operand_bytes: int
    partial_bytes: int

    @property
    def extents(self) -> Array:
        work = self.work
        return np.array([[work.groups], [work.rows], [work.depth], [work.columns]], float)


class _Plans(NamedTuple):
    """The fields of `Cost`, each with an entry for every plan."""

    sync: Array
    exchange: Array
    compute: Array
    exchange_bytes: Array
    temporary_bytes: Array
    tiles: Array

    @property
    def cycles(self) -> Array:
        cycles: Array = self.sync + self.exchange + self.compute
        return cycles

    @property
    def working_bytes(self) -> Array:
        return self.exchange_bytes + self.temporary_bytes

    def cost_of(self, plan: int) -> Cost:
        return Cost(**{name: int(values[plan]) for name, values in self._asdict().items()})


def plan_contraction(work: Contraction, target: Target, half_partials: bool, budget: int) -> Cost:
    """The fastest plan that needs at most `budget` bytes on a tile, or else the smallest."""
    if not work.groups * work.rows * work.depth * work.columns:
        return FREE
    units, operand_bytes, partial_bytes = target.matrix_units, 4, 4
    if work.dtype.itemsize <= 2:  # narrow integers go through the units as halves
        operand_bytes = 2
        if half_partials:
            partial_bytes = 2
        else:
            units = WIDE_PARTIAL_UNITS
    problem = _Problem(work, target.tiles_per_ipu, units, operand_bytes, partial_bytes)
    cost, _ = _in_one_pass(problem)
    if cost.working_bytes > budget:
        spare_bits = max(0, budget.bit_length() - 3)  # rounded down, so that layers share plans
        cost = _in_passes(problem, budget >> spare_bits << spare_bits)
    return cost.repeated(work.repeats)


@lru_cache(maxsize=4096)
def _in_one_pass(problem: _Problem) -> tuple[Cost, Array]:
    """The fastest plan, and the splits that come closest to it."""
    splits = np.minimum(_splits(problem.tiles, problem.work.groups > 1), problem.extents)
    plans = _price(problem, splits, np.ones((4, 1)))
    order = np.argsort(plans.cycles, kind="stable")[:SHORTLIST]
    return plans.cost_of(order[0]), splits[:, order]


@lru_cache(maxsize=4096)
def _in_passes(problem: _Problem, budget: int) -> Cost:
    _, shortlist = _in_one_pass(problem)
    blocks = problem.extents.ravel() / shortlist.min(axis=1)
    counts = [sorted({round(extent**power) for power in _POWERS}) for extent in blocks.tolist()]
    passes = np.array(np.meshgrid(*counts), float).reshape(4, -1)
    splits = shortlist.repeat(passes.shape[1], axis=1)
    plans = _price(problem, splits, np.tile(passes, shortlist.shape[1]))
    excess = np.maximum(plans.working_bytes - budget, 0)
    return plans.cost_of(np.lexsort([plans.cycles, excess])[0])


@lru_cache(maxsize=64)
def _splits(tiles: int, grouped: bool) -> Array:
    """Columns of splits of groups, rows, depth and columns. One axis takes the tiles left over."""
    depth, columns = (axis.ravel() for axis in np.meshgrid(_LADDER, _LADDER))
    ones, rest = np.ones_like(depth), tiles // (depth * columns)
    found = [[ones, rest, depth, columns], [ones, columns, depth, rest]]
    if grouped:
        few = _LADDER[::2]
        groups, depth, columns = (axis.ravel() for axis in np.meshgrid(_LADDER, few[:3], few))
        rest = tiles // (groups * depth * columns)
        found += [[groups, rest, depth, columns], [rest, groups, depth, columns]]
    splits = np.concatenate(found, axis=1)
    return np.ascontiguousarray(splits[:, splits.all(axis=0)])


def _price(problem: _Problem, splits: Array, passes: Array) -> _Plans:
    """`splits` and `passes` have a row for each axis, and a column for each plan."""
    work, operand_bytes, partial_bytes = problem.work, problem.operand_bytes, problem.partial_bytes
    groups, rows, depth, columns = np.ceil(problem.extents / (splits * passes))
    _, splits_rows, splits_depth, splits_columns = splits > 1
    _, _, depth_passes, _ = passes
    pass_count = passes.prod(axis=0)

    # A square patch of a convolution's rows reads each input once, and a border around it.
    inputs = np.minimum(rows, (np.sqrt(rows) + work.taps**0.5 - 1) ** 2 / work.taps)
    left, right = (groups * depth * extent * operand_bytes for extent in (inputs, columns))
    # Two neighbouring tiles that want the same operand receive it at twice the rate.
    paired = np.maximum(left * splits_columns, right * splits_rows) / 2
    receive = EXCHANGE_START_CYCLES + (left + right - paired) / EXCHANGE_BYTES_PER_CYCLE
    lay_out = (left + right) / LOCAL_BYTES_PER_CYCLE
    multiply = LAUNCH_CYCLES + lay_out + groups * _multiply_cycles(problem, rows, depth, columns)

    partials = groups * rows * columns * partial_bytes
    reductions = splits_depth * pass_count / depth_passes
    gather = EXCHANGE_START_CYCLES + partials / EXCHANGE_BYTES_PER_CYCLE
    add = LAUNCH_CYCLES + partials / LOCAL_BYTES_PER_CYCLE
    return _Plans(
        sync=(pass_count + reductions) * SYNC_CYCLES,
        exchange=pass_count * receive + reductions * gather,
        compute=pass_count * multiply + reductions * add,
        exchange_bytes=np.maximum(left + right, partials * splits_depth),
        temporary_bytes=partials,
        tiles=splits.prod(axis=0),
    )


def _multiply_cycles(problem: _Problem, rows: Array, depth: Array, columns: Array) -> Array:
    """The units hold a patch of one operand while the other streams past, in the better order."""
    size = problem.operand_bytes

    def on_units(streamed: Array, held: Array) -> Array:
        loads = np.ceil(depth * size / UNIT_DEPTH_BYTES) * np.ceil(held / problem.units)
        stream = np.ceil(streamed / WORKERS) * WORKERS * 2 * size
        cycles: Array = loads * (WEIGHT_LOAD_CYCLES + stream)
        return cycles

    on_vectors = rows * columns * (depth * size / VECTOR_BYTES_PER_CYCLE + 1)
    best: Array = np.minimum(
        np.minimum(on_units(rows, columns), on_units(columns, rows)), on_vectors
    )
    return best
