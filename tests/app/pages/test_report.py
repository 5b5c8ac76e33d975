import re
from dataclasses import replace

import pytest

from app.pages.charts import Axis
from app.pages.report import render_report
from app.pages.units import BYTES, SECONDS, share
from engine import InferenceSession
from engine.profile import Review, sweep_batches
from simulator import Device
from tests.support.models import parse
from tests.support.pages import AWKWARD, awkwardly_named, section, text, two_layers
from tests.support.profiles import WIDTH, compiled, perceptron


def profile_of(model, shapes=None, **device):
    return InferenceSession(model, device=Device(**device)).profile(shapes)


def report_of(profile, name, version=None):
    return render_report([Review(profile)], name, version)


def area(chart, layer):
    """The share of the plot that lies under the top of a layer."""
    path = chart.find(f".//path[@class='{layer}']").get("d")
    total = left = 0
    for y, right in re.findall(r"V([\d.e+-]+)H([\d.]+)", path):
        total += (100 - float(y)) * (float(right) - left)
        left = float(right)
    return total / 100**2


def test_the_verdict_comes_first_with_the_profiles_figures():
    profile = profile_of(two_layers(), {"x": (4, 64)})
    page = report_of(profile, "mlp", "3")
    sections = re.findall(r'<section id="(\w+)"', page)
    assert sections == ["verdict", "tiles", "liveness", "timeline", "operators", "peak", "passes"]
    verdict = text(section(page, "verdict"))
    assert verdict.startswith("Fits on 1 mk2 IPU Estimate")
    assert f"{profile.cycles:,} cycles" in verdict
    assert f"needs {profile.memory.peak_tile_bytes:,} bytes and has 638,976" in verdict
    assert "No IPU was run" in verdict
    assert "MatMul_wide" in text(section(page, "operators"))


def test_a_model_that_does_not_fit_shows_the_overflow_and_the_remedies():
    profile = profile_of(two_layers(), {"x": (2048, 64)}, tiles_per_ipu=2)
    page = report_of(profile, "mlp")
    verdict = text(section(page, "verdict"))
    assert verdict.startswith("Does not fit on 1 mk2 IPU")
    assert profile.remedies
    assert all(remedy.change in verdict for remedy in profile.remedies)
    tiles = section(page, "tiles")
    limit = 1 - float(tiles.find(".//line[@class='limit']").get("y1").rstrip("%")) / 100
    assert area(tiles, "used") == pytest.approx(limit, abs=0.001)
    assert area(tiles, "over") > limit + 0.1


def test_the_timeline_gives_each_phase_its_share():
    profile = profile_of(two_layers(), {"x": (512, 64)}, ipus=2)
    timeline = section(report_of(profile, "mlp"), "timeline")
    compute = sum(step.compute_cycles for step in profile.steps) / profile.cycles
    exchange = sum(step.exchange_cycles for step in profile.steps) / profile.cycles
    tops = [area(timeline, phase) for phase in ("compute", "exchange", "sync")]
    assert tops == pytest.approx([compute, compute + exchange, 1], abs=0.002)


def test_a_large_profile_stays_light_and_keeps_its_peaks():
    profile = profile_of(two_layers(), {"x": (4, 64)}, ipus=64)
    steps = profile.steps * 5000
    steps[7777] = replace(steps[7777], name="spike", live_tile_bytes=600 << 10)
    profile.memory.per_tile_bytes[41][1234] = 500 << 10
    page = report_of(replace(profile, steps=steps, cycles=5000 * profile.cycles), "mlp")
    assert len(page.encode()) < 200_000
    assert "IPU 41, tile 1234: 500 KiB" in text(section(page, "tiles"))
    assert "Step 7777: spike 600 KiB" in text(section(page, "liveness"))


def test_names_stay_text():
    profile = profile_of(awkwardly_named(), {f"{AWKWARD}x": (4, 64)})
    page = report_of(profile, AWKWARD, AWKWARD)
    assert "<img" not in page
    for name in ("verdict", "liveness", "timeline", "operators", "peak"):
        assert AWKWARD.replace("\x1b", "") in text(section(page, name))


