"""What a kernel may ask for while it is being bound."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from simulator.ir.dtypes import Array, DType, Shape
from simulator.ir.program import Program

Routine = Callable[[Sequence[Array]], list[Array]]


class Workspace(ABC):
    @abstractmethod
    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """A C-ordered array that is the kernel's own during a call. It keeps nothing between."""

    @abstractmethod
    def routine(self, body: Program) -> Routine:
        """A way to run a nested program. The arrays that it returns are the caller's."""

    def threads_for(self, nanoseconds: float) -> int:
        """How many threads should share work that would take one of them about so long."""
        return 1

    def spread(
        self, bind_share: Callable[[slice], Callable[..., object]], count: int, threads: int
    ) -> Callable[..., object]:
        """One kernel that does `count` jobs, from a kernel for each thread's share of them."""
        return bind_share(slice(0, count))


class Heap(Workspace):
    """The workspace of a kernel that is called once, as in constant folding."""

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def routine(self, body: Program) -> Routine:
        return lambda inputs: [array.copy() for array in interpret(body, inputs)]


def interpret(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """Run a program one primitive at a time, with no plan. This defines what it means."""
    arrays = {value: value.constant.evaluate() for value in program.constants if value.constant}
    arrays.update(zip(program.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for node in program.nodes:
            results = node.primitive.compute([arrays[value] for value in node.inputs])
            arrays.update(zip(node.outputs, map(np.asarray, results), strict=True))
    return [arrays[value] for value in program.outputs]
