"""ONNX in, device program out, and running it. Only the names exported here are public."""

from engine.dataflow import AnchorReturnType, DataFlow
from engine.options import CompileOptions
from engine.runtime.session import InferenceSession

__all__ = ["AnchorReturnType", "CompileOptions", "DataFlow", "InferenceSession"]
