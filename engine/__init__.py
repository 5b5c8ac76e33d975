"""ONNX in, device program out, and running it."""
