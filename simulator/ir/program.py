"""The device program: a list of primitives over tensors whose shapes are all known.

Every value is made once, and before its uses. A pass never edits a program: it builds another,
which shares the nodes that did not change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Literal, NamedTuple

from simulator.ir.dtypes import DType, Shape

if TYPE_CHECKING:
    from simulator.ir.constant import Constant
    from simulator.ir.primitive import Primitive

# "recomputed" is on the copy that makes a value a second time.
Mark = Literal["checkpoint", "recompute", "recomputed"] | None


class TensorType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False, slots=True)
class Value:
    """A tensor, told apart by identity. Its name is for people, and need not be unique."""

    shape: Shape
    dtype: DType
    name: str = ""
    constant: Constant | None = None

    @classmethod
    def of(cls, constant: Constant, name: str = "") -> Value:
        return cls(*constant.type, name, constant)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Hints(NamedTuple):
    """What a model asks of the chip for one of its nodes. None leaves it to the compiler."""

    ipu: int | None = None
    memory_proportion: float | None = None
    half_partials: bool | None = None


NO_HINTS = Hints()


class Origin(NamedTuple):
    """A node of the user's model."""

    name: str
    operator: str
    built_at: str = ""  # the file and line that made it, where the model records that
    hints: Hints = NO_HINTS

    def __str__(self) -> str:
        built = f", built at {self.built_at}" if self.built_at else ""
        return f"node {self.name!r} ({self.operator}{built})"


@dataclass(eq=False, slots=True)
class Node:
    """Never changed. It is not frozen only because that makes one four times as slow to build."""

    primitive: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origins: tuple[Origin, ...] = ()
    mark: Mark = None

    @property
    def hints(self) -> Hints:
        """Those of the first node that it came from, which in a fused product is the product."""
        return self.origins[0].hints if self.origins else NO_HINTS

    @property
    def ipu(self) -> int | None:
        """Where the model places it. A pass may put a view from elsewhere among its origins."""
        return self.origins[-1].hints.ipu if self.origins else None

    def reading(self, renamed: Mapping[Value, Value]) -> Node:
        """This node, with some inputs swapped for others of the same type."""
        if renamed.keys().isdisjoint(self.inputs):
            return self
        inputs = tuple([renamed.get(value, value) for value in self.inputs])
        return Node(self.primitive, inputs, self.outputs, self.origins, self.mark)


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes run in order. An output may be an input, a constant, or another output."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def last_reads(self) -> Mapping[Value, int]:
        """The position of each value's last reader. An output is read after every node."""
        reads = {value: at for at, node in enumerate(self.nodes) for value in node.inputs}
        return reads | dict.fromkeys(self.outputs, len(self.nodes))

    @cached_property
    def read_counts(self) -> Mapping[Value, int]:
        """How many nodes read each value. Being an output counts as one more."""
        readers = [set(node.inputs) for node in self.nodes]
        return Counter(chain(set(self.outputs), *readers))

    @cached_property
    def kinds(self) -> frozenset[type[Primitive]]:
        return frozenset([type(node.primitive) for node in self.nodes])

    @cached_property
    def bodies(self) -> list[Program]:
        """Those of its own branches and loops."""
        return [body for node in self.nodes for body in node.primitive.bodies]

    @property
    def constants(self) -> list[Value]:
        return [value for value in self.last_reads if value.constant is not None]

    def nested(self) -> Iterator[Program]:
        """This program, and the bodies of its branches and loops at any depth."""
        yield self
        for body in self.bodies:
            yield from body.nested()

    def inputs_reaching(self, node: Node) -> list[Value]:
        """The inputs that a node's operands are computed from."""
        reached = set(node.inputs)
        for earlier in reversed(self.nodes):
            if not reached.isdisjoint(earlier.outputs):
                reached.update(earlier.inputs)
        return [value for value in self.inputs if value in reached]
