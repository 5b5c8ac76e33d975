"""An ONNX model as plain frozen objects, with every name resolved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.limits import Limits
from engine.signature import Signature
from simulator.constant import Constant
from simulator.program import Mark, Origin

if TYPE_CHECKING:
    from engine.frontend.registry import Lowering


@dataclass(eq=False, slots=True)
class Symbol:
    """A named value. Symbols differ by identity, so a subgraph can be spliced into its parent."""

    name: str
    constant: Constant | None = None  # on a graph input, its default


@dataclass(frozen=True, eq=False)
class OnnxNode:
    origin: Origin
    lowering: Lowering
    inputs: tuple[Symbol | None, ...]  # None: an optional one that is left out
    outputs: tuple[Symbol | None, ...]
    attributes: Mapping[str, Any]
    captures: tuple[Symbol, ...] = ()  # what its subgraphs read from outside themselves
    mark: Mark = None

    @property
    def reads(self) -> list[Symbol]:
        return [symbol for symbol in (*self.inputs, *self.captures) if symbol is not None]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Symbol, ...]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[Symbol, ...]
    captures: tuple[Symbol, ...] = ()


@dataclass(frozen=True, eq=False)
class Model:
    """The graph's inputs and outputs are in the signature's order."""

    graph: Graph
    signature: Signature
    weight_bytes: int
    limits: Limits
