"""A real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
NO_TRAFFIC = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None and not os.environ.get("FVTRAIN_TEST_BROWSER"):
        pytest.skip("it needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=NO_TRAFFIC)
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()
