"""From a traced program to the one that a device would run."""

from dataclasses import dataclass

from engine.options import CompileOptions
from engine.passes.pipeline import PASSES, PassEffect, run_passes
from simulator.program import Program
from simulator.target import Target
from simulator.tiles.estimate import Estimate
from simulator.tiles.simulation import simulate


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    program: Program
    estimate: Estimate
    without_recomputation: Estimate
    passes: list[PassEffect]


def compile_program(traced: Program, target: Target, options: CompileOptions) -> DeviceProgram:
    program, effects = run_passes(traced, PASSES if options.optimize else ())
    estimate = simulate(program, target, half_partials=options.partials == "fp16").estimate
    return DeviceProgram(program, estimate, estimate, effects)
