"""ONNX's backend interface, over the same session that serves every other caller."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.backend.base import BackendRep, namedtupledict

from engine.errors import InvalidInput, InvalidOption
from engine.session import InferenceSession

__all__ = ["prepare", "run_model", "supports_device"]

Inputs = Mapping[str, Any] | Sequence[Any] | np.ndarray


class PreparedModel(BackendRep):
    def __init__(self, model: ModelProto) -> None:
        self._session = InferenceSession(model)
        defaults = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [info.name for info in model.graph.input if info.name not in defaults]
        self._outputs = [info.name for info in model.graph.output]
        self._result = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Inputs, **_: Any) -> tuple[Any, ...]:
        """Inputs go by name or in the graph's order; outputs can be read either way."""
        if not isinstance(inputs, Mapping):
            given = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(given) != len(self._inputs):
                raise InvalidInput(f"the model takes {self._inputs}, got {len(given)} inputs")
            inputs = dict(zip(self._inputs, given, strict=True))
        outputs = self._session.run(inputs)
        return self._result(*(outputs[name] for name in self._outputs))


def supports_device(device: str) -> bool:
    """ONNX names only CPU and CUDA, and a simulated IPU runs on the first."""
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelProto, device: str = "CPU", **_: Any) -> PreparedModel:
    if not supports_device(device):
        raise InvalidOption(f"device must be 'CPU', got {device!r}")
    return PreparedModel(model)


def run_model(model: ModelProto, inputs: Inputs, device: str = "CPU", **_: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)
