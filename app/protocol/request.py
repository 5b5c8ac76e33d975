"""An inference request's bytes, checked against the model and turned into arrays."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from app.protocol.documents import parse_object, quote
from app.protocol.interface import Interface, declared_shape
from app.protocol.tensors import as_text, from_binary, from_json, is_whole
from app.settings import Settings
from engine.datatypes import datatype_name
from engine.errors import InvalidInput, LimitExceeded
from engine.signature import DYNAMIC, TensorSpec
from simulator.dtypes import STRING, Array

LENGTH_HEADER = "Inference-Header-Content-Length"
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}
_MAX_RANK = 64  # numpy's


@dataclass(slots=True)
class Wanted:
    """How one output is to be sent."""

    binary: bool
    classes: int = 0


@dataclass(slots=True)
class InferenceRequest:
    inputs: dict[str, Array]
    outputs: dict[str, Wanted]
    id: str = ""
    priority: int = 0
    timeout_seconds: float | None = None


def decode_request(
    body: bytes, length_header: bytes | None, model: Interface, settings: Settings
) -> InferenceRequest:
    json_bytes = len(body) if length_header is None else _json_length(length_header, len(body))
    if length_header is not None and json_bytes == 0:
        inputs = _raw_input(memoryview(body), model)
        return InferenceRequest(_fitted(inputs, model), dict.fromkeys(model.outputs, Wanted(True)))

    document = parse_object(body[:json_bytes], settings)
    inputs = _fitted(_inputs(document, memoryview(body)[json_bytes:], model, settings), model)
    id = _field(document, "id", str, "the request", "")
    parameters = _field(document, "parameters", dict, "the request", {})
    if not parameters:
        return InferenceRequest(inputs, _outputs(document, model, binary=False), id)
    for key in parameters:
        if key.startswith("triton_") or (key == "sequence_id" and parameters[key]):
            raise InvalidInput(f"the request parameter {key!r} is reserved, and not supported")
    binary = _field(parameters, "binary_data_output", bool, "the request", False)
    return InferenceRequest(
        inputs,
        _outputs(document, model, binary),
        id,
        priority=_count(parameters, "priority", "the request"),
        timeout_seconds=_count(parameters, "timeout", "the request") / 1e6 or None,
    )


def _json_length(header: bytes, body_bytes: int) -> int:
    if not (header.isdigit() and len(header) < 20 and int(header) <= body_bytes):
        raise InvalidInput(
            f"{LENGTH_HEADER} is {header.decode('latin-1')!r}, but must be a number from 0 to the "
            f"body's {body_bytes:,} bytes"
        )
    return int(header)


def _field(entry: dict[str, Any], key: str, kind: type, owner: str, default: Any = None) -> Any:
    """A null counts as absent, which is a fault unless there is a default."""
    value = entry.get(key)
    if type(value) is kind:
        return value
    if value is not None:
        raise InvalidInput(f"{key!r} of {owner} must be {_KINDS[kind]}, got {quote(value)}")
    if default is None:
        raise InvalidInput(f"{owner} needs {key!r}, {_KINDS[kind]}")
    return default


def _count(entry: dict[str, Any], key: str, owner: str) -> int:
    value = entry.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise InvalidInput(f"{key!r} of {owner} must be an integer from 0, got {quote(value)}")
    return value or 0


def _by_name(entries: list[Any], role: str) -> dict[str, dict[str, Any]]:
    named = {}
    for entry in entries:
        if type(entry) is not dict or type(entry.get("name")) is not str:
            raise InvalidInput(f"each {role} must be an object with a name, got {quote(entry)}")
        name = entry["name"]
        if name in named:
            raise InvalidInput(f"{role} {name!r} is given twice")
        named[name] = entry
    return named


def _inputs(
    document: dict[str, Any], binary: memoryview, model: Interface, settings: Settings
) -> dict[str, Array]:
    entries = _by_name(_field(document, "inputs", list, "the request"), "input")
    specs = model.signature.inputs_by_name
    if entries.keys() != specs.keys():
        model.signature.check_names(entries)
    inputs = {}
    for name, entry in entries.items():
        spec, owner = specs[name], f"input {name!r}"
        datatype, expected = _field(entry, "datatype", str, owner), datatype_name(spec.dtype)
        if datatype != expected and datatype.upper() != expected:
            raise InvalidInput(f"{owner} expects datatype {expected}, got {datatype!r}")
        shape = checked_shape(spec, _field(entry, "shape", list, owner), settings)
        data, parameters = entry.get("data"), _tensor_parameters(entry, owner)
        if ("binary_data_size" in parameters) == (data is not None):
            raise InvalidInput(f"{owner} needs either 'data' or the parameter 'binary_data_size'")
        if data is None:
            size = _count(parameters, "binary_data_size", owner)
            if size > len(binary):
                raise InvalidInput(
                    f"{owner} has binary_data_size {size:,}, but only {len(binary):,} bytes are "
                    f"left after the JSON, whose length {LENGTH_HEADER} gives"
                )
            flat, binary = from_binary(spec, binary[:size], prod(shape)), binary[size:]
        else:
            flat = from_json(spec, data, prod(shape))
        inputs[name] = flat if len(shape) == 1 else flat.reshape(shape)
    if binary:
        raise InvalidInput(f"{len(binary):,} bytes are left over after the last binary input")
    return inputs


def _tensor_parameters(entry: dict[str, Any], owner: str) -> dict[str, Any]:
    if "parameters" not in entry:
        return {}
    parameters: dict[str, Any] = _field(entry, "parameters", dict, owner, {})
    if "shared_memory_region" in parameters:
        raise InvalidInput(f"{owner} names a shared memory region, which is not supported")
    return parameters


def checked_shape(spec: TensorSpec, given: list[Any], settings: Settings) -> tuple[int, ...]:
    """Bounded before anything is allocated. `[]` and `[1]` stand for each other."""
    if len(given) > min(settings.max_tensor_rank, _MAX_RANK):
        subject = f"the rank of input {spec.name!r}, {len(given):,},"
        raise LimitExceeded(settings.over_limit("max_tensor_rank", subject))
    size_bytes = spec.dtype.itemsize
    for size in given:
        if not is_whole(size) or size < 0:
            raise InvalidInput(
                f"the shape of input {spec.name!r} must be its real sizes, as integers from 0, "
                f"got {quote(given)}"
            )
        size_bytes *= size or 1  # an empty axis must not hide an absurd one
    if size_bytes > settings.max_tensor_bytes:
        subject = f"the size in bytes of input {spec.name!r}, of shape {given},"
        raise LimitExceeded(settings.over_limit("max_tensor_bytes", subject))
    shape = tuple(map(int, given))
    if shape != spec.shape:
        if spec.shape in ((), (1,)) and shape in ((), (1,)):
            return spec.shape
        spec.check_shape(shape)
    return shape


def _raw_input(body: memoryview, model: Interface) -> dict[str, Array]:
    """The body is the model's only input: one row, with at most one axis to deduce."""
    if len(model.signature.required) != 1:
        raise InvalidInput(
            f"a raw request ({LENGTH_HEADER}: 0) suits a model with one input, but this one takes "
            f"{list(model.signature.inputs_by_name)}"
        )
    [name] = model.signature.required
    spec = model.signature.inputs_by_name[name]
    shape = declared_shape(spec)
    if model.max_batch_size:
        shape = (1, *shape[1:])
    if spec.dtype == STRING:
        flat = np.array([as_text(body)], STRING)
    else:
        flat = from_binary(spec, body, len(body) // spec.dtype.itemsize)
    try:
        return {name: flat.reshape(shape)}
    except ValueError:
        fault = "more than one axis to deduce" if shape.count(DYNAMIC) > 1 else "another size"
        raise InvalidInput(
            f"the raw request has {flat.size:,} elements, but the shape {list(shape)} of input "
            f"{name!r} has {fault}"
        ) from None


def _fitted(inputs: dict[str, Array], model: Interface) -> dict[str, Array]:
    """Apply what the model's config says of batches and reshapes."""
    if model.enforces_batch:
        rows = {name: len(array) for name, array in inputs.items() if array.ndim}
        if len(set(rows.values())) > 1:
            raise InvalidInput(f"the inputs must have one batch size, got {rows}")
        if (batch := max(rows.values(), default=0)) > model.max_batch_size:
            raise InvalidInput(
                f"the batch size is {batch:,}, but the model's config has max_batch_size "
                f"{model.max_batch_size:,}"
            )
    for name, reshape in model.input_reshapes.items():
        if name in inputs:
            inputs[name] = reshape.apply(name, inputs[name])
    return inputs


def _outputs(document: dict[str, Any], model: Interface, binary: bool) -> dict[str, Wanted]:
    entries = _field(document, "outputs", list, "the request", [])
    if not entries:
        return dict.fromkeys(model.outputs, Wanted(binary))
    outputs = {}
    for name, entry in _by_name(entries, "output").items():
        owner = f"output {name!r}"
        if name not in model.outputs:
            raise InvalidInput(f"unknown {owner}; the model gives {list(model.outputs)}")
        parameters = _tensor_parameters(entry, owner)
        classes, dtype = _count(parameters, "classification", owner), model.outputs[name].dtype
        if classes and dtype.kind in "bOc":
            raise InvalidInput(
                f"classification needs scores, but {owner} is {datatype_name(dtype)}"
            )
        outputs[name] = Wanted(_field(parameters, "binary_data", bool, owner, binary), classes)
    return outputs
