"""Small models for tests, and onnxruntime as the oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from engine import CompileOptions, InferenceSession

onnxruntime.set_default_logger_severity(4)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def parse(text, *, opset=20, domains=None, **weights):
    """A model from ONNX's text syntax, such as `(float[N] x) => (float[N] y) { y = Relu(x) }`."""
    imports = ", ".join(f'"{d}": {v}' for d, v in {"": opset, **(domains or {})}.items())
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for node in model.graph.node:
        node.name = node.name or f"{node.op_type}_{node.output[0]}"
    return model


def declare(name, array):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


def oracle(model, inputs):
    """onnxruntime's outputs by name. Its optimiser is off, so they are the graph's as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_close(got, expected, tolerance=None):
    """Floats agree within a share of the largest expected magnitude; all else exactly."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    tolerance = tolerance or (1e-2 if expected.dtype == np.float16 else 1e-4)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def assert_agrees(model, inputs, tolerance=None):
    """The model gives onnxruntime's answers, optimised and not. Returns ours."""
    expected = oracle(model, inputs)
    for optimize in (False, True):
        got = InferenceSession(model, options=CompileOptions(optimize=optimize)).run(inputs)
        assert got.keys() == expected.keys()
        for name in expected:
            assert_close(got[name], expected[name], tolerance)
    return got
