"""What a model takes and gives. Plain data, so that the HTTP process can check a request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from engine.errors import InvalidInput

DYNAMIC = -1

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class TensorSpec:
    """One input or output, as the model declares it. Strings have dtype `object`."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None  # None: even the rank is not declared
    optional: bool = False  # an input that has a default
    is_tensor: bool = True  # false for a sequence or an optional, which only Python can pass
    class_labels: tuple[int, ...] | tuple[str, ...] | None = None  # of a final ZipMap

    @property
    def is_static(self) -> bool:
        return self.shape is not None and DYNAMIC not in self.shape

    @property
    def has_batch_axis(self) -> bool:
        """The batch is the first axis, if that is open. An undeclared rank leaves it open."""
        return self.is_tensor and (self.shape is None or self.shape[:1] == (DYNAMIC,))

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape is None:
            return
        if len(shape) != len(self.shape) or any(
            given < 0 or declared not in (DYNAMIC, given)
            for declared, given in zip(self.shape, shape, strict=True)
        ):
            hint = "" if self.is_static else " (-1 is any size)"
            raise InvalidInput(
                f"input {self.name!r} expects shape {list(self.shape)}{hint}, got {list(shape)}"
            )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @cached_property
    def inputs_by_name(self) -> Mapping[str, TensorSpec]:
        return {spec.name: spec for spec in self.inputs}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.inputs if not spec.optional)

    @property
    def is_static(self) -> bool:
        return all(spec.is_static and spec.is_tensor for spec in self.inputs if not spec.optional)

    @property
    def is_batched(self) -> bool:
        """Whether every input that a request must send takes any number of samples."""
        required = [spec for spec in self.inputs if not spec.optional]
        return bool(required) and all(spec.has_batch_axis for spec in required)

    def batch_size(self, shapes: Shapes) -> int | None:
        """That of the first input which has a batch axis."""
        batched = (shapes.get(spec.name) for spec in self.inputs if spec.has_batch_axis)
        return next((shape[0] for shape in batched if shape), None)

    def at_batch(self, shapes: Shapes, batch: int) -> Shapes:
        """An input whose first axis differs from the batch size keeps it."""
        old = self.batch_size(shapes)
        return {
            name: (batch, *shape[1:])
            if shape and shape[0] == old and self.inputs_by_name[name].has_batch_axis
            else shape
            for name, shape in shapes.items()
        }

    def check_names(self, names: Collection[str]) -> None:
        """Refuse a request that names an input the model lacks, or leaves one out."""
        unknown = [name for name in names if name not in self.inputs_by_name]
        missing = sorted(self.required.difference(names))
        if unknown or missing:
            faults = [f"unknown input {name!r}" for name in unknown]
            faults += [f"missing input {name!r}" for name in missing]
            raise InvalidInput(f"{', '.join(faults)}; the model takes {list(self.inputs_by_name)}")
