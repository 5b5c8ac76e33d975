"""Joins what a config says of the tensors to what the model says, in both directions."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from app.pool import PooledModel
from app.protocol.interface import Interface, Reshape, declared_shape
from app.repository.config import Config
from app.repository.config_schema import CONFIG_TYPES, as_json, enum_name
from engine.datatypes import datatype_name
from engine.errors import InvalidModel
from engine.signature import DYNAMIC, Signature, TensorSpec

_TYPE_NAMES = {dtype: name for name, dtype in CONFIG_TYPES.items()}


def build_interface(model: PooledModel, config: Config, default_max_batch: int) -> Interface:
    """A config that lists outputs hides the others. What it leaves out comes from the model."""
    signature, given = model.signature, config.max_batch_size
    for spec in (*signature.inputs, *signature.outputs):
        if not spec.is_tensor:
            raise InvalidModel(
                f"{spec.name!r} is a sequence or an optional, which HTTP cannot carry"
            )
    inputs, input_reshapes = _configure("input", signature.inputs, config)
    outputs, output_reshapes = _configure("output", signature.outputs, config)
    if config.message.output:
        outputs = {entry.name: outputs[entry.name] for entry in config.message.output}
    has_batch = all(s.shape and s.has_batch_axis for s in (*inputs.values(), *outputs.values()))
    return Interface(
        model.spec.name,
        model.spec.version,
        Signature(tuple(inputs.values()), tuple(outputs.values())),
        max_batch_size=(default_max_batch if has_batch else 0) if given is None else given,
        enforces_batch=bool(given),
        input_reshapes=input_reshapes,
        output_reshapes={name: Reshape(to, of) for name, (of, to) in output_reshapes.items()},
        labels={
            entry.name: _read_labels(config, entry.label_filename)
            for entry in config.message.output
            if entry.label_filename
        },
    )


def _read_labels(config: Config, file: str) -> list[str]:
    if not (text := config.read_text(file)):
        raise InvalidModel(f"the label file {file!r} is empty")
    return [line.strip() for line in text.splitlines()]


def _configure(
    role: str, declared: Sequence[TensorSpec], config: Config
) -> tuple[dict[str, TensorSpec], dict[str, Reshape]]:
    """The tensors as clients see them, and the reshapes from that to the model's view."""
    specs, reshapes = {spec.name: spec for spec in declared}, {}
    batch = (DYNAMIC,) if config.max_batch_size else ()
    for spec in declared:
        if batch and role == "input" and not spec.optional and not spec.has_batch_axis:
            raise InvalidModel(
                f"the config has max_batch_size {config.max_batch_size}, but input {spec.name!r} "
                f"of shape {list(declared_shape(spec))} has no variable first axis; set it to 0"
            )
    for entry in getattr(config.message, role):
        subject = f"the config's {role} {entry.name!r}"
        if entry.name not in specs:
            raise InvalidModel(f"{subject} is not in the model, which has {list(specs)}")
        spec, type = specs[entry.name], enum_name(entry, "data_type")
        if entry.data_type and CONFIG_TYPES[type] != spec.dtype:
            raise InvalidModel(
                f"{subject} is {type}, but the model's is {datatype_name(spec.dtype)}"
            )
        if not entry.dims:
            continue
        outer = inner = (*batch, *entry.dims)
        if entry.HasField("reshape"):
            inner = (*batch, *entry.reshape.shape)
        elif spec.shape == () and outer == (1,):  # a config cannot spell a scalar
            inner = ()
        if min(outer + inner) < DYNAMIC or _extent(outer) != _extent(inner):
            raise InvalidModel(f"{subject} cannot have the shapes {list(outer)} and {list(inner)}")
        # Exporters often declare the shapes of outputs wrongly, so only inputs are held to them.
        if role == "input" and spec.shape is not None and not _agree(inner, spec.shape):
            hint = "; with max_batch_size above 0, dims leave out the batch axis" if batch else ""
            raise InvalidModel(
                f"{subject} has shape {list(inner)}, but the model's is {list(spec.shape)}{hint}"
            )
        specs[spec.name] = replace(spec, shape=outer)
        if inner != outer:
            reshapes[spec.name] = Reshape(outer, inner)
    return specs, reshapes


def _extent(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape.count(DYNAMIC), abs(prod(shape))


def _agree(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or DYNAMIC in (a, b) for a, b in pairs)


def completed_config(config: Config, interface: Interface, merges: bool) -> dict[str, Any]:
    """The config as Triton reports one: filled in from the model, with no nulls."""
    given = as_json(config.message)

    def tensors(role: str, specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
        entries = {entry["name"]: entry for entry in given.get(role, ())}
        return [
            {
                "name": spec.name,
                "data_type": _TYPE_NAMES.get(spec.dtype, "TYPE_INVALID"),
                "dims": declared_shape(spec)[1 if interface.max_batch_size else 0 :],
                **({"optional": spec.optional} if role == "input" else {"label_filename": ""}),
                **entries.get(spec.name, {}),
            }
            for spec in specs
        ]

    defaults = {
        "platform": "onnxruntime_onnx",
        "backend": "onnxruntime",
        "version_policy": {"latest": {"num_versions": 1}},
        **({"dynamic_batching": {}} if merges else {}),
    }
    return {
        **defaults,
        **given,
        "name": interface.name,
        "max_batch_size": interface.max_batch_size,
        "input": tensors("input", interface.signature.inputs),
        "output": tensors("output", interface.signature.outputs),
    }
