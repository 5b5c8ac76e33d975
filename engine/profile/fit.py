"""The verdict on a model: its profile, or the refusal of a program that does not fit."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from engine.compiler import DeviceProgram
from engine.errors import DoesNotFit, InvalidInput
from engine.profile.describe import describe
from engine.profile.records import Profile
from engine.profile.what_if import batched_inputs, find_remedies, search_batches
from engine.runtime.requests import Shapes
from engine.signature import DYNAMIC

if TYPE_CHECKING:
    from engine.runtime.compiled import CompiledModel

TENSORS_NAMED = 3

# Checking remedies takes many compiles, so a refusal is kept for as long as its program is.
_refusals: WeakKeyDictionary[DeviceProgram, str] = WeakKeyDictionary()


def profile_model(model: CompiledModel, shapes: Shapes) -> Profile:
    executable = model.executable(shapes)
    profile = describe(
        executable.compiled, model.device.target, model.options, complete=executable.segment.is_last
    )
    return profile if profile.fits else replace(profile, remedies=find_remedies(model, shapes))


def sweep_batches(model: CompiledModel, shapes: Shapes) -> Profile:
    """The profile, with a sweep. An input whose only dynamic axis is the first needs no shape."""
    signature = model.model.signature
    implied = {
        spec.name: (1, *spec.shape[1:])
        for spec in signature.inputs
        if spec.shape and spec.shape[0] == DYNAMIC and DYNAMIC not in spec.shape[1:]
    }
    batch = next((shape[0] for shape in shapes.values() if shape), 1)
    shapes = {name: (batch, *shape[1:]) for name, shape in implied.items()} | dict(shapes)
    profile = profile_model(model, shapes)
    if not batched_inputs(signature, shapes):
        raise InvalidInput(
            "there is no batch size to sweep, as no input has a dynamic first axis; "
            "export the model with one"
        )
    return replace(profile, sweep=search_batches(model, shapes))


def check_fit(model: CompiledModel, compiled: DeviceProgram, shapes: Shapes | None) -> None:
    """Refuse a program that overflows a tile, unless the options allow it.

    Remedies are tried at `shapes`. Pass None for a segment that was traced from data.
    """
    if compiled.estimate.fits or not model.options.enforce_memory:
        return
    if compiled not in _refusals:
        profile = describe(compiled, model.device.target, model.options)
        _refusals[compiled] = f"{_overflow(profile)} {_advice(model, shapes)}"
    raise DoesNotFit(_refusals[compiled])


def _overflow(profile: Profile) -> str:
    memory = profile.memory
    when = ""
    if memory.peak_step is not None:
        step = profile.steps[memory.peak_step]
        when = f" at step {memory.peak_step} ({step.op} {step.name!r})"
    largest = ", ".join(
        f"{tensor.name!r} ({tensor.datatype} {tensor.shape}, {tensor.bytes:,} bytes)"
        for tensor in memory.largest_tensors[:TENSORS_NAMED]
    )
    return (
        f"the model does not fit on {profile.ipus} x {profile.target} with "
        f"{profile.tiles_per_ipu} tiles: tile {memory.peak_tile} of IPU {memory.peak_ipu} needs an "
        f"estimated {memory.peak_tile_bytes:,} bytes{when}, but has {memory.tile_bytes:,}. "
        f"The largest live tensors are {largest}."
    )


def _advice(model: CompiledModel, shapes: Shapes | None) -> str:
    if shapes is None:
        finding = "This step's shapes depend on data, so no remedy was checked."
    elif remedies := find_remedies(model, shapes):
        finding = f"Checked to fit: {'; or '.join(remedy.change for remedy in remedies)}."
    else:
        finding = "No remedy that was checked makes it fit."
    return f"{finding} Set enforce_memory=false to run it anyway."