@pytest.mark.parametrize(
    ("graph", "verdict"),
    [
        ("(float[2] x) => (float[2] x) {}", "Fits on 1 mk2 IPU Estimate"),
        ("(float[0] x) => (float[0] y) { y = Relu(x) }", "Fits on 1 mk2 IPU Estimate"),
        ("(float[4] x) => (int64[1, N] y) { i = NonZero(x) y = Neg(i) }", "depends on data"),
    ],
    ids=["no steps", "no elements", "incomplete"],
)
def test_a_model_with_little_to_show_still_has_a_verdict(graph, verdict):
    page = report_of(profile_of(parse(graph)), "odd")
    assert verdict in text(section(page, "verdict"))
    assert not re.search(r"\b(nan|inf)\b", page)


def test_figures_are_rounded_to_a_unit_that_suits_them():
    sizes = [BYTES(count) for count in (0, 8, 1023, 1024, 638_976, 3 << 29)]
    assert sizes == ["0", "8 B", "1,023 B", "1 KiB", "624 KiB", "1.5 GiB"]
    assert [SECONDS(time) for time in (4.5e-7, 0.0012345, 2000)] == ["450 ns", "1.23 ms", "2,000 s"]
    assert [share(part, 10_000) for part in (0, 1, 2500)] == ["0.0%", "<0.1%", "25.0%"]


def test_ticks_fall_on_round_numbers():
    assert Axis.measuring("Time", 0.0004, SECONDS).ticks[1] == (25, "100")
    assert [tick.label for tick in Axis("Step", 2, is_count=True).ticks] == ["0", "1", "2"]
    assert [tick.label for tick in Axis("Time", 1.3).ticks][-2:] == ["1", "1.2"]


def test_a_risk_is_shown_with_its_way_out_and_in_the_sweep():
    model = compiled(perceptron(), tiles=8)
    batch = sweep_batches(model, {}).sweep.largest_safe_batch + 1
    profile = sweep_batches(model, {"h0": (batch, WIDTH)})
    page = report_of(profile, "mlp")
    verdict = text(section(page, "verdict"))
    assert verdict.startswith("At risk of overflowing on 1 mk2 IPU")
    assert f"available_memory_proportion={profile.safe_memory_proportion}." in verdict
    cells = {(td.get("class"), td.text) for td in section(page, "sweep").iter("td")}
    assert {("word good", "fits"), ("word warn", "at risk"), ("word bad", "overflows")} <= cells


def test_ipus_are_marked_on_the_steps_only_where_they_take_their_turns_in_order():
    profile = profile_of(perceptron(), {"h0": (8, WIDTH)}, ipus=3, tiles_per_ipu=8)
    assert "IPU 2" in text(section(report_of(profile, "mlp"), "liveness"))
    jumping = [replace(step, ipu=ipu) for step, ipu in zip(profile.steps, (0, 2, 0), strict=True)]
    page = report_of(replace(profile, steps=jumping), "mlp")
    assert "IPU 0" not in text(section(page, "liveness")) + text(section(page, "timeline"))


def test_figures_beyond_64_bits_are_still_drawn():
    profile = profile_of(perceptron(), {"h0": (10**15, WIDTH)}, tiles_per_ipu=1)
    assert profile.cycles > 1 << 63
    page = report_of(profile, "mlp")
    assert area(section(page, "tiles"), "over") > 0.5
    assert area(section(page, "timeline"), "compute") > 0


def test_many_inputs_that_are_alike_are_listed_once():
    pasts = [f"past{layer}" for layer in range(5)]
    inputs = ", ".join(f"float[N, 2] {name}" for name in ["x", *pasts])
    model = parse(f"({inputs}) => (float[N, 2] y) {{ y = Sum(x, {', '.join(pasts)}) }}")
    reviews = [Review(profile_of(model, dict.fromkeys(["x", *pasts], (n, 2)))) for n in (1, 4)]
    page = render_report(reviews, "net", None)
    assert "<code>x [1, 2]</code>" in page
    assert page.count("past0 and 4 like it") == 2  # in the heading, and among the differences
    assert "past3 [" not in page
