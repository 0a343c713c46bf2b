import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("install Chromium, or set CHROMIUM to its path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def open_page(browser, tmp_path):
    """Open HTML from a file, offline. Any error in the page, or any request from it, fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    context.set_default_timeout(20_000)
    trouble = []

    def opener(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        tab = context.new_page()
        tab.on("pageerror", trouble.append)
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        tab.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
        tab.goto((tmp_path / "page.html").as_uri())
        return tab

    yield opener
    context.close()
    assert trouble == []
