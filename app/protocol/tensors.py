"""One tensor's elements, to and from JSON and the binary form. Arrays here are flat."""

import struct
from collections.abc import Callable
from contextvars import Context
from itertools import chain
from typing import Any

import numpy as np
import orjson

from app.protocol.documents import quote
from engine.datatypes import DTYPES, datatype_name
from engine.errors import InvalidInput
from engine.signature import TensorSpec
from simulator.ir.dtypes import STRING, Array

_LENGTH = struct.Struct("<I")
_NUMBERS: set[type] = {int, float}
_PLAIN_TYPES: dict[str, set[type]] = {
    "f": _NUMBERS,
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": {str},
}
_NONE: set[type] = set()
_NOT_FINITE = {"nan", "inf", "-inf", "infinity", "-infinity"}
_WORDS = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)
_EXACT_FLOATS = 2**53
_NULL = ord("n")  # no number has this letter
_STRICT = Context()  # in which overflow raises; np.errstate costs more than a small tensor does
_STRICT.run(np.seterr, over="raise")


def from_json(spec: TensorSpec, data: Any, count: int) -> Array:
    """`data` is flat or nested. No value is wrapped, truncated or turned into infinity."""
    values, dtype = data if type(data) is list else [data], spec.dtype
    if not _PLAIN_TYPES.get(dtype.kind, _NONE).issuperset(map(type, values)):
        values = _plain_values(spec, values)
    if len(values) != count:
        raise InvalidInput(
            f"input {spec.name!r} has {len(values):,} elements, but its shape needs {count:,}"
        )
    try:
        if dtype.kind == "V":
            return _STRICT.run(lambda: np.array(values, np.float32).astype(dtype))
        return _STRICT.run(np.array, values, dtype)
    except (OverflowError, FloatingPointError):
        bounds = (
            np.iinfo(dtype)
            if dtype.kind in "iu"
            else np.finfo(dtype if dtype.kind == "f" else "f4")
        )
        low, high = int(bounds.min), int(bounds.max)
        worst = max(
            (x for x in values if type(x) in _NUMBERS), key=lambda x: max(low - x, x - high)
        )
        raise InvalidInput(
            f"input {spec.name!r} holds {worst}, which is out of range for "
            f"{datatype_name(dtype)} ({bounds.min} to {bounds.max})"
        ) from None


def _plain_values(spec: TensorSpec, values: list[Any]) -> list[Any]:
    """Flattened, and each one a value that numpy converts faithfully."""
    kind = "f" if spec.dtype == DTYPES["BF16"] else spec.dtype.kind
    subject = f"input {spec.name!r} is {datatype_name(spec.dtype)}"
    if kind not in _PLAIN_TYPES:
        raise InvalidInput(f"{subject}; send it as binary data")
    while (types := set(map(type, values))) == {list}:
        values = list(chain.from_iterable(values))
    if types <= _PLAIN_TYPES[kind]:
        return values
    if list in types:
        raise InvalidInput(f"input {spec.name!r} has lists and values side by side in its data")
    for at, value in enumerate(values):
        if not _SUITS[kind](value):
            raise InvalidInput(f"{subject}, but element {at} is {quote(value)}")
    return list(map(int, values)) if kind in "iu" else values


def _is_real(value: Any) -> bool:
    """The kserve client writes NaN as null."""
    is_word = type(value) is str and value.lower() in _NOT_FINITE
    return type(value) in _NUMBERS or value is None or is_word


def is_whole(value: Any) -> bool:
    return type(value) is int or (
        type(value) is float and value.is_integer() and abs(value) <= _EXACT_FLOATS
    )


_SUITS: dict[str, Callable[[Any], bool]] = {
    "f": _is_real,
    "i": is_whole,
    "u": is_whole,
    "b": lambda value: value in (0, 1),
    "O": lambda value: type(value) is str,
}


def from_binary(spec: TensorSpec, data: memoryview, count: int) -> Array:
    """Numbers are a view of `data`, not a copy."""
    if spec.dtype == STRING:
        return _split_strings(spec, data, count)
    if len(data) != count * spec.dtype.itemsize:
        raise InvalidInput(
            f"input {spec.name!r} has {len(data):,} bytes, but {count:,} elements of "
            f"{datatype_name(spec.dtype)} need {count * spec.dtype.itemsize:,}"
        )
    if spec.dtype.kind == "b":
        return np.not_equal(np.frombuffer(data, np.uint8), 0)
    return np.frombuffer(data, spec.dtype)


def _split_strings(spec: TensorSpec, data: memoryview, count: int) -> Array:
    strings: list[str] = []
    end = 0
    while len(strings) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(as_text(data[start:end]))
    if len(strings) != count or end != len(data):
        raise InvalidInput(
            f"the {len(data):,} bytes of input {spec.name!r} are not {count:,} strings, "
            "each after its length in four bytes"
        )
    return np.array(strings, STRING)


def as_text(data: memoryview) -> str:
    """Bytes that are not UTF-8 come out of `to_binary` as they went in."""
    return str(data, "utf-8", "surrogateescape")


def to_binary(array: Array) -> bytes | memoryview:
    """Numbers are a view of `array`, not a copy."""
    if array.dtype != STRING:
        return array.ravel().view(np.uint8).data
    strings = (text.encode(errors="surrogateescape") for text in array.flat)
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)


def to_json(name: str, array: Array) -> orjson.Fragment:
    """JSON has no NaN or infinity, so they become strings that numpy and JavaScript read back."""
    flat, kind = array.ravel(), array.dtype.kind
    if kind == "V":  # the narrow types that numpy itself lacks
        flat, kind = flat.astype(np.float32), "f"
    try:
        plain = flat.tolist() if kind == "O" else flat
        text = orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:
        raise InvalidInput(
            f"output {name!r} holds values that JSON cannot carry; ask for it with binary_data"
        ) from None
    if kind == "f" and _NULL in text:
        odd = flat[~np.isfinite(flat)]
        words = _WORDS[np.where(np.isnan(odd), 0, np.where(odd > 0, 1, 2))]
        text = text.replace(b"null", b"%b") % tuple(words)
    return orjson.Fragment(text)
