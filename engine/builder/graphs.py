"""The builder of a model or of a subgraph. Tensors are names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, helper

from engine.builder.draft import Draft, Front, set_attribute
from engine.builder.operators import Operators
from engine.errors import InvalidOption
from engine.frontend.annotations import MARK, MARK_CODES


class Builder(Front):
    def __init__(self) -> None:
        self._draft = Draft()

    def create_subgraph_builder(self) -> Builder:
        """For a branch or a loop's body. It may read the tensors of its ancestors."""
        child = Builder()
        child._draft = Draft(self._draft)
        return child

    def ai_onnx(self, opset: int) -> Operators:
        """The operators of an opset, as methods: `ops.add([a, b])`. A model has one opset."""
        return Operators(self._draft, opset)

    def name_scope(self, scope: str) -> AbstractContextManager[None]:
        """Tensors that are made inside it are named `scope/...`."""
        return self._draft.shared.scope(scope)

    def add_input_tensor(
        self, dtype: DTypeLike, shape: Sequence[int | str | None], debug_name: str = ""
    ) -> str:
        """An extent that is a name, None or -1 is open."""
        try:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        except (TypeError, ValueError) as fault:
            raise InvalidOption(
                f"{dtype!r} is not a numpy dtype that ONNX has, such as 'float32'; "
                "engine.popart.Builder takes PopART's names"
            ) from fault
        extents = [
            n if isinstance(n, str) else None if n is None or n < 0 else int(n) for n in shape
        ]
        return self._draft.add_input(helper.make_tensor_type_proto(code, extents), debug_name)

    def add_initialized_input_tensor(self, values: ArrayLike, debug_name: str = "") -> str:
        """A weight."""
        return self._draft.add_weight(values, debug_name)

    def add_input_tensor_from_parent_graph(self, name: str) -> str:
        """Check that an ancestor has the tensor. ONNX captures it without listing it."""
        return self._draft.capture(name)

    def add_output_tensor(self, name: str) -> None:
        self._draft.add_output(name)

    def checkpoint_output(self, name: str) -> str:
        """Keep this tensor: mark its producer so that it is never recomputed."""
        return self._mark(name, "checkpoint")

    def recompute_output(self, name: str) -> str:
        """Mark this tensor's producer to be run again for a late use, and its result not kept."""
        return self._mark(name, "recompute")

    def get_model_proto(self) -> ModelProto:
        return self._draft.model()

    def _mark(self, name: str, mark: str) -> str:
        [code] = [code for code, meaning in MARK_CODES.items() if meaning == mark]
        set_attribute(self._draft.producer(name), MARK, code)
        return name
