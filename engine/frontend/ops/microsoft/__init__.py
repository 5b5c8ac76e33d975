"""The `com.microsoft` domain: what onnxruntime's optimiser and quantiser leave in a model."""
