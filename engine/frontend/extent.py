"""Holds a model to the limits on its size before any of it is parsed.

Local functions are counted as if inlined, each once: a few lines can stand for billions of nodes.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, NodeProto

from engine.errors import InvalidModel
from engine.limits import Limits

FunctionId = tuple[str, str, str]  # its domain, name and overload
DEPTH = "the depth of subgraphs and function calls"


class Extent(NamedTuple):
    nodes: int
    depth: int


def called(node: NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


class Surveyor:
    def __init__(self, functions: Mapping[FunctionId, FunctionProto], limits: Limits) -> None:
        self._functions = functions
        self._limits = limits
        self._known: dict[FunctionId, Extent | None] = {}  # None while it is being measured

    def measure(self, nodes: Iterable[NodeProto], level: int = 0) -> Extent:
        self._limits.check("max_subgraph_depth", level, DEPTH)
        count = depth = 0
        for node in nodes:
            inner = [
                self.measure(attribute.g.node, level + 1)
                for attribute in node.attribute
                if attribute.type == AttributeProto.GRAPH
            ]
            if self._functions and called(node) in self._functions:
                inner.append(self._function(called(node), level + 1))
            count += 1
            for extent in inner:
                count, depth = count + extent.nodes, max(depth, extent.depth + 1)
        self._limits.check("max_nodes", count, "the number of nodes")
        self._limits.check("max_subgraph_depth", level + depth, DEPTH)
        return Extent(count, depth)

    def _function(self, id: FunctionId, level: int) -> Extent:
        if id not in self._known:
            self._known[id] = None
            self._known[id] = self.measure(self._functions[id].node, level)
        if (extent := self._known[id]) is None:
            raise InvalidModel(f"function {id[1]!r} calls itself, which ONNX does not allow")
        return extent
