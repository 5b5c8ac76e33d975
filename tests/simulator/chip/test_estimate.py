from dataclasses import replace

import pytest

from engine.passes.pipeline import PASSES, run_passes
from simulator.chip.estimate import with_ample_room
from simulator.chip.planner import Planning
from simulator.chip.pricing import Pricer
from simulator.chip.simulation import simulate
from simulator.chip.target import find_target
from tests.support.programs import traced
from tests.support.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(20))
def test_the_quick_estimate_is_the_simulations_or_declines(seed):
    program, _ = run_passes(traced(RandomGraph(seed).model()), PASSES)
    chip = find_target("mk2", tiles_per_ipu=1 + seed % 4)
    needed = simulate(program, Pricer(chip, Planning())).fullness.planned
    answered = []
    for tile_bytes in (needed // 2, needed, 2 * needed, chip.tile_bytes):
        pricer = Pricer(replace(chip, tile_bytes=tile_bytes), Planning())
        quick, simulation = with_ample_room(program, pricer), simulate(program, pricer)
        assert quick is None or (quick == simulation.estimate and simulation.fits)
        answered.append(quick is not None)
    assert answered[-1] == (len(list(program.nested())) == 1)
    assert not answered[0]
