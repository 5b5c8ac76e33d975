from dataclasses import replace

import pytest

from simulator.chip.planner import Planning, plan_contraction
from simulator.chip.target import TARGETS, find_target
from simulator.ir.dtypes import FLOAT32
from simulator.ir.work import Contraction

MK2 = TARGETS["mk2"]
LARGE = Contraction(1, 8192, 3072, 768, FLOAT32)


def planned(work, proportion, target=MK2):
    return plan_contraction(work, target, Planning(memory_proportion=proportion))


def test_the_budget_is_a_share_of_the_whole_tile_and_less_of_it_costs_time():
    proportions = (1, 0.6, 0.3, 0.15)
    costs = [planned(LARGE, proportion) for proportion in proportions]
    for cost, proportion in zip(costs, proportions, strict=True):
        assert proportion / 2 < cost.rival_bytes / MK2.tile_bytes <= proportion
        assert cost.working_bytes <= cost.rival_bytes
    assert sorted({cost.cycles for cost in costs}) == [cost.cycles for cost in costs]


def test_a_budget_that_no_plan_meets_is_doubled_so_a_lower_one_can_need_more():
    needs = {n: planned(LARGE, n / 100).working_bytes / MK2.tile_bytes for n in range(1, 12)}
    lowest_met = min(n for n, need in needs.items() if need <= n / 100)
    assert planned(LARGE, (lowest_met - 1) / 100) == planned(LARGE, 2 * (lowest_met - 1) / 100)
    assert needs[lowest_met - 1] > needs[lowest_met]


def test_beyond_twice_a_tile_the_budget_is_dropped():
    one_tile = find_target("mk2", tiles_per_ipu=1)
    unbounded = planned(LARGE, 1, replace(one_tile, tile_bytes=1 << 40))
    assert planned(LARGE, 0.6, one_tile).working_bytes == unbounded.working_bytes


@pytest.mark.parametrize(
    ("work", "can_be_cut"),
    [
        (Contraction(1 << 21, 1, 1, 1, FLOAT32), False),
        (Contraction(1, 1 << 21, 9, 1, FLOAT32, taps=9), False),
        (Contraction(1, 1 << 15, 9, 64, FLOAT32, taps=9), True),
    ],
)
def test_passes_cut_channels_and_never_groups_or_a_windows_rows(work, can_be_cut):
    target = find_target("mk2", tiles_per_ipu=64)
    roomy = planned(work, 1, target)
    assert (planned(work, 0.05, target).working_bytes < roomy.working_bytes / 2) == can_be_cut
