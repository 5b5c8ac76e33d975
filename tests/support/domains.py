"""Models of one node from outside the standard domain."""

import numpy as np
from onnx import helper

from tests.support.operators import one_node


def in_domain(domain, version, operator, *arrays, types=("float32",), **options):
    """As `one_node`, with outputs of the dtypes named."""
    model, inputs = one_node(operator, 20, *arrays, outputs=len(types), **options)
    model.graph.node[0].domain = domain
    model.opset_import.append(helper.make_opsetid(domain, version))
    for output, dtype in zip(model.graph.output, types, strict=True):
        output.ClearField("type")
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model, inputs
