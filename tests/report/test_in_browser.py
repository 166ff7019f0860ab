"""Every report in headless Chromium."""

import csv
import io
import shutil

import numpy as np
import pytest

import mrc
from tests.traffic import requests

NAMES = ["<script>alert(1)</script>", "=cmd()"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
STUDIES = {
    "analyze": lambda trace, html: mrc.analyze(trace, html=html),
    "simulate": lambda trace, html: mrc.simulate(trace, nodes=2, tier=["hbm=5GiB", "nvme=1TiB"], html=html),
    "plan": lambda trace, html: mrc.plan(trace, ttft_p99="2s", policy="lru", trust=False, html=html),
    "diagnose": lambda trace, html: mrc.diagnose(trace, tier="hbm=5GiB", html=html),
    "compare": lambda trace, html: mrc.compare(trace, trace.slice(100), tier="hbm=5GiB", html=html),
    "bill": lambda trace, html: mrc.bill(trace, html=html),
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def trace():
    numbers = np.random.default_rng(0).integers(30, size=300).tolist()
    labels = [NAMES[number % 2] for number in numbers]
    paths = [[(number, 2000 + 10 * row)] for row, number in enumerate(numbers)]
    return requests(np.arange(300) * 2.0, paths, 50, tenant=labels, **{"class": labels})


@pytest.fixture(scope="module")
def reports(browser, trace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    return {name: (folder / f"{name}.html", study(trace, folder / f"{name}.html")) for name, study in STUDIES.items()}


def opened(browser, path, width=1200):
    """The page, and whatever it did that a report must not."""
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or faults.append(request.url))
    page.goto(path.as_uri())
    return page, faults


@pytest.mark.parametrize("name", STUDIES)
def test_a_report_is_small_quiet_offline_and_fits_a_phone(browser, reports, name):
    path = reports[name][0]
    page, faults = opened(browser, path, width=375)
    assert path.stat().st_size < 2_000_000 and faults == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("figure").count() == page.locator("figcaption").count() > 0
    assert page.locator("pre").last.inner_text().startswith(f"mrc {name} TABLE")


def test_the_plans_of_several_models_are_shown_whole(browser, trace, tmp_path):
    STUDIES["plan"](trace.append_column("model", trace["tenant"]), path := tmp_path / "plan.html")
    page, faults = opened(browser, path, width=375)
    assert set(NAMES) <= set(page.locator("td").all_inner_texts())
    assert [frame.locator("figure").count() > 0 for frame in page.frames[1:]] == [True, True]
    page.wait_for_function("[...Array(frames.length).keys()].every(at => frames[at].innerHeight > 1600)")
    for frame in page.frames:
        assert frame.evaluate("document.documentElement.scrollWidth <= innerWidth") and faults == []


def test_the_sliders_agree_with_the_library(browser, reports, trace):
    path, result = reports["plan"]
    page, faults = opened(browser, path)
    for position, gpu_percent, tier_percent in ((5, 100, 100), (25, 50, 300), (-1, 200, 10)):
        points = result.explorer["points"]
        for slider, value in (("size", position % len(points)), ("gpu", gpu_percent), ("tier", tier_percent)):
            page.locator(f"#{slider}-input").fill(str(value))
        prices = {"gpu_price": 2.95 * gpu_percent / 100, "tier_price": 1.46 * tier_percent / 100}
        prices["gpus"] = result.recommended["gpus"]
        (row,) = mrc.analyze(trace, policy="lru", sizes=points[position]["capacity"], **prices)["curves"]
        assert float(page.inner_text("#cost").removeprefix("$")) == pytest.approx(row["usd_per_mtok"], rel=0.005)
        assert page.inner_text("#hit-ratio") == f"{row['hit_ratio']:.1%}"
    assert faults == []


@pytest.mark.parametrize(
    ("name", "title"),
    [("analyze", "by tenant"), ("simulate", "Classes"), ("compare", "By tenant"), ("bill", "By tenant")],
)
def test_names_stay_text_in_the_page_and_in_the_csv(browser, reports, name, title):
    page, faults = opened(browser, reports[name][0])
    section = page.locator("section", has=page.locator("h2", has_text=title))
    assert set(NAMES) <= set(section.locator("td").all_inner_texts()) and faults == []
    with page.expect_download() as download:
        section.locator("a").click()
    rows = csv.DictReader(io.StringIO(download.value.path().read_text()))
    assert {row["name"] for row in rows} == {NAMES[0], "'" + NAMES[1]}
