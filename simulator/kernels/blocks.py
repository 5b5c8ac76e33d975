"""Walks a codelet over its operands in blocks that stay in the host's cache."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from simulator.dtypes import Array, Shape
from simulator.expr.codelet import Codelet
from simulator.primitive import Kernel
from simulator.workspace import Workspace

BLOCK_ELEMENTS = 32 << 10


class Walk(NamedTuple):
    """The operands' axes in memory order, with neighbours merged wherever all operands allow."""

    order: tuple[int, ...]
    extents: Shape
    operand_extents: tuple[Shape, ...]  # 1 where the operand is broadcast


def bind_codelet(
    codelet: Codelet, shape: Shape, operands: Sequence[Array], by_rows: bool, space: Workspace
) -> Kernel:
    """`operands` are the inputs and then the outputs. `by_rows` keeps the last axis whole."""
    walk = plan_walk(shape, tuple([(array.shape, array.strides) for array in operands]), by_rows)
    split, step = _block_size(walk.extents, by_rows)
    block = (step, *walk.extents[split + 1 :])
    registers = [
        space.scratch((*block[:-1], 1) if register.narrow else block, register.dtype)
        for register in codelet.registers
    ]
    fills = [
        (array, register.fill)
        for array, register in zip(registers, codelet.registers, strict=True)
        if register.fill is not None
    ]
    padded = [(1,) * (len(shape) - array.ndim) + array.shape for array in operands]
    function, order, extents = codelet.function, walk.order, walk.operand_extents
    permuted = order != tuple(range(len(shape)))

    def arrange(arrays: Sequence[Array]) -> list[Array]:
        for register, value in fills:
            register[...] = value
        if permuted:
            arrays = [a.reshape(p).transpose(order) for a, p in zip(arrays, padded, strict=True)]
        return [array.reshape(own) for array, own in zip(arrays, extents, strict=True)]

    if block == walk.extents:
        return lambda *arrays: function(*arrange(arrays), *registers)

    outer, length = walk.extents[:split], walk.extents[split]
    leading = walk.extents[: split + 1]
    # An operand that is the same for every block, as a bias is, is tiled out to a whole block
    # once: numpy is slow at repeating a short row.
    tiles = {
        at: space.scratch(block, operands[at].dtype)
        for at, own in enumerate(extents)
        if prod(own[: split + 1]) == 1 and own[-1] > 1
    }
    last = length % step
    last_registers = [register[:last] for register in registers]

    def kernel(*arrays: Array) -> None:
        views = arrange(arrays)
        for at, view in enumerate(views):
            if at in tiles:
                tiles[at][...] = view.reshape(view.shape[split:])
            elif view.shape[: split + 1] != leading:
                views[at] = np.broadcast_to(view, leading + view.shape[split + 1 :])
        for index in product(*map(range, outer)):
            for start in range(0, length, step):
                where: tuple[int | slice, ...] = (*index, slice(start, start + step))
                rows = min(step, length - start)
                blocks = [
                    tiles[at][:rows] if at in tiles else view[where]
                    for at, view in enumerate(views)
                ]
                function(*blocks, *(registers if rows == step else last_registers))

    return kernel


@lru_cache(maxsize=1024)
def plan_walk(shape: Shape, layouts: tuple[tuple[Shape, Shape], ...], by_rows: bool) -> Walk:
    """`layouts` are the operands' shapes and strides. The last operand sets the order."""
    rank = len(shape)
    shapes = [(1,) * (rank - len(own)) + own for own, _ in layouts]
    strides = [(0,) * (rank - len(own)) + own for _, own in layouts]
    movable = rank - by_rows
    order = [*sorted(range(movable), key=lambda axis: -strides[-1][axis]), *range(movable, rank)]

    def continues(outer: int, inner: int) -> bool:
        return all(
            own[outer] == own[inner] == 1
            or (min(own[outer], own[inner]) > 1 and steps[outer] == steps[inner] * own[inner])
            for own, steps in zip(shapes, strides, strict=True)
        )

    runs: list[list[int]] = []
    for axis in order[:movable]:
        if shape[axis] > 1:
            if runs and continues(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
    runs = (runs or [[]]) + [[axis] for axis in order[movable:]]

    def merged(own: Shape) -> Shape:
        return tuple([prod([own[axis] for axis in run]) for run in runs])

    return Walk(tuple(order), merged(shape), tuple(map(merged, shapes)))


def _block_size(extents: Shape, by_rows: bool) -> tuple[int, int]:
    """The axis that blocks are cut along, and how much of it each takes."""
    split = 0
    while split < len(extents) - 1 - by_rows and prod(extents[split + 1 :]) > BLOCK_ELEMENTS:
        split += 1
    most = max(1, BLOCK_ELEMENTS // prod(extents[split + 1 :]))
    count = -(-extents[split] // most)
    return split, -(-extents[split] // count)
