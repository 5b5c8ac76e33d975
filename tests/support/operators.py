"""Models of one node."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper, shape_inference

from engine import InferenceSession
from tests.support.models import declare


def ints(*values):
    return np.array(values, np.int64)


def one_node(operator, opset, *arrays, outputs=1, constant=(), **attributes):
    """The model and its inputs. An array that is None is left out; those whose positions are in
    `constant` are weights. The outputs are y0, y1, and so on."""
    names = ["" if array is None else f"x{at}" for at, array in enumerate(arrays)]
    given = {name: np.asarray(array) for name, array in zip(names, arrays, strict=True) if name}
    weights = [numpy_helper.from_array(given.pop(names[at]), names[at]) for at in constant]
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, name="node", **attributes)],
        "main",
        [declare(name, array) for name, array in given.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    model = shape_inference.infer_shapes(model)
    for output in model.graph.output:  # inference gives up on a node that is malformed
        output.type.tensor_type.elem_type = output.type.tensor_type.elem_type or TensorProto.FLOAT
    return model, given


def run_node(*node, **options):
    """Our first output for `one_node` of the same arguments."""
    model, inputs = one_node(*node, **options)
    return InferenceSession(model).run(inputs)["y0"]
