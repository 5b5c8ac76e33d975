"""Resolves the names, operators and attributes of an ONNX graph."""

from collections import ChainMap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from engine.errors import InvalidModel, UnsupportedOperators
from engine.frontend.functions import lowering_by_body
from engine.frontend.model import Graph, OnnxNode, Symbol
from engine.frontend.registry import Lowering, find_lowering
from engine.frontend.weights import load_weights, read_tensor
from engine.limits import Limits
from simulator.program import Origin

Names = ChainMap[str, Symbol]


class Parser:
    """Parses one top-level graph. `finish` must follow, to report faults and load the weights."""

    def __init__(self, opsets: Mapping[str, int], limits: Limits) -> None:
        self.opsets = opsets
        self.limits = limits
        self.node_count = 0
        self.weights: list[tuple[Symbol, TensorProto]] = []
        self.unsupported: dict[str, str] = {}  # what is lacking, and the first node to need it

    def finish(self, folder: Path | None) -> int:
        """Returns the bytes of the weights."""
        if self.unsupported:
            listed = "; ".join(
                f"{what}, at node {node!r}" for what, node in self.unsupported.items()
            )
            raise UnsupportedOperators(f"unsupported operators: {listed}")
        constants = load_weights([tensor for _, tensor in self.weights], folder)
        for (symbol, _), constant in zip(self.weights, constants, strict=True):
            symbol.constant = constant
        return sum(constant.type.nbytes for constant in constants)

    def graph(self, proto: GraphProto, names: Names) -> Graph:
        """The graph's own names go into the first map of `names`."""
        self.limits.check("max_subgraph_depth", len(names.maps) - 1, "the depth of subgraphs")
        own = names.maps[0]
        inputs = tuple(self._define(info.name, names) for info in proto.input)
        for tensor in proto.initializer:
            self.weights.append((own.get(tensor.name) or self._define(tensor.name, names), tensor))
        nodes = tuple(node for item in proto.node if (node := self._node(item, names)))
        outputs = tuple(self._find(info.name, names, "the graph's output") for info in proto.output)
        read = dict.fromkeys([*(symbol for node in nodes for symbol in node.reads), *outputs])
        captures = tuple(symbol for symbol in read if own.get(symbol.name) is not symbol)
        return Graph(inputs, nodes, outputs, captures)

    def _node(self, proto: NodeProto, names: Names) -> OnnxNode | None:
        self.node_count += 1
        self.limits.check("max_nodes", self.node_count, "the number of nodes")
        origin = Origin(proto.name or next(iter(proto.output), ""), proto.op_type)
        if proto.op_type == "Constant" and [a.name for a in proto.attribute] == ["value"]:
            self.weights.append((self._define(proto.output[0], names), proto.attribute[0].t))
            return None
        inputs = [self._find(name, names, str(origin)) if name else None for name in proto.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {
            attribute.name: self._attribute(attribute, names)
            for attribute in proto.attribute
            if not attribute.name.startswith("__")  # ONNX leaves these to tools
        }
        outputs = [self._define(name, names) if name else None for name in proto.output]
        while outputs and outputs[-1] is None:
            outputs.pop()
        lowering = self._lowering(proto, origin, len(inputs), attributes)
        if lowering is None:
            return None
        bodies = [body for body in attributes.values() if isinstance(body, Graph)]
        captures = tuple(dict.fromkeys(symbol for body in bodies for symbol in body.captures))
        return OnnxNode(origin, lowering, tuple(inputs), tuple(outputs), attributes, captures)

    def _lowering(
        self, proto: NodeProto, origin: Origin, input_count: int, attributes: Mapping[str, Any]
    ) -> Lowering | None:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        opset = self.opsets.get(domain, 1)
        subject = f"{proto.op_type} (domain {domain or 'ai.onnx'}, version {opset})"
        lowering = find_lowering(domain, proto.op_type, opset) or lowering_by_body(
            proto, domain, opset, partial(_parse_alone, limits=self.limits)
        )
        if lowering is None:
            self.unsupported.setdefault(subject, origin.name)
        elif mismatch := lowering.mismatch(input_count, attributes):
            self.unsupported.setdefault(f"{subject}: {mismatch}", origin.name)
        return lowering

    def _attribute(self, proto: AttributeProto, names: Names) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, bytes):
                return value.decode(errors="surrogateescape")
            if isinstance(value, TensorProto):
                return read_tensor(value)
            if isinstance(value, GraphProto):
                return self.graph(value, names.new_child())
            return tuple(map(plain, value)) if isinstance(value, list) else value

        return plain(helper.get_attribute_value(proto))

    @staticmethod
    def _define(name: str, names: Names) -> Symbol:
        if name in names.maps[0]:
            raise InvalidModel(f"tensor {name!r} is defined twice")
        names[name] = Symbol(name)
        return names[name]

    @staticmethod
    def _find(name: str, names: Names, reader: str) -> Symbol:
        if name not in names:
            raise InvalidModel(f"{reader} reads {name!r}, which nothing before it defines")
        return names[name]


def _parse_alone(proto: GraphProto, opsets: Mapping[str, int], limits: Limits) -> Graph:
    parser = Parser(opsets, limits)
    graph = parser.graph(proto, ChainMap())
    parser.finish(None)
    return graph
