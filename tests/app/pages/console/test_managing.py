import pytest
from playwright.sync_api import expect

from tests.support.console import (
    MIXES_ROWS,
    confirm,
    listed,
    opened,
    panel,
    press,
    question,
    run,
    version,
)
from tests.support.pages import two_layers
from tests.support.server import succeeded
from tests.support.text import bare_folder, embedder_folder, upload_folder

pytestmark = pytest.mark.browser


def test_a_staged_version_is_tried_promoted_and_rolled_back(page, server):
    server.put("rolled", MIXES_ROWS)
    server.put("rolled", two_layers(), promote=False)
    page.goto(server.url)
    model = opened(page, "rolled")
    expect(version(model, 2)).to_contain_text("staged")
    model.get_by_label("Version to try").select_option("2")
    expect(run(model)).to_contain_text("[1, 8]")

    press(version(model, 2), "Promote")
    confirm(page, "Version 2 will serve rolled, in place of version 1", "Cancel")
    assert listed(server, "rolled")["default"] == "1"
    press(version(model, 2), "Promote")
    confirm(page, "Version 2 will serve", "Promote")
    expect(version(model, 2)).to_contain_text("default")

    press(version(model, 1), "Roll back")
    confirm(page, "Version 1 will serve rolled, in place of version 2", "Roll back")
    expect(page.locator("#notice")).to_have_text("Version 1 now serves rolled.")
    assert listed(server, "rolled")["default"] == "1"


def test_a_promotion_says_which_task_is_lost(page, server):
    succeeded(upload_folder(server, "lossy", embedder_folder()))
    succeeded(upload_folder(server, "lossy", bare_folder(), promote=False))
    page.goto(server.url)
    press(version(opened(page, "lossy"), 2), "Promote")
    confirm(page, "It cannot embed, as version 1 does.", "Cancel")


def test_a_removal_names_what_will_serve_afterwards(page, server):
    for model in (MIXES_ROWS, two_layers()):
        server.put("going", model)
    succeeded(server.http.post("/v2/models/going/versions/1/promote"))
    server.put("going", MIXES_ROWS)
    page.goto(server.url)
    model = opened(page, "going")
    for number, words, default in (
        (3, "Version 1 will serve going.", "1"),  # not 2, which was rolled back from
        (2, "Version 1 will go on serving going.", "1"),
    ):
        press(version(model, number), "Remove")
        confirm(page, words, "Remove")
        expect(version(model, number)).to_have_count(0)
        assert listed(server, "going")["default"] == default
    press(version(model, 1), "Remove")
    confirm(page, "Nothing will serve going.", "Cancel")
    press(model, "Remove model")
    confirm(page, "Nothing will serve going.", "Remove")
    expect(panel(page, "going")).to_have_count(0)
    assert listed(server, "going") is None


def test_the_keyboard_reaches_everything_and_enter_alone_removes_nothing(page, server):
    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("it => it === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {target}")

    server.put("a-keyed", MIXES_ROWS)
    page.goto(server.url)
    model = panel(page, "a-keyed")
    tab_to(page.get_by_role("button", name="Choose a folder"))
    tab_to(model.locator("summary"))
    page.keyboard.press("Enter")
    tab_to(model.get_by_role("radio", name="Tensors"))
    page.keyboard.press("ArrowRight")
    expect(model.get_by_text("Show report")).to_be_visible()
    page.keyboard.press("ArrowLeft")
    tab_to(model.get_by_label("Values of x"))
    page.keyboard.press("Enter")
    expect(model.locator(".answer")).to_contain_text("1, 1, 1, 1")

    tab_to(model.get_by_text("Remove model"))
    for keys, is_left in ((["Enter"], 1), (["Tab", "Enter"], 0)):
        page.keyboard.press("Enter")
        expect(question(page)).to_be_visible()
        for key in keys:
            page.keyboard.press(key)
        expect(question(page)).to_have_count(0)
        expect(model).to_have_count(is_left)
