"""Builds ONNX models in the manner of PopART's Builder."""

from engine.builder.graphs import Builder

__all__ = ["Builder"]
