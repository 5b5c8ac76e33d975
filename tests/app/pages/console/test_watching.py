import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.console import MIXES_ROWS, opened, panel, run, version
from tests.support.pages import awkwardly_named
from tests.support.server import Server

pytestmark = pytest.mark.browser


def test_the_console_lists_models_their_batching_and_devices(page, server):
    page.goto(server.url)
    expect(version(opened(page, "mlp"), 1)).to_contain_text(
        re.compile(r"ready\s+default\s+Batched")
    )
    expect(opened(page, "mixes")).to_contain_text(re.compile("Not batched: .*Softmax_y"))
    expect(opened(page, "broken")).to_contain_text(re.compile("unavailable.*<b>no model</b>", re.S))
    expect(page.locator(".device")).to_contain_text(re.compile(r"mk2.*\d+%.*mlp/1", re.S))


def test_a_refresh_follows_the_server_and_keeps_what_was_typed(page, server):
    page.goto(server.url)
    field = opened(page, "mlp").get_by_label("N", exact=True)
    field.fill("7")
    server.put("brief", MIXES_ROWS)
    expect(panel(page, "brief")).to_be_visible()
    server.http.delete("/v2/models/brief")
    expect(panel(page, "brief")).to_have_count(0)
    expect(field).to_have_value("7")
    expect(field).to_be_focused()


def test_the_charts_count_the_traffic_since_the_page_opened(page, server):
    right, wrong = ({"x": np.ones((1, width), np.float32)} for width in (4, 5))
    server.put("busy", MIXES_ROWS)
    server.post("busy", wrong)
    page.goto(server.url)
    model = opened(page, "busy")
    for inputs in [right] * 5 + [wrong] * 3:
        server.post("busy", inputs)
    expect(model.locator(".errors strong")).to_have_text("3")
    expect(model.locator(".latency .headline")).to_have_text(
        re.compile(r"[\d.]+ .?s\s+/ [\d.]+ .?s")
    )
    expect(model.locator(".requests strong")).not_to_have_text("0")
    expect(model.locator("summary")).to_contain_text("3 errors")
    assert model.locator(".requests path").bounding_box()["height"] > 20
    expect(panel(page, "mlp").locator(".rate")).to_have_text("0/s")


def test_the_figures_follow_from_the_metrics_even_when_they_start_again(page, server):
    def metrics(fast, slow, queue):
        labels = 'model="mlp",version="1"'
        buckets = {"0.01": 0, "0.02": fast, "1.0": fast, "2.0": fast + slow, "+Inf": fast + slow}
        lines = [
            f'ipuserve_request_seconds_bucket{{le="{le}",{labels}}} {n}'
            for le, n in buckets.items()
        ]
        return "\n".join([*lines, f"nv_inference_pending_request_count{{{labels}}} {queue}"])

    readings = [metrics(0, 500, 0), metrics(80, 500, 9), metrics(0, 20, 4)]
    page.route(
        "**/metrics",
        lambda route: route.fulfill(body=readings.pop(0) if readings[1:] else readings[0]),
    )
    page.goto(server.url)
    model = opened(page, "mlp")
    expect(model.locator(".queue")).to_contain_text(re.compile(r"Queue\s+4\s.*peak 9", re.S))
    # Of 80 answers in 10 to 20 ms and 20 in 1 to 2 s, the 50th and the 99th.
    expect(model.locator(".latency .headline")).to_have_text(re.compile(r"≈ 16 ms\s+/ (1.9|2) s"))


def test_when_the_server_stops_all_is_stale_and_the_reason_is_in_view(page, tmp_path):
    page.set_viewport_size({"width": 375, "height": 500})
    with Server(tmp_path) as server:
        for name in ("open", "shut"):
            server.put(name, MIXES_ROWS)
        page.goto(server.url)
        opened(page, "open")
        expect(page.locator(".state")).to_have_text(["ready"] * 3 + ["idle"])
        page.locator(".device").scroll_into_view_if_needed()
    expect(page.locator(".state")).to_have_text(["stale"] * 4)
    opened(page, "shut")
    expect(page.locator(".state")).to_have_text(["stale"] * 5)
    expect(page.locator(".state.good")).to_have_count(0)
    expect(page.locator("h1")).not_to_be_in_viewport()
    expect(page.locator("#trouble")).to_contain_text("The server does not answer.")
    expect(page.locator("#trouble")).to_be_in_viewport(ratio=1)


def test_nothing_is_cut_off_on_a_phone(page, server):
    name = "w" * 128
    server.put(name, awkwardly_named())
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(server.url)
    page.get_by_text("Options for the next upload").click()
    run(opened(page, name))
    opened(page, "mlp", "Report")
    too_wide = page.evaluate(
        """() => [...document.querySelectorAll("body *")]
            .filter((it) => it.checkVisibility() && it.getBoundingClientRect().right > innerWidth)
            .map((it) => it.outerHTML.slice(0, 80))"""
    )
    assert too_wide == []


def test_the_colours_follow_the_system(page, server):
    def brightness(property):
        colour = page.evaluate("name => getComputedStyle(document.body)[name]", property)
        return sum(map(int, re.findall(r"\d+", colour)))

    page.goto(server.url)
    assert brightness("color") < brightness("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > brightness("backgroundColor")


def test_the_console_runs_no_script_but_its_own(browser, server):
    with browser.new_page() as page:
        response = page.goto(server.url)
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        with pytest.raises(Exception, match="Content Security Policy"):
            page.add_script_tag(content="document.title = 'changed'")
        assert page.title() == "ipuserve"
