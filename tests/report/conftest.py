import os
import shutil
from functools import cache

import pytest

from tests.report.studies import STUDIES

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
#: A small phone has less than its 667 points left between the browser's bars.
SCREENS = {"desktop": {"width": 1280, "height": 720}, "phone": {"width": 375, "height": 560}}


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Gives the report's path and the result, by name."""
    folder = tmp_path_factory.mktemp("reports")
    return cache(lambda name: (folder / f"{name}.html", STUDIES[name](folder / f"{name}.html")))


@pytest.fixture(scope="module")
def browser():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        (pytest.fail if os.environ.get("MRC_TEST_NEEDS_BROWSER") else pytest.skip)("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    # Chromium has no sandbox for root.
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET, chromium_sandbox=not is_root)


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


@pytest.fixture
def opened(browser, study):
    """Opens a study or a path. The test fails if any page logs, throws, shows a dialog or asks for another file."""
    faults, pages = [], []

    def open_report(name, screen="desktop", *, unfolded=False):
        pages.append(page := browser.new_page(viewport=SCREENS[screen], has_touch=screen == "phone"))
        address = (study(name)[0] if name in STUDIES else name).as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: request.url.startswith(("data:", address)) or faults.append(request.url))
        page.set_default_timeout(20_000)
        page.goto(address)
        if unfolded:
            page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        return page

    yield open_report
    for page in pages:
        page.close()
    assert faults == []
