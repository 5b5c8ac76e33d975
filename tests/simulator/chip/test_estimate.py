from dataclasses import replace

import pytest

from engine.passes.pipeline import PASSES, run_passes
from simulator.chip.estimate import with_ample_room
from simulator.chip.simulation import simulate
from simulator.chip.target import find_target
from simulator.chip.timing import Pricer
from tests.support.programs import traced
from tests.support.random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(20))
def test_the_quick_estimate_is_the_simulations_or_declines(seed):
    program, _ = run_passes(traced(RandomGraph(seed).model()), PASSES)
    chip = find_target("mk2", tiles_per_ipu=1 + seed % 4)
    needed = simulate(program, chip).peak_tile_bytes
    answered = []
    for tile_bytes in (needed // 2, needed, 2 * needed, chip.tile_bytes):
        target = replace(chip, tile_bytes=tile_bytes)
        quick = with_ample_room(program, Pricer(target, half_partials=False))
        assert quick in (None, simulate(program, target).estimate)
        answered.append(quick is not None)
    assert answered[-1] == (len(list(program.nested())) == 1)
    assert not answered[0]
