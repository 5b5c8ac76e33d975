"""ONNX wants a type and a rank for each output of a model; the builder's caller gives neither."""

from onnx import GraphProto, ModelProto, ValueInfoProto

from engine.frontend.inference import infer_types


def type_outputs(model: ModelProto) -> None:
    """An output whose type cannot be inferred is left bare, for the compiler to say why."""
    hints: dict[str, ValueInfoProto] = {}
    types = infer_types(model)
    while more := _ranks_of_carried_values(model.graph, types, hints):
        hints |= more
        types = hints | infer_types(model, hints.values())
    for output in model.graph.output:
        if output.name in types and not output.HasField("type"):
            output.type.CopyFrom(types[output.name].type)


def _ranks_of_carried_values(
    graph: GraphProto, types: dict[str, ValueInfoProto], known: dict[str, ValueInfoProto]
) -> dict[str, ValueInfoProto]:
    """ONNX infers no rank for what a Loop carries. Take the one that it started with."""
    found = {}
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        for first, last in zip(loop.input[2:], loop.output, strict=False):
            if last not in known and first in types:
                tensor = types[first].type.tensor_type
                if tensor.HasField("shape"):
                    found[last] = ValueInfoProto(name=last, type=types[first].type)
                    for dim in found[last].type.tensor_type.shape.dim:
                        dim.Clear()
    return found
