"""An inference request's bytes, checked against the model and turned into arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from app.protocol.documents import SMALL_JSON_BYTES, parse_object
from app.protocol.interface import Interface, declared_shape
from app.protocol.outline import Outline, Wanted, field, read_outline
from app.protocol.tensors import as_text, from_binary, from_json
from app.settings import Settings
from engine.errors import InvalidInput
from engine.signature import DYNAMIC
from simulator.ir.dtypes import STRING, Array

LENGTH_HEADER = "Inference-Header-Content-Length"
LENGTH_KEY = LENGTH_HEADER.lower().encode()
MAX_OUTLINE_BYTES = 2048  # of one that is remembered


@dataclass(slots=True)
class InferenceRequest:
    inputs: dict[str, Array]
    outline: Outline
    id: str = ""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}


def decode_request(
    body: bytes, length_header: bytes | None, model: Interface, settings: Settings
) -> InferenceRequest:
    json_bytes = len(body) if length_header is None else _json_length(length_header, len(body))
    if length_header is not None and json_bytes == 0:
        raw = Outline([], dict.fromkeys(model.outputs, Wanted(binary=True)))
        return InferenceRequest(_fitted(_raw_input(memoryview(body), model), model), raw)

    document, id = parse_object(body[:json_bytes], settings), ""
    if "id" in document:
        id, document["id"] = field(document, "id", str, "the request", ""), None
    data = _take_data(document.get("inputs"))
    # Callers send few outlines, again and again, and checking one is most of a request's work.
    key = orjson.dumps(document)
    if (outline := model.known_outlines.find(key)) is None:
        outline = read_outline(document, model, settings)
        if len(key) <= MAX_OUTLINE_BYTES:
            model.known_outlines.put(key, outline)
    return InferenceRequest(_fitted(_inputs(outline, data, body, json_bytes), model), outline, id)


def is_quick_to_decode(body: bytes, length_header: bytes | None, model: Interface) -> bool:
    """Binary numbers take no time, however many they are."""
    if len(body) < SMALL_JSON_BYTES:
        return True
    if length_header is None or any(spec.dtype == STRING for spec in model.signature.inputs):
        return False
    return _json_length(length_header, len(body)) < SMALL_JSON_BYTES


def _json_length(header: bytes, body_bytes: int) -> int:
    if not (header.isdigit() and len(header) < 20 and int(header) <= body_bytes):
        raise InvalidInput(
            f"{LENGTH_HEADER} is {header.decode('latin-1')!r}, but must be a number from 0 to the "
            f"body's {body_bytes:,} bytes"
        )
    return int(header)


def _take_data(entries: Any) -> dict[int, Any]:
    """Each input's data, by position. A mark that it had some stays in its place."""
    data = {}
    for at, entry in enumerate(entries if type(entries) is list else ()):
        if type(entry) is dict and entry.get("data") is not None:
            data[at], entry["data"] = entry["data"], []
    return data


def _inputs(outline: Outline, data: dict[int, Any], body: bytes, start: int) -> dict[str, Array]:
    inputs = {}
    for at, (spec, shape, size, binary_bytes) in enumerate(outline.inputs):
        if binary_bytes is None:
            flat = from_json(spec, data[at], size)
        elif binary_bytes > len(body) - start:
            raise InvalidInput(
                f"input {spec.name!r} has binary_data_size {binary_bytes:,}, but only "
                f"{len(body) - start:,} bytes are left after the JSON, whose length "
                f"{LENGTH_HEADER} gives"
            )
        else:
            flat = from_binary(spec, memoryview(body)[start : start + binary_bytes], size)
            start += binary_bytes
        inputs[spec.name] = flat if len(shape) == 1 else flat.reshape(shape)
    if start < len(body):
        raise InvalidInput(f"{len(body) - start:,} bytes are left over after the last binary input")
    return inputs


def _raw_input(body: memoryview, model: Interface) -> dict[str, Array]:
    """The body is the model's only input: one sample, with at most one axis to deduce."""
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
        samples = {name: len(array) for name, array in inputs.items() if array.ndim}
        if len(set(samples.values())) > 1:
            raise InvalidInput(f"the inputs must have one batch size, got {samples}")
        if (batch := max(samples.values(), default=0)) > model.max_batch_size:
            raise InvalidInput(
                f"the batch size is {batch:,}, but the model's config has max_batch_size "
                f"{model.max_batch_size:,}"
            )
    for name, reshape in model.input_reshapes.items():
        if name in inputs:
            inputs[name] = reshape.apply(name, inputs[name])
    return inputs
