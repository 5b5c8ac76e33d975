"""A matmul, a convolution or a pool, with constant weights and an epilogue."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from engine.jit.builder import UINT8
from engine.jit.driver import product_call
from engine.jit.launch import Copy, Generated, Piece, Schedule
from engine.jit.operand import Operand, merge_axes
from engine.jit.rows import NO_WINDOW, Rows
from engine.jit.tile import Tiling
from simulator.expr.tree import Placeholder
from simulator.ir.dtypes import Array, Shape
from simulator.ir.program import Node, TensorType, Value
from simulator.ir.window import Window, channels_last
from simulator.kernels.arena import aligned_empty
from simulator.kernels.pieces import FLOPS_PER_NANOSECOND
from simulator.primitives.map import Map
from simulator.primitives.prepared import PlanOnly

IDENTITY = Map((Placeholder(1),))


@dataclass(frozen=True)
class PackPanels(PlanOnly):
    """[columns, channels, *window] weights as bytes, with a row for each panel.

    Any other inputs are [columns, steps], such as the scales of blocks.
    """

    tiling: Tiling

    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        return [TensorType(self._shape(inputs[0].shape), UINT8)]

    def _shape(self, weights: Shape) -> Shape:
        (columns, channels, *window), (_, format, _), width = (
            weights,
            self.tiling,
            self.tiling.width,
        )
        steps = prod(window) * -(-channels // format.step)
        return -(-columns // width), steps * format.step_bytes * width

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        format, width = self.tiling.format, self.tiling.width
        panels = aligned_empty(self._shape(inputs[0].shape), UINT8)
        for number, panel in enumerate(panels):
            weights, *others = (x[number * width : (number + 1) * width] for x in inputs)
            steps = [self._in_steps(weights, format.step), *(self._in_steps(x, 1) for x in others)]
            panel[...] = format.pack(*steps).ravel().view(UINT8)
        return [panels]

    def _in_steps(self, part: Array, step: int) -> Array:
        """[steps, step, width], padded with zeros."""
        columns, channels, *window = part.shape
        padded = np.zeros((*window, channels + -channels % step, self.tiling.width), part.dtype)
        padded[..., :channels, :columns] = part.transpose(*range(2, part.ndim), 1, 0)
        return padded.reshape(-1, step, self.tiling.width)


@dataclass(frozen=True)
class TiledProduct(Generated):
    """Takes `x`, the panels, and what the epilogue needs after the sums.

    With a window, `x` is [batch, channels, *spatial]. Without, it is [..., depth].
    """

    tiling: Tiling
    columns: int
    window: Window = NO_WINDOW
    fill: float = 0  # what padding holds
    epilogue: Map = IDENTITY

    @property
    def name(self) -> str:
        return "TiledConvolution" if self.window.size else "TiledMatMul"

    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        x, _, *others = inputs
        if self.window.size:
            shape = (x.shape[0], self.columns, *self.window.positions(x.shape[2:]))
        else:
            shape = (*x.shape[:-1], self.columns)
        return self.epilogue.infer([Value(shape, self.tiling.format.sum_type), *others])

    def memory_order(self, node: Node, inputs: Sequence[Array]) -> Sequence[int] | None:
        return self._order(inputs[0].ndim) if self.window.size else None

    def overwrites(self, node: Node) -> Iterable[tuple[int, int]]:
        return [(at, 0) for at in range(2, len(node.inputs))]

    def joins_rows(self, node: Node) -> bool:
        constants = [value for value in node.inputs[2:] if value.constant]
        return not self.window.size and all(prod(x.shape[:-1]) == 1 for x in constants)

    def copies(self, operands: Sequence[Operand]) -> dict[int, Copy]:
        x, _, *others = operands
        order, format = self._order(len(x.shape)), self.tiling.format
        multiple = self.tiling.width if format.is_depthwise else format.step
        found = {
            other.array: Copy(others[-1].shape, order)
            for other in others
            if len(self._as_matrix(other, others[-1]).shape) > 2
        }
        if x.shape[order[-1]] % multiple or not x.is_dense_along(order[-1]):
            found[x.array] = Copy(x.shape, order, multiple)
        return found

    def schedule(self, operands: Sequence[Operand]) -> Schedule:
        x, panels, *others = operands
        rows = Rows(x.transposed(self._order(len(x.shape))), self.window, self.fill)
        matrices = [self._as_matrix(other, others[-1]) for other in others]
        schedule = Schedule(len(operands), column_grain=self.tiling.width)
        depth = prod(self.window.size) * (
            1 if self.tiling.format.is_depthwise else rows.x.shape[-1]
        )
        row_count = matrices[-1].shape[0]
        # With few rows, the time goes on reading the weights.
        schedule.nanoseconds = 2 * max(row_count, 8) * depth * self.columns / FLOPS_PER_NANOSECOND
        call = product_call(self.tiling, rows, panels, self.epilogue, matrices, schedule)
        schedule.pieces.append(Piece(call, range(row_count), range(self.columns)))
        return schedule

    def _order(self, rank: int) -> Sequence[int]:
        return channels_last(rank) if self.window.size else range(rank)

    def _as_matrix(self, operand: Operand, out: Operand) -> Operand:
        """Or with more axes, if its rows are not evenly spaced."""
        whole = operand.broadcast_to(out.shape).transposed(self._order(len(out.shape)))
        return merge_axes([whole], keep_last=True)[0]
