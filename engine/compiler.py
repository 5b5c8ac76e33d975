"""From a traced program to the one that a device would run."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from engine.errors import InvalidOption
from engine.frontend.model import Model
from engine.options import CompileOptions
from engine.passes.fuse import fuse_maps
from engine.passes.pipeline import PASSES, Pass, PassEffect, everywhere, run_passes
from engine.passes.precision import halve_precision
from engine.passes.recompute import recompute_marked, recompute_to_fit
from simulator.chip.estimate import Estimate, with_ample_room
from simulator.chip.planner import Planning
from simulator.chip.pricing import Pricer
from simulator.chip.simulation import Simulation, simulate
from simulator.chip.target import Target
from simulator.chip.walk import Fullness
from simulator.ir.dtypes import kind
from simulator.ir.program import Program

RECOMPUTE_ROUNDS = 8


class _Aim(NamedTuple):
    """What recomputing is to bring within a tile."""

    reading: Callable[[Fullness], int]
    headroom: int = 0  # bytes to aim lower by, at each step that has a plan
    patience: int = 0  # the steps that may be left over for a later round


_NO_OVERFLOW = _Aim(attrgetter("planned"))
# The choice is greedy, so aiming lower can succeed where aiming just low enough does not.
_NO_REFUSAL = [_Aim(attrgetter("floor"), kib << 10, patience=4) for kib in (0, 16, 64)]


@dataclass(frozen=True, eq=False)
class Optimized:
    """A program as far as it is the same on every target."""

    program: Program
    without_recomputation: Program
    passes: list[PassEffect]


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    program: Program
    estimate: Estimate
    optimized: Optimized


def compile_program(traced: Program, target: Target, options: CompileOptions) -> DeviceProgram:
    optimized, pricer = optimize(traced, options), pricer_for(target, options)
    if estimate := with_ample_room(optimized.program, pricer):
        return DeviceProgram(optimized.program, estimate, optimized)
    simulation = fit_to_tiles(optimized.program, pricer, options)
    return DeviceProgram(simulation.program, simulation.estimate, optimized)


def check_precision(model: Model, options: CompileOptions) -> None:
    """`fp32` stands for the model's own precision, so it must not be said of a model in halves."""
    if options.precision != "fp32":
        return
    read = (symbol for node in model.graph.nodes for symbol in node.reads)
    dtypes = {symbol.constant.type.dtype for symbol in read if symbol.constant}
    dtypes.update(spec.dtype for spec in model.signature.inputs)
    if halves := [dtype for dtype in dtypes if kind(dtype) == "f" and dtype.itemsize == 2]:
        raise InvalidOption(
            f"precision is 'fp32', but the model computes in {halves[0]}, and nothing is widened; "
            "use precision=model"
        )


def optimize(traced: Program, options: CompileOptions) -> Optimized:
    """Recomputation comes last, because the passes would merge its copies away."""
    plain, effects = run_passes(traced, _passes(options))
    is_marked = any(node.mark == "recompute" for body in plain.nested() for node in body.nodes)
    return Optimized(everywhere(recompute_marked, plain) if is_marked else plain, plain, effects)


def pricer_for(target: Target, options: CompileOptions) -> Pricer:
    return Pricer(target, Planning(options.partials == "fp16", options.available_memory_proportion))


def fit_to_tiles(program: Program, pricer: Pricer, options: CompileOptions) -> Simulation:
    """`auto` recomputes if that ends an overflow, or else if it brings the floor within a tile."""
    plain = simulate(program, pricer)
    if options.recompute != "auto" or plain.fits:
        return plain
    for aim in [_NO_OVERFLOW] if plain.estimate.floor_fits else [_NO_OVERFLOW, *_NO_REFUSAL]:
        if shrunk := _shrunk(plain, pricer, aim):
            return shrunk
    return plain


def _passes(options: CompileOptions) -> list[Pass]:
    passes = list(PASSES) if options.optimize else []
    if options.precision == "fp16":
        # Weights are folded first, to be rounded only once; the casts then fuse like any map.
        passes.insert(PASSES.index(fuse_maps) if passes else 0, halve_precision)
    return passes


def _shrunk(simulation: Simulation, pricer: Pricer, aim: _Aim) -> Simulation | None:
    """That of a program which recomputes enough. If none is found, no cycles are spent in vain."""
    target = pricer.target
    if any(ipu.always_live_tile_bytes >= target.tile_bytes for ipu in simulation.ipus):
        return None
    for _ in range(RECOMPUTE_ROUNDS):
        program, steps = simulation.program, simulation.steps
        needed = np.array([aim.reading(step.fullness) for step in steps], float)
        needed += [aim.headroom if step.cost.rival_bytes else 0 for step in steps]
        excess = (needed - target.tile_bytes) * target.tiles_per_ipu
        trial = recompute_to_fit(program, steps, excess, aim.patience)
        if trial is program:
            break
        simulation = simulate(trial, pricer)
        if aim.reading(simulation.fullness) <= target.tile_bytes:
            return simulation
    return None
