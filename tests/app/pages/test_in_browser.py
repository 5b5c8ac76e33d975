"""The report, in Chromium."""

from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support.pages import two_layers
from tests.support.server import Server

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("models")) as server:
        server.put("mlp", two_layers())
        yield server


@pytest.mark.parametrize("width", [360, 1280])
def test_the_report_fetches_nothing_and_fits_the_window(page, server, width):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{server.url}/v2/models/mlp/report?shape=x:64,64&ipus=2", wait_until="networkidle")
    assert requests == [page.url]
    expect(page.locator("#verdict h2")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_labels_of_many_ipus_do_not_overlap(page, server):
    page.goto(f"{server.url}/v2/models/mlp/report?shape=x:64,64&ipus=16")
    boxes = [label.bounding_box() for label in page.locator("#tiles text[y='-5']").all()]
    assert len(boxes) == 16
    assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))
