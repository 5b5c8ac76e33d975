"""Compiles a model for other batch sizes, options and devices. Nothing is run or cached."""

from collections.abc import Iterable
from dataclasses import replace

from engine.compiler import compile_program
from engine.errors import Refusal
from engine.profile.records import Remedy, Sweep, SweepPoint
from engine.runtime.compiled import CompiledModel
from engine.signature import Shapes
from simulator.chip.simulation import Simulation, simulate
from simulator.chip.target import MAX_IPUS, TARGETS
from simulator.ir.program import Program

MAX_BATCH = 1 << 16

# Changes, each with its outcome. They are compiled only as they are asked for.
Trials = Iterable[tuple[str, Simulation | None]]


def search_batches(model: CompiledModel, shapes: Shapes) -> Sweep:
    """Double the batch until it does not fit, and then bisect."""
    points: dict[int, SweepPoint] = {}
    fitting, failing = 0, MAX_BATCH + 1
    while fitting + 1 < failing:
        batch = (2 * fitting or 1) if failing > MAX_BATCH else (fitting + failing) // 2
        if found := _at_batch(model, shapes, batch):
            seconds = found.estimate.cycles / model.device.target.clock_hz
            rate = batch / seconds if seconds else 0.0
            points[batch] = SweepPoint(
                batch,
                found.estimate.fits,
                found.peak_tile_bytes,
                found.estimate.cycles,
                seconds,
                rate,
            )
        if found and found.estimate.fits:
            fitting = batch
        else:
            failing = batch
    return Sweep([points[batch] for batch in sorted(points)], fitting, failing in points)


def find_remedies(model: CompiledModel, shapes: Shapes) -> list[Remedy]:
    """The changes that make a model fit, each tried alone; failing that, fp16 on more IPUs."""
    target, options = model.device.target, model.options
    program, traced = model.executable(shapes).compiled.program, model.trace(shapes).program

    def first_fit(trials: Trials) -> list[Remedy]:
        for change, found in trials:
            if found and found.estimate.fits:
                return [
                    Remedy(change, found.peak_tile_bytes, found.estimate.cycles / target.clock_hz)
                ]
        return []

    def on_devices(program: Program, field: str, counts: Iterable[int], prefix: str = "") -> Trials:
        for count in counts:
            larger = replace(target, **{field: count})  # type: ignore[arg-type]
            found = simulate(program, larger, half_partials=options.partials == "fp16")
            yield f"{prefix}{field}={count}", found

    more_ipus = [1 << power for power in range(target.ipus.bit_length(), MAX_IPUS.bit_length())]
    whole_chip = {TARGETS[target.name].tiles_per_ipu} - {target.tiles_per_ipu}
    remedies = first_fit(_smaller_batches(model, shapes))
    halved = None
    if options.precision != "fp16":
        halved = compile_program(traced, target, replace(options, precision="fp16"))
        remedies += first_fit([("precision=fp16", _simulated(model, halved.program))])
    if options.recompute == "none":
        recomputed = compile_program(traced, target, replace(options, recompute="auto"))
        remedies += first_fit([("recompute=auto", _simulated(model, recomputed.program))])
    remedies += first_fit(on_devices(program, "ipus", more_ipus))
    remedies += first_fit(on_devices(program, "tiles_per_ipu", whole_chip))
    if halved and not remedies:
        return first_fit(on_devices(halved.program, "ipus", more_ipus, "precision=fp16 with "))
    return remedies


def _smaller_batches(model: CompiledModel, shapes: Shapes) -> Trials:
    """Falling powers of two, unless even one sample is too many."""
    given = model.model.signature.batch_size(shapes) or 0
    if given > 1 and (single := _at_batch(model, shapes, 1)) and single.estimate.fits:
        for power in reversed(range((given - 1).bit_length())):
            yield f"batch {1 << power}", _at_batch(model, shapes, 1 << power)


def _at_batch(model: CompiledModel, shapes: Shapes, batch: int) -> Simulation | None:
    try:
        segment = model.trace(model.model.signature.at_batch(shapes, batch))
    except Refusal:  # the model cannot take this batch, or it breaks a limit
        return None
    compiled = compile_program(segment.program, model.device.target, model.options)
    return _simulated(model, compiled.program)


def _simulated(model: CompiledModel, program: Program) -> Simulation:
    return simulate(program, model.device.target, half_partials=model.options.partials == "fp16")
