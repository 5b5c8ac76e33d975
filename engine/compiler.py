"""From a traced program to the one that a device would run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from engine.options import CompileOptions
from engine.passes.fuse import fuse_maps
from engine.passes.pipeline import PASSES, Pass, PassEffect, everywhere, run_passes
from engine.passes.precision import halve_precision
from engine.passes.recompute import recompute_marked, recompute_to_fit
from simulator.chip.estimate import Estimate, with_ample_room
from simulator.chip.simulation import Simulation, simulate
from simulator.chip.target import Target
from simulator.chip.timing import Pricer
from simulator.ir.program import Program

RECOMPUTE_ROUNDS = 8


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    program: Program
    estimate: Estimate
    without_recomputation: Program
    passes: list[PassEffect]


def compile_program(traced: Program, target: Target, options: CompileOptions) -> DeviceProgram:
    """Recomputation comes last, because the passes would merge its copies away."""
    half_partials = options.partials == "fp16"
    optimized, effects = run_passes(traced, _passes(options))
    program = optimized
    if any(node.mark == "recompute" for body in optimized.nested() for node in body.nodes):
        program = everywhere(recompute_marked, optimized)
    if estimate := with_ample_room(program, Pricer(target, half_partials)):
        return DeviceProgram(program, estimate, optimized, effects)
    on_target = partial(simulate, target=target, half_partials=half_partials)
    simulation = on_target(program)
    if options.recompute == "auto" and not simulation.estimate.fits:
        program, simulation = _shrunk(program, simulation, target, on_target)
    return DeviceProgram(program, simulation.estimate, optimized, effects)


def _passes(options: CompileOptions) -> list[Pass]:
    passes = list(PASSES) if options.optimize else []
    if options.precision == "fp16":
        # Weights are folded first, to be rounded only once; the casts then fuse like any map.
        passes.insert(PASSES.index(fuse_maps) if passes else 0, halve_precision)
    return passes


def _shrunk(
    program: Program, first: Simulation, target: Target, on_target: Callable[[Program], Simulation]
) -> tuple[Program, Simulation]:
    """A program that fits by recomputing. If none is found, no cycles are spent in vain."""
    trial, simulation = program, first
    if all(ipu.always_live_tile_bytes < target.tile_bytes for ipu in first.ipus):
        for _ in range(RECOMPUTE_ROUNDS):
            trial, previous = recompute_to_fit(trial, simulation.steps, target), trial
            if trial is previous:
                break
            simulation = on_target(trial)
            if simulation.estimate.fits:
                return trial, simulation
    return program, first
