"""The builder of a model or of a subgraph. Tensors are names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ModelProto, NodeProto, defs, helper, numpy_helper

from engine.builder.operators import Operators
from engine.builder.outputs import type_outputs
from engine.errors import InvalidOption
from engine.frontend.annotations import DEBUG_ID, DEBUG_TABLE, MARK, MARK_CODES
from engine.frontend.opsets import OLDEST


@dataclass
class _Shared:
    """What a builder has in common with its ancestors and descendants."""

    opset: int | None = None
    clashes: dict[str, int] = field(default_factory=dict)  # every name, and its last suffix
    scopes: list[str] = field(default_factory=list)
    built_at: dict[str, int] = field(default_factory=dict)  # each line's debug id

    def claim(self, wanted: str) -> str:
        name = wanted = "/".join([*self.scopes, wanted])
        while name in self.clashes:
            self.clashes[wanted] += 1
            name = f"{wanted}/{self.clashes[wanted]}"
        self.clashes[name] = 0
        return name


class Builder:
    def __init__(self) -> None:
        self._shared = _Shared()
        self._parent: Builder | None = None
        self._graph = GraphProto(name="main")
        self._producers: dict[str, NodeProto | None] = {}  # None: an input or an initializer

    def create_subgraph_builder(self) -> Builder:
        """For a branch or a loop's body. It may read the tensors of its ancestors."""
        child = Builder()
        child._shared, child._parent, child._graph.name = self._shared, self, "body"
        return child

    def ai_onnx(self, opset: int) -> Operators:
        """The operators of an opset, as methods: `ops.add([a, b])`. A model has one opset."""
        if not OLDEST <= opset <= defs.onnx_opset_version():
            raise InvalidOption(
                f"opset must be {OLDEST} to {defs.onnx_opset_version()}, got {opset}"
            )
        if self._shared.opset not in (None, opset):
            raise InvalidOption(f"this model uses opset {self._shared.opset}, so not also {opset}")
        self._shared.opset = opset
        return Operators(opset, self._add_node)

    @contextmanager
    def name_scope(self, scope: str) -> Iterator[None]:
        """Tensors that are made inside it are named `scope/...`."""
        self._shared.scopes.append(scope)
        try:
            yield
        finally:
            self._shared.scopes.pop()

    def add_input_tensor(
        self, dtype: DTypeLike, shape: Sequence[int | str | None], debug_name: str = ""
    ) -> str:
        """An extent that is a name, None or -1 is open."""
        try:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        except (TypeError, ValueError) as fault:
            raise InvalidOption(f"{dtype!r} is not a numpy dtype that ONNX has") from fault
        extents = [
            n if isinstance(n, str) else None if n is None or n < 0 else int(n) for n in shape
        ]
        name = self._define(debug_name or "input")
        self._graph.input.append(helper.make_tensor_value_info(name, code, extents))
        return name

    def add_initialized_input_tensor(self, values: ArrayLike, debug_name: str = "") -> str:
        """A weight."""
        name = self._define(debug_name or "init_input")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def add_input_tensor_from_parent_graph(self, name: str) -> str:
        """Check that an ancestor has the tensor. ONNX captures it without listing it."""
        if self._parent is None or not self._parent._sees(name):
            raise InvalidOption(f"no ancestor of this builder has a tensor named {name!r}")
        return name

    def add_output_tensor(self, name: str) -> None:
        self._check_visible(name)
        if self._parent and not self._producers.get(name):  # onnxruntime wants a node to make it
            [name] = self._add_node("Identity", [name], 1, {}, "", "")
        self._graph.output.add(name=name)

    def checkpoint_output(self, name: str) -> str:
        """Keep this tensor: mark its producer so that it is never recomputed."""
        return self._mark(name, "checkpoint")

    def recompute_output(self, name: str) -> str:
        """Mark this tensor's producer to be run again for a late use, and its result not kept."""
        return self._mark(name, "recompute")

    def get_model_proto(self) -> ModelProto:
        if self._parent:
            raise InvalidOption("a subgraph is not a model; pass its builder to an operator")
        opsets = [helper.make_opsetid("", self._shared.opset or OLDEST)]
        version = helper.find_min_ir_version_for(opsets)
        model = helper.make_model(
            self._graph, opset_imports=opsets, ir_version=version, producer_name="ipuserve"
        )
        if version < 4 and any(graph.initializer for graph in _nested(model.graph)):
            model.ir_version = 4  # the first in which a weight need not also be an input
        helper.set_model_props(model, {DEBUG_TABLE: "\n".join(self._shared.built_at)})
        type_outputs(model)
        return model

    def _add_node(
        self,
        operator: str,
        inputs: Sequence[str],
        output_count: int,
        attributes: dict[str, Any],
        debug_name: str,
        line: str,
    ) -> list[str]:
        for name in filter(None, inputs):
            self._check_visible(name)
        protos = {key: self._as_proto(value) for key, value in attributes.items()}
        node = helper.make_node(operator, inputs, [], **protos)
        # It goes last, as onnxruntime takes a Constant's first attribute for its value.
        built_at = self._shared.built_at
        node.attribute.append(
            helper.make_attribute(DEBUG_ID, built_at.setdefault(line, len(built_at)))
        )
        stem = debug_name or operator
        node.output.extend(self._define(f"{stem}:{index}") for index in range(output_count))
        node.name = debug_name and self._shared.claim(debug_name)
        self._graph.node.append(node)
        self._producers.update(dict.fromkeys(node.output, self._graph.node[-1]))
        return list(node.output)

    def _as_proto(self, value: Any) -> Any:
        if not isinstance(value, Builder):
            return value
        if value._parent is not self:
            raise InvalidOption("a body must come from create_subgraph_builder() of this builder")
        return value._graph

    def _mark(self, name: str, mark: str) -> str:
        if not (node := self._producers.get(name)):
            raise InvalidOption(f"{name!r} cannot be marked: no node of this builder makes it")
        [code] = [code for code, meaning in MARK_CODES.items() if meaning == mark]
        for attribute in [it for it in node.attribute if it.name == MARK]:
            node.attribute.remove(attribute)
        node.attribute.append(helper.make_attribute(MARK, code))
        return name

    def _define(self, wanted: str) -> str:
        name = self._shared.claim(wanted)
        self._producers[name] = None
        return name

    def _sees(self, name: str) -> bool:
        return name in self._producers or (self._parent is not None and self._parent._sees(name))

    def _check_visible(self, name: str) -> None:
        if not (isinstance(name, str) and self._sees(name)):
            raise InvalidOption(f"{name!r} is not a tensor of this builder or of an ancestor")


def _nested(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nested(attribute.g)
