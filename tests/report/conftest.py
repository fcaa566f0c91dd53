"""Chromium, for a module whose fixture `reports` has things with an `html()`, by name."""

import pytest

from tests.parts import chromium_path


@pytest.fixture(scope="module")
def browser(reports):
    """After `reports`, since Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path()) as browser:
        yield browser


@pytest.fixture
def show(browser, reports, tmp_path):
    """Opens a page, which may load nothing else and must break no rule of its own policy."""
    page, file = browser.new_page(), tmp_path / "report.html"
    page.set_default_timeout(240_000)
    loaded, complaints = set(), []
    page.on("request", lambda request: loaded.add(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def show(name):
        file.write_text(reports[name].html(), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert (loaded, complaints) == ({file.as_uri()}, [])
