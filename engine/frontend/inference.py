"""ONNX's own type inference, for tensors that a model does not declare."""

from collections.abc import Iterable
from math import prod

from onnx import ModelProto, TensorProto, ValueInfoProto, checker, helper, shape_inference

SHAPE_LIKE_ELEMENTS = 64  # inference may need the values of an initializer this small


def infer_types(
    model: ModelProto, hints: Iterable[ValueInfoProto] = ()
) -> dict[str, ValueInfoProto]:
    """It works on a copy of the model in which the weights are inputs, and so copies none."""
    bare = ModelProto(
        ir_version=max(4, model.ir_version),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    bare.graph.node.extend(model.graph.node)
    bare.graph.input.extend(model.graph.input)
    bare.graph.value_info.extend(hints)
    known = {info.name: info for info in model.graph.input}
    for tensor in (it for it in model.graph.initializer if it.name not in known):
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        known[tensor.name] = info
        if prod(tensor.dims) <= SHAPE_LIKE_ELEMENTS and tensor.data_location == TensorProto.DEFAULT:
            bare.graph.initializer.append(tensor)
        else:
            bare.graph.input.append(info)
    try:
        inferred = shape_inference.infer_shapes(bare).graph.value_info
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError):
        return known  # tracing will say what is wrong, in better words
    return known | {info.name: info for info in inferred}
