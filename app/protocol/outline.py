"""An inference request's outline: all that its JSON says but the id and the elements of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from app.protocol.documents import quote
from app.protocol.interface import Interface
from app.protocol.tensors import is_whole
from app.settings import Settings
from engine.datatypes import datatype_name
from engine.errors import InvalidInput
from engine.signature import TensorSpec
from simulator.ir.program import TensorType

_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Given(NamedTuple):
    """How one input is sent."""

    spec: TensorSpec
    shape: tuple[int, ...]
    size: int
    binary_bytes: int | None  # None: it is in the JSON


class Wanted(NamedTuple):
    """How one output is to be sent."""

    binary: bool
    classes: int = 0


@dataclass(frozen=True)
class Outline:
    inputs: list[Given]
    outputs: Mapping[str, Wanted]
    priority: int = 0
    timeout_seconds: float | None = None

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """One object for all its requests, so that a job's message holds it once."""
        return tuple(self.outputs)


def read_outline(document: dict[str, Any], model: Interface, settings: Settings) -> Outline:
    entries = _by_name(field(document, "inputs", list, "the request"), "input")
    model.signature.check_names(entries)
    specs = model.signature.inputs_by_name
    inputs = [_given(specs[name], entry, settings) for name, entry in entries.items()]
    parameters = field(document, "parameters", dict, "the request", {})
    for key in parameters:
        if key.startswith("triton_") or (key == "sequence_id" and parameters[key]):
            raise InvalidInput(f"the request parameter {key!r} is reserved, and not supported")
    binary = field(parameters, "binary_data_output", bool, "the request", False)
    return Outline(
        inputs,
        _outputs(document, model, binary),
        priority=_count(parameters, "priority", "the request"),
        timeout_seconds=_count(parameters, "timeout", "the request") / 1e6 or None,
    )


def field(entry: dict[str, Any], key: str, kind: type, owner: str, default: Any = None) -> Any:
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


def _given(spec: TensorSpec, entry: dict[str, Any], settings: Settings) -> Given:
    owner = f"input {spec.name!r}"
    datatype, expected = field(entry, "datatype", str, owner), datatype_name(spec.dtype)
    if datatype.upper() != expected:
        raise InvalidInput(f"{owner} expects datatype {expected}, got {datatype!r}")
    shape = checked_shape(spec, field(entry, "shape", list, owner), settings)
    parameters = _tensor_parameters(entry, owner)
    is_binary = "binary_data_size" in parameters
    if is_binary == (entry.get("data") is not None):
        raise InvalidInput(f"{owner} needs either 'data' or the parameter 'binary_data_size'")
    binary_bytes = _count(parameters, "binary_data_size", owner) if is_binary else None
    return Given(spec, shape, prod(shape), binary_bytes)


def _tensor_parameters(entry: dict[str, Any], owner: str) -> dict[str, Any]:
    parameters: dict[str, Any] = field(entry, "parameters", dict, owner, {})
    if "shared_memory_region" in parameters:
        raise InvalidInput(f"{owner} names a shared memory region, which is not supported")
    return parameters


def checked_shape(spec: TensorSpec, given: list[Any], settings: Settings) -> tuple[int, ...]:
    """Bounded before anything is allocated. `[]` and `[1]` stand for each other."""
    if not all(is_whole(size) and size >= 0 for size in given):
        raise InvalidInput(
            f"the shape of input {spec.name!r} must be its real sizes, as integers from 0, "
            f"got {quote(given)}"
        )
    shape = tuple(map(int, given))
    settings.limits.check_tensor(TensorType(shape, spec.dtype), spec.name)
    if shape != spec.shape:
        if spec.shape in ((), (1,)) and shape in ((), (1,)):
            return spec.shape
        spec.check_shape(shape)
    return shape


def _outputs(document: dict[str, Any], model: Interface, binary: bool) -> dict[str, Wanted]:
    entries = field(document, "outputs", list, "the request", [])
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
        outputs[name] = Wanted(field(parameters, "binary_data", bool, owner, binary), classes)
    return outputs
