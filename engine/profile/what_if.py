"""Compiles a model for other batch sizes, options and devices. Nothing is run or cached."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.compiler import compile_program
from engine.errors import Refusal
from engine.options import CompileOptions
from engine.profile.records import Remedy, Sweep, SweepPoint
from engine.runtime.requests import Shapes
from engine.signature import DYNAMIC, Signature
from simulator.target import MAX_IPUS, TARGETS, Target

if TYPE_CHECKING:
    from engine.runtime.compiled import CompiledModel

MAX_BATCH = 1 << 16


def batched_inputs(signature: Signature, shapes: Shapes) -> list[str]:
    """The inputs whose first axis is dynamic, and as long as that of the first such input."""
    dynamic = [
        spec.name
        for spec in signature.inputs
        if shapes.get(spec.name) and (spec.shape is None or spec.shape[0] == DYNAMIC)
    ]
    return [name for name in dynamic if shapes[name][0] == shapes[dynamic[0]][0]]


def search_batches(model: CompiledModel, shapes: Shapes, limit: int = MAX_BATCH) -> Sweep:
    """Double the batch until it does not fit, and then bisect."""
    names = batched_inputs(model.model.signature, shapes)
    points: dict[int, SweepPoint] = {}
    fitting, failing = 0, limit + 1
    while fitting + 1 < failing:
        batch = min(2 * fitting or 1, limit) if failing > limit else (fitting + failing) // 2
        point = _try_batch(model, {**shapes, **{n: (batch, *shapes[n][1:]) for n in names}}, batch)
        if point:
            points[batch] = point
        if point and point.fits:
            fitting = batch
        else:
            failing = batch
    return Sweep([points[batch] for batch in sorted(points)], fitting, failing in points)


def _try_batch(model: CompiledModel, shapes: Shapes, batch: int) -> SweepPoint | None:
    try:
        traced = model.trace(shapes).program
    except Refusal:  # the model cannot take this batch, or it breaks a limit
        return None
    target = model.device.target
    found = compile_program(traced, target, model.options).estimate
    seconds = found.cycles / target.clock_hz
    rate = batch / seconds if seconds else 0.0
    return SweepPoint(batch, found.fits, found.peak_tile_bytes, found.cycles, seconds, rate)


def find_remedies(model: CompiledModel, shapes: Shapes) -> list[Remedy]:
    """The changes that make a model fit, each tried alone; failing that, fp16 on more IPUs."""
    traced, target, options = model.trace(shapes).program, model.device.target, model.options

    def check(change: str, target: Target, options: CompileOptions) -> Iterator[Remedy]:
        found = compile_program(traced, target, options).estimate
        if found.fits:
            yield Remedy(change, found.peak_tile_bytes, found.cycles / target.clock_hz)

    def fewest_ipus(prefix: str, options: CompileOptions) -> list[Remedy]:
        for ipus in (
            1 << power for power in range(target.ipus.bit_length(), MAX_IPUS.bit_length())
        ):
            if found := list(check(f"{prefix}ipus={ipus}", replace(target, ipus=ipus), options)):
                return found
        return []

    remedies = list(_smaller_batch(model, shapes))
    halved = replace(options, precision="fp16")
    if halved != options:
        remedies += check("precision=fp16", target, halved)
    if options.recompute != "auto":
        remedies += check("recompute=auto", target, replace(options, recompute="auto"))
    if (tiles := TARGETS[target.name].tiles_per_ipu) > target.tiles_per_ipu:
        remedies += check(f"tiles_per_ipu={tiles}", replace(target, tiles_per_ipu=tiles), options)
    remedies += fewest_ipus("", options)
    if not remedies and halved != options:
        remedies += fewest_ipus("precision=fp16 with ", halved)
    return remedies


def _smaller_batch(model: CompiledModel, shapes: Shapes) -> Iterator[Remedy]:
    if names := batched_inputs(model.model.signature, shapes):
        sweep = search_batches(model, shapes, min(shapes[names[0]][0] - 1, MAX_BATCH))
        for point in sweep.points:
            if point.batch == sweep.largest_batch:
                yield Remedy(f"batch {point.batch}", point.peak_tile_bytes, point.seconds)
