"""What every primitive declares: its shape rule, its kernel, its cost and how it carries samples.

A primitive is a frozen dataclass whose fields are its parameters, so that equal primitives on the
same inputs can be merged. Its axes are never negative, and it has no optional inputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from simulator.ir.dtypes import Array
from simulator.ir.program import Node, Program, TensorType, Value
from simulator.ir.samples import Labels, SamplesMix
from simulator.ir.work import Work
from simulator.ir.workspace import Heap, Workspace

Kernel = Callable[..., object]  # takes the inputs and then the outputs, and fills the outputs


class Primitive(ABC):
    pure: ClassVar[bool] = True  # false if it is random: then never folded, merged or repeated
    keeps_every_element: ClassVar[bool] = False  # a view of all of its input, each element once
    fetches_ahead: ClassVar[bool] = False  # it reads its next weights while it computes

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def repeatable(self) -> bool:
        """Whether running it twice on the same inputs gives the same results."""
        return self.pure and all(
            node.primitive.repeatable for body in self.bodies for node in body.nodes
        )

    @abstractmethod
    def infer(self, inputs: Sequence[Value]) -> list[TensorType]:
        """The types of the results. Raises DeviceError for inputs that it cannot take."""

    @abstractmethod
    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        """The results, of exactly the inferred types. The inputs may have any strides."""

    @abstractmethod
    def work(self, node: Node) -> list[Work]:
        """What the chip does for it, phase after phase."""

    def samples(self, node: Node, labels: Sequence[Labels]) -> list[Labels]:
        """The sample labels of the results, from those of the inputs."""
        raise SamplesMix("it is not known to keep samples apart")

    @property
    def bodies(self) -> tuple[Program, ...]:
        """The programs nested in it."""
        return ()

    def with_bodies(self, bodies: Sequence[Program]) -> Self:
        return self

    def memory_order(self, node: Node, inputs: Sequence[Array]) -> Sequence[int] | None:
        """The axes of its results from outermost to innermost in host memory. None is C order."""
        return None

    def overwrites(self, node: Node) -> Iterable[tuple[int, int]]:
        """Pairs of an input and an output that its kernel allows to be one array."""
        return ()

    def joins_rows(self, node: Node) -> bool:
        """Whether it is a product by its second input, which could as well take the rows of
        several runs, stacked into matrices."""
        return False

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], space: Workspace) -> Kernel:
        """A kernel for arrays with the shapes and strides of these, which it must not keep."""
        count = len(inputs)

        def kernel(*arrays: Array) -> None:
            for output, result in zip(arrays[count:], self.compute(arrays[:count]), strict=True):
                output[...] = result

        return kernel


class TunedPrimitive(Primitive):
    """A primitive on the hot path. Its one kernel is a bound one, which allocates nothing."""

    @abstractmethod
    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], space: Workspace) -> Kernel:
        """See `Primitive.bind`."""

    def compute(self, inputs: Sequence[Array]) -> list[Array]:
        types = self.infer([Value(array.shape, array.dtype) for array in inputs])
        outputs = [np.empty(*type) for type in types]
        if any(output.size for output in outputs):
            self.bind(inputs, outputs, Heap())(*inputs, *outputs)
        return outputs
