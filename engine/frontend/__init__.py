"""From an ONNX file to a device program: load it once, and trace it for each set of shapes."""
