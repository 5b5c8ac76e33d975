"""Gives every value of a program a place in the arena, and binds each kernel to those places."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from simulator.ir.dtypes import Array, DType, Shape
from simulator.ir.errors import DeviceError
from simulator.ir.primitive import Kernel
from simulator.ir.program import Node, Program, TensorType, Value
from simulator.ir.workspace import Routine, Workspace
from simulator.kernels.arena import Allocator
from simulator.kernels.team import Team
from simulator.kernels.views import settled
from simulator.primitives.relayout import Relayout
from simulator.primitives.view import View

SHARE_NANOSECONDS = 100_000  # less work than this does not repay waking a thread


class KernelFault(Exception):
    """A kernel refused its data. `inputs` names the program's inputs that the data came from."""

    def __init__(self, message: str, inputs: list[str]) -> None:
        super().__init__(message)
        self.inputs = inputs


class _Step(NamedTuple):
    kernel: Kernel
    operands: tuple[Value, ...]  # none, if the kernel has them already
    node: Node


@dataclass
class BoundProgram:
    """Ready to run. The inputs and outputs stay outside the arena, so that neither is copied."""

    program: Program
    arrays: dict[Value, Array] = field(default_factory=dict)  # constants, and views of the arena
    fresh: list[Value] = field(default_factory=list)  # outputs, allocated for each run
    late_views: list[tuple[Callable[[Array], Array], Value, Value]] = field(default_factory=list)
    steps: list[_Step] = field(default_factory=list)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = self.arrays.copy()
        for value, array in zip(self.program.inputs, inputs, strict=True):
            arrays[value] = (
                array if array.flags.c_contiguous and array.flags.aligned else array.copy()
            )
        unclaimed = {value: np.empty(value.shape, value.dtype) for value in self.fresh}
        arrays.update(unclaimed)
        for view, source, result in self.late_views:
            arrays[result] = view(arrays[source])
        for kernel, operands, node in self.steps:
            try:
                kernel(*map(arrays.__getitem__, operands))
            except (DeviceError, KernelFault) as fault:
                names = [value.name for value in self.program.inputs_reaching(node)]
                raise KernelFault(f"{node.origins[0]}: {fault}", names) from fault
        return [
            unclaimed.pop(value) if value in unclaimed else arrays[value].copy()
            for value in self.program.outputs
        ]


@dataclass(eq=False)
class _Buffer:
    span: tuple[int, int]
    holders: int = 0  # the live values that are views of it


class Lasting(Protocol):
    """What outlasts a binding."""

    bodies_run: Counter[Program]

    def tuned(self, program: Program) -> Program: ...


