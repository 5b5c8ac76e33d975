"""Opens a model: everything that can be done before any shape is known."""

import os
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto, helper

import engine.frontend.ops  # noqa: F401  (registers the lowerings)
from engine.errors import InvalidModel, InvalidOption
from engine.frontend.model import Graph, Model, OnnxNode, Symbol
from engine.frontend.parse import Names, Parser
from engine.limits import Limits
from engine.signature import DYNAMIC, Signature, TensorSpec
from simulator.dtypes import FLOAT32

ModelSource = str | os.PathLike[str] | bytes | ModelProto


def load_model(
    source: ModelSource, limits: Limits | None = None, anchors: Sequence[str] = ()
) -> Model:
    """`anchors`, if any, are the tensors that become the outputs."""
    limits = limits or Limits()
    proto, folder = _read(source)
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in proto.opset_import}
    parser = Parser(opsets, limits)
    names: Names = ChainMap()
    graph = parser.graph(proto.graph, names)
    weight_bytes = parser.finish(folder)

    declared = {info.name: info for info in (*proto.graph.input, *proto.graph.output)}
    # Before IR version 4 every initializer had to be listed as an input.
    inputs = [s for s in graph.inputs if s.constant is None or proto.ir_version >= 4]
    outputs = list(dict.fromkeys(graph.outputs))
    if anchors:
        if unknown := [name for name in anchors if name not in names]:
            raise InvalidOption(f"anchors {unknown} are not tensors of the model's top-level graph")
        outputs = [names[name] for name in anchors]
        inferred = onnx.shape_inference.infer_shapes(proto).graph.value_info
        declared = {info.name: info for info in inferred} | declared
    producers = {symbol: node for node in graph.nodes for symbol in node.outputs}
    signature = Signature(
        tuple(replace(_spec(declared[s.name]), optional=bool(s.constant)) for s in inputs),
        tuple(_zipped(s, producers.get(s)) or _spec(declared[s.name]) for s in outputs),
    )
    graph = Graph(tuple(inputs), _needed(graph.nodes, outputs), tuple(outputs))
    return Model(graph, signature, weight_bytes, limits)


def _read(source: ModelSource) -> tuple[ModelProto, Path | None]:
    if isinstance(source, ModelProto):
        return source, None
    folder = None if isinstance(source, bytes) else Path(source).parent
    contents = source if isinstance(source, bytes) else Path(source).read_bytes()
    refusal = InvalidModel(
        f"expected an ONNX model, got {len(contents):,} bytes that are not one, or not all of one; "
        f"they begin {contents[:24]!r}"
    )
    try:
        proto = ModelProto.FromString(contents)
    except DecodeError as fault:
        raise refusal from fault
    if not proto.HasField("graph"):
        raise refusal
    return proto, folder


def _needed(nodes: Sequence[OnnxNode], outputs: Sequence[Symbol]) -> tuple[OnnxNode, ...]:
    wanted: set[Symbol | None] = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return tuple(kept[::-1])


def _spec(info: ValueInfoProto) -> TensorSpec:
    type = info.type
    while (which := type.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type = getattr(type, str(which)).elem_type
    tensor = type.tensor_type
    if which != "tensor_type" or not tensor.elem_type:
        raise InvalidModel(f"{info.name!r} must be declared as a tensor with an element type")
    dims = tensor.shape.dim
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else DYNAMIC for d in dims
    )
    return TensorSpec(
        info.name,
        helper.tensor_dtype_to_np_dtype(tensor.elem_type),
        shape if tensor.HasField("shape") else None,
        is_tensor=info.type.HasField("tensor_type"),
    )


def _zipped(symbol: Symbol, producer: OnnxNode | None) -> TensorSpec | None:
    """A final ZipMap is served as its tensor of probabilities."""
    if producer is None or producer.origin.operator != "ZipMap":
        return None
    attributes = producer.attributes
    labels = attributes.get("classlabels_int64s") or attributes.get("classlabels_strings", ())
    return TensorSpec(symbol.name, FLOAT32, (DYNAMIC, len(labels)), class_labels=labels)
