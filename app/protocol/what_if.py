"""What a profile is asked about, in a query or on the command line."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from app.errors import describe_invalid
from app.protocol.schemas import OptionChanges
from app.protocol.shapes import parse_dims, parse_shapes
from engine.errors import InvalidOption
from engine.signature import Shapes, Signature
from simulator.chip.target import TARGETS

_DIFFERENCE = re.compile(r"\s*([\w-]+)\s*[:=](.+)", re.DOTALL)


class Subject(BaseModel):
    """The sizes of the inputs, and the chip."""

    shape: list[str] = Field([], description="`NAME:1,128`, once for each dynamic input.")
    dim: list[str] = Field([], description="`NAME:8`, once for each named dimension.")
    target: str | None = Field(None, description=", ".join(TARGETS))
    tiles_per_ipu: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_known_names(cls, given: dict[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in given if name not in cls.model_fields]:
            words = {"name": repr(unknown[0]), "known": ", ".join(cls.model_fields)}
            raise PydanticCustomError("unknown", "there is no parameter {name}; use {known}", words)
        return given

    @property
    def device(self) -> dict[str, Any]:
        """Only what it changes."""
        return self.model_dump(include={"target", "ipus", "tiles_per_ipu"}, exclude_none=True)

    def shapes(self, signature: Signature, *, implies_batch: bool) -> Shapes:
        given, dims = parse_shapes(self.shape), parse_dims(self.dim)
        return signature.complete(given, dims, implies_batch=implies_batch)

    def reshaped(self, signature: Signature, shapes: Shapes) -> Shapes:
        """`shapes`, with its own sizes in place of theirs."""
        given, dims = parse_shapes(self.shape), parse_dims(self.dim)
        return signature.complete({**signature.resized(shapes, dims), **given}, dims)


class Configuration(Subject, OptionChanges):
    """Sizes, device and compile options. What is left out stays as it was."""

    ipus: int | None = None


def parse_versus(texts: Iterable[str]) -> Configuration:
    """Each is NAME:VALUE, a field in which a second configuration differs from the first."""
    fields: dict[str, Any] = {"shape": [], "dim": []}
    for text in texts:
        match = _DIFFERENCE.fullmatch(text)
        if not match or (name := match[1].replace("-", "_")) not in Configuration.model_fields:
            raise InvalidOption(
                f"versus {text!r} must be a name and a value, as in precision:fp16 or "
                f"dim:batch:8; the names are {', '.join(Configuration.model_fields)}"
            )
        if name in ("shape", "dim"):
            fields[name].append(match[2])
        elif name in fields:
            raise InvalidOption(f"versus gives {name} twice, but only two can be compared")
        else:
            fields[name] = match[2].strip()
    try:
        return Configuration.model_validate(fields)
    except ValidationError as error:
        raise InvalidOption(f"versus {describe_invalid(error.errors())}") from None