class Binder(Workspace):
    """Binds one program in a single sweep. Memory is taken when a value is made, and given back
    after the last reader of its last view."""

    def __init__(self, memory: Array, allocator: Allocator, team: Team, plan: Lasting) -> None:
        self._memory = memory
        self._allocator = allocator
        self._team = team
        self._plan = plan
        self._threads = team.size  # but one inside a thread's share
        self._arrays: dict[Value, Array] = {}
        self._buffers: dict[Value, _Buffer] = {}
        self._late: set[Value] = set()  # their arrays here only show the shape and strides
        self._scratch: list[tuple[int, int]] = []

    def bind(self, program: Program) -> BoundProgram:
        program = self._plan.tuned(program)
        self._bound = BoundProgram(program)
        self._outputs = set(program.outputs)
        self._arrays = {
            value: value.constant.array for value in program.constants if value.constant
        }
        for value in program.inputs:
            self._stand_in(value)
        for at, node in enumerate(program.nodes):
            dying = {v for v in node.inputs + node.outputs if program.last_reads.get(v, at) == at}
            if isinstance(node.primitive, View):
                self._view(node, node.primitive)
            else:
                self._step(node, dying)
            self._release(dying)
        self._release(list(self._buffers))
        wanted = self._outputs.union(*(step.operands for step in self._bound.steps))
        self._bound.arrays = {value: self._arrays[value] for value in wanted - self._late}
        return self._bound

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        array, span = self._allocate(TensorType(shape, dtype))
        self._scratch.append(span)
        return array

    def routine(self, body: Program) -> Routine:
        # A body leaves nothing in the arena, so scratch that must outlast a call is taken first.
        bodies_run = self._plan.bodies_run
        bound = Binder(self._memory, self._allocator, self._team, self._plan).bind(body)

        def counted(inputs: Sequence[Array]) -> list[Array]:
            bodies_run[body] += 1
            return bound(inputs)

        return counted

    def threads_for(self, nanoseconds: float) -> int:
        return max(1, min(self._threads, int(nanoseconds // SHARE_NANOSECONDS)))

    def spread(self, bind_share: Callable[[slice], Kernel], count: int, threads: int) -> Kernel:
        threads = min(threads, count)
        if threads == 1:
            return bind_share(slice(0, count))
        edges = [-(-count * at // threads) for at in range(threads + 1)]
        self._threads = 1
        kernels = [bind_share(slice(*share)) for share in pairwise(edges)]
        self._threads = self._team.size
        return partial(self._team.run, kernels)

    def _step(self, node: Node, dying: Collection[Value]) -> None:
        inputs = [self._arrays[value] for value in node.inputs]
        order = node.primitive.memory_order(node, inputs)
        reusable = self._reusable(node, dying, order)
        for at, value in enumerate(node.outputs):
            if order is None and value in self._outputs:
                self._stand_in(value)
                self._bound.fresh.append(value)
            elif at in reusable:
                self._hold(value, self._arrays[reusable[at]], self._buffers[reusable[at]])
            else:
                array, span = self._allocate(value.type, order)
                self._hold(value, array, _Buffer(span))
        if any(value.size for value in node.outputs):
            outputs, operands = [self._arrays[v] for v in node.outputs], node.inputs + node.outputs
            kernel = node.primitive.bind(inputs, outputs, self)
            if self._late.isdisjoint(operands):
                kernel, operands = settled(kernel, inputs + outputs), ()
            self._bound.steps.append(_Step(kernel, operands, node))
        while self._scratch:
            self._allocator.give_back(self._scratch.pop())

    def _reusable(
        self, node: Node, dying: Collection[Value], order: Sequence[int] | None
    ) -> dict[int, Value]:
        """For each output that can have one, an input whose memory it takes over."""
        found: dict[int, Value] = {}
        for read, written in node.primitive.overwrites(node):
            x = node.inputs[read]
            if (
                x in dying
                and x in self._buffers
                and self._buffers[x].holders == node.inputs.count(x) == 1
                and x.type == node.outputs[written].type
                and x not in found.values()
                and self._arrays[x].transpose(order or range(x.ndim)).flags.c_contiguous
                and self._arrays[x].flags.writeable  # a broadcast is not
            ):
                found.setdefault(written, x)
        return found

    def _view(self, node: Node, primitive: View) -> None:
        [source], [result] = node.inputs, node.outputs
        try:
            array = primitive.view(self._arrays[source])
        except ValueError:
            dense = Value(*source.type)
            self._step(Node(Relayout(tuple(range(source.ndim))), (source,), (dense,)), ())
            self._view(node.reading({source: dense}), primitive)
            self._release([dense])
            return
        self._hold(result, array, self._buffers.get(source))
        if source in self._late:
            self._late.add(result)
            self._bound.late_views.append((primitive.view, source, result))

    def _stand_in(self, value: Value) -> None:
        self._arrays[value] = np.empty(value.shape, value.dtype)
        self._late.add(value)

    def _allocate(
        self, type: TensorType, order: Sequence[int] | None = None
    ) -> tuple[Array, tuple[int, int]]:
        shape = type.shape if order is None else tuple(type.shape[axis] for axis in order)
        if type.dtype.hasobject:  # strings are Python objects, which raw memory cannot hold
            span, array = self._allocator.take(0), np.empty(shape, type.dtype)
        else:
            span = self._allocator.take(prod(shape) * type.dtype.itemsize)
            array = np.ndarray(shape, type.dtype, self._memory.data, span[0])
        return array if order is None else array.transpose(np.argsort(order)), span

    def _hold(self, value: Value, array: Array, buffer: _Buffer | None) -> None:
        self._arrays[value] = array
        if buffer:
            buffer.holders += 1
            self._buffers[value] = buffer

    def _release(self, values: Collection[Value]) -> None:
        for value in values:
            if buffer := self._buffers.pop(value, None):
                buffer.holders -= 1
                if not buffer.holders:
                    self._allocator.give_back(buffer.span)
