"""Which of a folder's files is its model."""

from collections.abc import Collection

MODEL_FILE = "model.onnx"
# As Triton, Optimum, sentence-transformers, the Hub and onnxruntime-genai name it, best first.
# Variants such as model_quantized.onnx lie beside these, and have to be asked for.
USUAL_MODEL_FILES = (
    MODEL_FILE,
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
)


def onnx_files(names: Collection[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".onnx")]


def choose_model(names: Collection[str]) -> str | None:
    """None unless one has a usual name, or only one could be it."""
    models = onnx_files(names) or list(names)
    usual = (name for name in USUAL_MODEL_FILES if name in models)
    return next(usual, models[0] if len(models) == 1 else None)
