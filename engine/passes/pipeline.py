"""The order of the passes. Constants were folded already, as the program was traced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engine.passes.duplicates import merge_duplicates
from engine.passes.epilogues import fuse_epilogues
from engine.passes.fuse import fuse_maps
from engine.passes.no_ops import drop_no_ops
from engine.passes.rewrite import drop_dead_code
from engine.passes.scales import fold_scales
from engine.passes.views import merge_views
from simulator.ir.program import Program

Pass = Callable[[Program], Program]

PASSES: tuple[Pass, ...] = (
    drop_dead_code,
    merge_views,
    drop_no_ops,
    merge_duplicates,
    fold_scales,
    fuse_maps,
    fuse_epilogues,
)


@dataclass(frozen=True)
class PassEffect:
    """Steps are counted inside branches and loops too."""

    name: str
    steps_before: int
    steps_after: int


def run_passes(program: Program, passes: Sequence[Pass]) -> tuple[Program, list[PassEffect]]:
    effects = []
    steps = _count_steps(program)
    for transform in passes:
        program, before = everywhere(transform, program), steps
        steps = _count_steps(program)
        effects.append(PassEffect(transform.__name__, before, steps))
    return program, effects


def everywhere(transform: Pass, program: Program) -> Program:
    """Apply a pass to the bodies of branches and loops, innermost first, and then to the rest."""
    if program.bodies:
        nodes = []
        for node in program.nodes:
            bodies = [everywhere(transform, body) for body in node.primitive.bodies]
            nodes.append(replace(node, primitive=node.primitive.with_bodies(bodies)))
        program = Program(program.inputs, tuple(nodes), program.outputs)
    return transform(program)


def _count_steps(program: Program) -> int:
    return sum(len(body.nodes) for body in program.nested())
