import pytest
from playwright.sync_api import expect

from tests.support.server import Server

pytestmark = pytest.mark.browser


def test_swagger_sends_the_example_with_no_internet(page, tmp_path):
    elsewhere = []
    with Server(None, cwd=tmp_path) as server:
        page.route(
            lambda url: not url.startswith(server.url),
            lambda route: (elsewhere.append(route.request.url), route.abort()),
        )
        page.goto(f"{server.url}/docs")
        infer = page.locator(".opblock", has=page.locator('[data-path="/v2/models/{name}/infer"]'))
        infer.locator(".opblock-summary-control").click()
        infer.get_by_role("button", name="Execute").click()
        answer = infer.locator(".live-responses-table .highlight-code")
        expect(answer).to_contain_text('"data": [ 4, 8 ]')
    assert not elsewhere
