"""What a model takes and gives. Plain data, so that the HTTP process can check a request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat, zip_longest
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
    dim_names: tuple[str, ...] = ()  # one for each axis, and empty for an axis that has none

    @property
    def is_static(self) -> bool:
        return self.shape is not None and DYNAMIC not in self.shape

    @property
    def has_batch_axis(self) -> bool:
        """The batch is the first axis, if that is open. An undeclared rank leaves it open."""
        return self.is_tensor and (self.shape is None or self.shape[:1] == (DYNAMIC,))

    @property
    def naming(self) -> str:
        """The end of a message about its shape, if the model names any of its axes."""
        if not any(self.dim_names):
            return ""
        axes = zip(self.dim_names, self.shape or (), strict=False)
        return f"; the model calls its axes [{', '.join(name or str(n) for name, n in axes)}]"

    def sized(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        """Its shape, with these sizes for the axes of these names."""
        axes = zip_longest(self.dim_names, self.shape or ())
        return tuple(dims.get(name, size) for name, size in axes)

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
                f"{self.naming}"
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

    @property
    def dim_names(self) -> list[str]:
        return list(dict.fromkeys(name for spec in self.inputs for name in spec.dim_names if name))

    def complete(
        self, shapes: Shapes, dims: Mapping[str, int], *, implies_batch: bool = False
    ) -> Shapes:
        """`shapes`, and those that follow from the sizes of named dimensions.

        With `implies_batch`, a batch axis of no given size is like the others, or else 1.
        """
        self.check_names(self.required | shapes.keys())
        if unknown := [name for name in dims if name not in self.dim_names]:
            known = f"its dimensions are {self.dim_names}" if self.dim_names else "it names none"
            raise InvalidInput(f"the model has no dimension named {unknown[0]!r}; {known}")
        sized = {spec.name: spec.sized(dims) for spec in self.inputs if spec.shape}
        for name, shape in shapes.items():
            axes = zip(self.inputs_by_name[name].dim_names, shape, strict=False)
            if clash := next((dim for dim, size in axes if dims.get(dim, size) != size), None):
                raise InvalidInput(
                    f"input {name!r} is given the shape {list(shape)}, but its dimension "
                    f"{clash!r} the size {dims[clash]}; leave one of them out"
                )
        known_batches = {name: shape for name, shape in sized.items() if shape[0] != DYNAMIC}
        batch = self.batch_size({**known_batches, **shapes}) or 1
        if implies_batch:
            implied = {**self._batch_dims(batch), **dims}
            sized = {name: self.inputs_by_name[name].sized(implied) for name in sized}
        completed = dict(shapes)
        for name, shape in sized.items():
            spec = self.inputs_by_name[name]
            if implies_batch and shape[0] == DYNAMIC:
                shape = (batch, *shape[1:])
            if not (DYNAMIC in shape or spec.is_static or spec.optional):
                completed.setdefault(name, shape)
        return completed

    def batch_size(self, shapes: Shapes) -> int | None:
        """That of the first input which has a batch axis."""
        batched = (shapes.get(spec.name) for spec in self.inputs if spec.has_batch_axis)
        return next((shape[0] for shape in batched if shape), None)

    def at_batch(self, shapes: Shapes, batch: int) -> Shapes:
        """An input whose first axis differs from the batch size keeps it.

        A later axis follows if it has the batch's name, as in a decoder's cache.
        """
        old = self.batch_size(shapes)
        resized = {
            name: (batch, *shape[1:])
            if shape and shape[0] == old and self.inputs_by_name[name].has_batch_axis
            else shape
            for name, shape in shapes.items()
        }
        return resized if batch == old else self.resized(resized, self._batch_dims(batch))

    def resized(self, shapes: Shapes, dims: Mapping[str, int]) -> Shapes:
        """With these sizes for the axes of these names."""

        def resize(name: str, shape: Sequence[int]) -> tuple[int, ...]:
            axes = zip(chain(self.inputs_by_name[name].dim_names, repeat("")), shape, strict=False)
            return tuple(dims.get(dim, size) for dim, size in axes)

        return {name: resize(name, shape) for name, shape in shapes.items()}

    def _batch_dims(self, batch: int) -> dict[str, int]:
        """This size, under the name that the first input with a batch axis has for it."""
        batched = (spec for spec in self.inputs if spec.has_batch_axis and not spec.optional)
        names = next((spec.dim_names[:1] for spec in batched), ())
        return {name: batch for name in names if name}

    def check_names(self, names: Collection[str]) -> None:
        """Refuse a request that names an input the model lacks, or leaves one out."""
        unknown = [name for name in names if name not in self.inputs_by_name]
        missing = sorted(self.required.difference(names))
        if unknown or missing:
            faults = [f"unknown input {name!r}" for name in unknown]
            faults += [f"missing input {name!r}" for name in missing]
            raise InvalidInput(f"{', '.join(faults)}; the model takes {list(self.inputs_by_name)}")
