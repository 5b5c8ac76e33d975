"""Runs several plans in lockstep, so that each weight is read once for all of their rows.

A row of a product depends on no other row, so this needs no proof and no padding. Each run keeps
its own plan, for its own shapes. They take turns in the one arena: a run goes on to its next
product, sets aside the little that it still needs, such as a residual, and gives way.

    run A   embed | . . . . . . . |          | attend | . . . . . . . |
    run B   . . . | embed | . . . |          | . . . .| attend | . . .|
    joint                         | A+B @ W1 |                        | A+B @ W2 ...
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise

from engine.plan.bound import BoundProgram, KernelFault, Meeting
from engine.plan.meetings import row_count
from engine.plan.space import ArenaSpace
from simulator.device import Device
from simulator.ir.dtypes import Array
from simulator.ir.program import Node
from simulator.kernels.arena import Allocator, ArenaFull

# A joined run is the work, and the memory, of one request with about so many rows. Products are no
# faster for having more.
JOINED_ROWS = 384


class _Run:
    """One plan on its way. While it waits at a meeting, another may use the arena."""

    meeting: Meeting
    weight: Hashable  # runs that wait with equal ones go together
    rows: dict[int, Array]  # the product's operands that are not constants, by position

    def __init__(self, bound: BoundProgram, inputs: Sequence[Array]) -> None:
        self.outcome: list[Array] | KernelFault | None = None
        self._bound = bound
        self._arrays = bound.begin(inputs)
        self._meetings = iter(bound.meetings)
        self._advance(0)

    def resume(self, product: Array) -> None:
        for memory, saved in zip(self.meeting.live, self._saved, strict=True):
            memory[...] = saved
        result = self._arrays[self.meeting.node.outputs[0]]
        result[...] = product.reshape(result.shape)
        self._advance(self.meeting.step + 1)

    def _advance(self, first_step: int) -> None:
        bound, meeting = self._bound, next(self._meetings, None)
        try:
            bound.take(bound.steps[first_step : meeting.step if meeting else None], self._arrays)
        except KernelFault as fault:
            self.outcome = fault
            return
        if meeting is None:
            self.outcome = bound.end(self._arrays)
            return
        operands = meeting.node.inputs
        self.meeting = meeting
        self.weight = (meeting.node.primitive, *[value.constant for value in operands])
        self.rows = {at: self._arrays[x].copy() for at, x in enumerate(operands) if not x.constant}
        self._saved = [memory.copy() for memory in meeting.live]


def run_joined(
    plans: Sequence[tuple[BoundProgram, Sequence[Array]]], device: Device
) -> list[list[Array] | KernelFault]:
    """The outputs of each plan for its inputs. One that fails, fails alone."""
    runs = [_Run(bound, inputs) for bound, inputs in plans]
    while waiting := [run for run in runs if run.outcome is None]:
        hindmost = min(waiting, key=lambda run: run.meeting.step)
        group = [run for run in waiting if run.weight == hindmost.weight]
        for run, product in zip(group, _multiply(group, device), strict=True):
            run.resume(product)
    return [run.outcome for run in runs if run.outcome is not None]


def _multiply(group: Sequence[_Run], device: Device) -> list[Array]:
    """Each run's rows of one product. They hold until the next."""
    edges = list(accumulate([row_count(run.meeting.node) for run in group], initial=0))
    shares = [slice(*share) for share in pairwise(edges)]
    node, arena = group[0].meeting.node, device.joint_arena
    while True:
        space = ArenaSpace(arena.memory, Allocator(arena.memory.size), device.team)
        try:
            *operands, result = _stacks(node, edges[-1], space)
            kernel = node.primitive.bind(operands, [result], space)
            break
        except ArenaFull as full:
            arena.grow(full.needed_bytes)
    for run, share in zip(group, shares, strict=True):
        for at, rows in run.rows.items():
            operands[at][share] = rows.reshape(-1, rows.shape[-1])
    kernel(*operands, result)
    return [result[share] for share in shares]


def _stacks(node: Node, rows: int, space: ArenaSpace) -> list[Array]:
    """The node's inputs and its result, each a constant or else room for so many rows."""
    return [
        value.constant.array
        if value.constant
        else space.scratch((rows, value.shape[-1]), value.dtype)
        for value in node.inputs + node.outputs
    ]
