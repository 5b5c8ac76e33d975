import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "the browser tests need chromium on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A tab that fails its test if a script throws or the page breaks its own policy."""
    faults = []
    with browser.new_context() as context:
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield context.new_page()
    assert not faults
