"""Binds a step to generated kernels. The whole step is one call from Python, without the GIL."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from engine.jit.builder import WORD, Code
from engine.jit.calls import Call, Table, Word, invoke
from engine.jit.operand import Operand
from engine.jit.processor import Function, Processor
from simulator.ir.dtypes import FLOAT32, Array, Shape
from simulator.ir.primitive import Kernel, TunedPrimitive
from simulator.ir.workspace import Workspace
from simulator.kernels.views import OnViews
from simulator.primitives.prepared import PlanOnly

MOST_OPERANDS = 48
MOST_ARRAYS = 2 * MOST_OPERANDS  # with scratch
SUMS = MOST_ARRAYS  # the position at which a product shows its epilogue the tile at hand
SHORT_AXIS = 4
# Where numpy's C API has an array's address. Asking for it in Python costs more than a small step.
DATA_OFFSET = object.__basicsize__

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Piece(NamedTuple):
    call: Call
    rows: range
    columns: range

    def share(self, number: int, threads: int, column_grain: int) -> "Piece":
        """The longer side is cut, so that the threads read less twice."""
        if column_grain and len(self.columns) > len(self.rows):
            return self._replace(columns=_share(self.columns, number, threads, column_grain))
        return self._replace(rows=_share(self.rows, number, threads))


@dataclass
class Schedule:
    """The pieces run in order, once for each matrix of the stacks."""

    operand_count: int
    stacks: Sequence[Operand] = ()  # they agree in all axes but the last two
    pieces: list[Piece] = field(default_factory=list)
    scratch_shapes: list[Shape] = field(default_factory=list)
    nanoseconds: float = 0
    column_grain: int = 0  # threads may share a lone piece by multiples of so many columns

    def scratch(self, rows: int, columns: int) -> Operand:
        """A float32 matrix, of which each thread has its own."""
        position = self.operand_count + len(self.scratch_shapes)
        self.scratch_shapes.append((rows, columns))
        return Operand.dense(position, FLOAT32, rows, columns)

    def share(self, number: int, threads: int) -> Table:
        """One thread's work, as `_walker` reads it."""
        extents = self.stacks[0].shape[:-2] if self.stacks else ()
        matrices, pieces = range(prod(extents)), self.pieces
        if len(pieces) == 1 and len(matrices) < threads:
            pieces = [pieces[0].share(number, threads, self.column_grain)]
        else:
            matrices = _share(matrices, number, threads)
        moves = [
            word
            for axis, extent in enumerate(extents)
            for x in self.stacks
            for word in (prod(extents[axis + 1 :]), extent, x.array, x.strides[axis])
            if x.strides[axis]
        ]
        calls: list[Word] = []
        for call, rows, columns in pieces:
            calls += call, rows.start, rows.stop, columns.start, columns.stop
        array_count = self.operand_count + len(self.scratch_shapes)
        tables = Table(moves), Table(calls)
        spans = [word for table in tables for word in (table.address, table.end)]
        return Table([matrices.start, matrices.stop, array_count, *spans], tables)


def _share(whole: range, number: int, threads: int, grain: int = 1) -> range:
    size = -(-len(whole) // (threads * grain)) * grain
    return whole[number * size : (number + 1) * size]


@cache
def _walker(processor: Processor) -> Function:
    code = Code(processor, 2)
    share, objects = code.parameters
    first, stop, array_count, moves, moves_end, calls, calls_end = code.words(share, 7)
    addresses = code.stack((SUMS + 1) * WORD)
    for matrix in code.range(first, stop):
        for at in code.range(0, array_count * WORD, WORD):
            code.store(addresses + at, code.load(code.load(objects + at) + DATA_OFFSET))
        for move in code.range(moves, moves_end, 4 * WORD):
            period, extent, array, stride = code.words(move, 4)
            slot = addresses + array * WORD
            code.store(slot, code.load(slot) + matrix // period % extent * stride)
        for piece in code.range(calls, calls_end, 5 * WORD):
            call, *rectangle = code.words(piece, 5)
            invoke(call, addresses, *rectangle)
    return code.compile()


class Copy(NamedTuple):
    """A dense copy, for a kernel that cannot take an operand as it lies."""

    shape: Shape
    order: Sequence[int]  # of the axes, from the outermost
    multiple: int = 1  # the innermost is padded to this, with zeros

    def bind(self, source: Array, space: Workspace) -> tuple[Array, Callable[[Array], None]]:
        """Its array, and what fills it."""
        *outer, inner = (self.shape[axis] for axis in self.order)
        padded = space.scratch((*outer, inner + -inner % self.multiple), source.dtype)
        copy = padded[..., :inner].transpose(np.argsort(self.order))
        # numpy is slow along a short axis, such as an image's colours.
        planes = [(*[slice(None)] * self.order[-1], at) for at in range(min(inner, SHORT_AXIS))]
        parts = planes if inner == len(planes) and source.shape == self.shape else [()]

        def fill(source: Array) -> None:
            if padded.size > copy.size:
                padded.fill(0)
            for part in parts:
                copy[part] = source[part]

        return copy, fill


@dataclass(frozen=True)
class Generated(PlanOnly, TunedPrimitive):
    """A primitive whose kernel is generated. Its operands are its inputs, and then its outputs."""

    processor: Processor

    @abstractmethod
    def schedule(self, operands: Sequence[Operand]) -> Schedule: ...

    def copies(self, operands: Sequence[Operand]) -> dict[int, Copy]:
        return {}

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], space: Workspace) -> Kernel:
        arrays = [*inputs, *outputs]
        wanted = _copies(self, Operand.all_of(arrays))
        if not wanted:
            return self._launch(arrays, space)
        copies = {at: copy.bind(arrays[at], space) for at, copy in wanted.items()}

        def swapped(arrays: Sequence[Array]) -> list[Array]:
            return [copies[at][0] if at in copies else x for at, x in enumerate(arrays)]

        launch = self._launch(swapped(arrays), space)
        written = [at for at in copies if at >= len(inputs)]

        def kernel(*arrays: Array) -> None:
            for at, (_, fill) in copies.items():
                fill(arrays[at])
            launch(*swapped(arrays))
            for at in written:
                arrays[at][...] = copies[at][0]

        return kernel

    def _launch(self, arrays: Sequence[Array], space: Workspace) -> Kernel:
        schedule = _schedule(self, Operand.all_of(arrays))
        threads = space.threads_for(schedule.nanoseconds)
        entry = Entry(_walker(self.processor).address)

        def bind_share(numbers: slice) -> Kernel:
            share = schedule.share(numbers.start, threads)
            scratch = [space.scratch(shape, FLOAT32) for shape in schedule.scratch_shapes]
            return OnViews(entry, lambda *arrays: (share, _objects(*arrays, *scratch)))

        return space.spread(bind_share, threads, threads)


def _objects(*arrays: Array) -> Table:
    return Table(map(id, arrays), arrays)


@lru_cache(maxsize=1024)
def _copies(primitive: Generated, operands: tuple[Operand, ...]) -> dict[int, Copy]:
    return primitive.copies(operands)


@lru_cache(maxsize=1024)
def _schedule(primitive: Generated, operands: tuple[Operand, ...]) -> Schedule:
    return primitive.schedule(operands)
