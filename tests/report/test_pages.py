"""What every report must do in a browser, on a desk, on a phone and on paper."""

import base64
import csv
import io
import re

import pypdfium2
import pytest
from axe_playwright_python.sync_playwright import Axe

from tests.report.studies import NAMES, STUDIES

each_report = pytest.mark.parametrize("name", STUDIES)
TABLES = """[...document.querySelectorAll('section:has(table)')].map(one => ({
    title: one.querySelector('summary').textContent,
    rows: [...one.querySelector('table').rows].map(row => [...row.cells].map(cell => cell.textContent)),
    file: one.querySelector('a').download,
    address: one.querySelector('a').href,
}))"""
#: What a unit on the page is, in that of a CSV file.
FACTORS = {
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
    "TiB": 2**40,
    "GB": 1e9,
    "M": 1e6,
    "us": 1e-6,
    "ms": 1e-3,
    "min": 60,
}
UNITS = {
    "$": "USD|\\$",
    "%": "%",
    "iB": "bytes",
    "GB": "bytes",
    "s": "(s)",
    "min": "(s)",
    "ns": "ns",
    "points": "points",
}


@each_report
def test_a_report_is_small_fits_the_screen_and_passes_axe(opened, study, name, screen):
    page = opened(name, screen, unfolded=True)
    assert study(name)[0].stat().st_size < 2_000_000
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("figure").count() == page.locator("figcaption").count() > 0
    assert re.match(r"mrc \w+ .*TABLE", page.locator("pre").last.inner_text())
    found = Axe().run(page, options={"resultTypes": ["violations"]}).response
    assert found["passes"] and [rule["id"] for rule in found["violations"]] == []


@each_report
def test_the_answer_is_on_the_first_screen_and_the_detail_is_folded(opened, name, screen):
    page = opened(name, screen)
    box = page.locator(".first-screen").first.bounding_box()
    assert box["y"] + box["height"] <= page.viewport_size["height"]
    assert page.locator("table:visible").count() == 1 and page.locator("figure:visible").count() <= 2
    assert page.locator(".settings:visible").count() == 0


@pytest.mark.parametrize("name", ["plan", "models"])
def test_a_plan_begins_with_target_fleet_cost_saving_and_confidence(opened, name, screen):
    first = opened(name, screen).locator(".first-screen").first
    assert first.locator("dt").all_inner_texts() == ["Target", "Provisioned cost", "Saving", "How sure"]
    said = first.inner_text()
    assert re.match(r"Run \d (nodes? of 8 x h100|fleets of \d+ GPUs)", said)
    assert "p99 TTFT within 9 s and p99 TPOT within 500 ms" in said and "50% confidence" in said


def test_a_simulation_begins_with_its_bottleneck_and_busiest_link(opened, study, screen):
    busiest = max(study("simulate")[1]["links"], key=lambda link: link["mean_use"])
    lead = opened("simulate", screen).inner_text(".lead")
    assert (
        lead.startswith("The bottleneck is ") and f"link is {busiest['name']}, in use {busiest['mean_use']:.1%}" in lead
    )


def test_a_fold_opens_and_its_table_downloads_by_keyboard(opened, screen):
    page = opened("simulate", screen)
    section = page.locator("section", has=page.get_by_role("heading", name="Links", exact=True))
    section.locator("summary").focus()
    for key in ("Enter", "Tab", "Tab"):
        page.keyboard.press(key)
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename == "mrc-fleet-simulation-links.csv"
    assert download.value.path().read_text().startswith("Link,Read (bytes),Written (bytes),")


def test_the_plans_of_several_models_are_shown_whole(opened):
    page = opened("models", unfolded=True)
    assert {title.strip() for title in page.locator("article > details > summary").all_inner_texts()} == {
        f"Plan for {name}" for name in NAMES[:2]
    }
    assert [plan.locator("figure").count() > 4 for plan in page.locator("article").all()] == [True, True]


@each_report
def test_a_csv_file_has_the_rows_and_columns_of_its_table_with_units(opened, name, screen):
    tables, numbers = opened(name, screen).evaluate(TABLES), 0
    assert len({table["file"] for table in tables}) == len(tables) > 0
    for table in tables:
        assert table["file"].endswith(re.sub(r"\W+", "-", table["title"].lower()).strip("-") + ".csv")
        (headings, *rows), text = table["rows"], base64.b64decode(table["address"].partition(",")[2]).decode()
        header, *lines = csv.reader(io.StringIO(text))
        assert [
            field.removeprefix("'")[: len(heading)] for field, heading in zip(header, headings, strict=True)
        ] == headings
        for row, line in zip(rows, lines, strict=True):
            for cell, field, heading in zip(row, line, header, strict=True):
                if field.removeprefix("'").startswith(cell) and not re.fullmatch(r"-?[\d.]+", field):
                    assert field.startswith("'") == cell.startswith(("=", "-", "+", "@"))
                elif cell == "-":
                    assert field == ""
                else:
                    numbers += 1
                    check_number(cell, float(field), " ".join([heading, *line[:2]]))
    assert numbers > len(tables)


def check_number(cell, value, names):
    sign, dollar, digits, unit = re.fullmatch(r"([+-]?)(\$?)([\d,.]+) ?(.*)", cell).groups()
    factor, last_place = FACTORS.get(unit, 1), 10 ** -len(digits.partition(".")[2])
    assert value / factor == pytest.approx(float(sign + digits.replace(",", "")), abs=0.51 * last_place, rel=0.011)
    wanted = UNITS.get(dollar or unit) or UNITS.get(unit[-2:]) or UNITS.get(unit[-1:], "")
    assert re.search(wanted.replace("(s)", r"\(s\)"), names, re.IGNORECASE), (cell, names)


@pytest.mark.parametrize(
    ("name", "title"),
    [("analyze", "by tenant"), ("simulate", "Classes"), ("compare", "By tenant"), ("bill", "By tenant")],
)
def test_names_stay_text_in_the_page_and_in_the_csv(opened, name, title, screen):
    page = opened(name, screen, unfolded=True)
    section = page.locator("section", has=page.locator("h2", has_text=title))
    assert set(NAMES) <= set(section.locator("td").all_inner_texts())
    with page.expect_download() as download:
        section.locator("a").click()
    _, *lines = csv.reader(io.StringIO(download.value.path().read_text("utf-8")))
    assert {line[0] for line in lines} == {NAMES[0], f"'{NAMES[1]}", f"'{NAMES[2]}", NAMES[3]}


@each_report
def test_print_has_the_last_cell_of_each_table_and_is_not_shrunk(opened, name, screen):
    """On A4, which is narrower than Letter."""
    page = opened(name, screen)
    tables, lead = page.evaluate(TABLES), page.locator(".lead").first.inner_text()
    sheets = list(pypdfium2.PdfDocument(page.pdf(format="A4")))
    # Only what lies on the sheet.
    texts = [sheet.get_textpage().get_text_bounded(0, 0, *sheet.get_size()) for sheet in sheets]
    printed, position = squeezed("".join(texts)), 0
    assert squeezed(lead) in printed
    for table in tables:
        position = printed.index(squeezed(table["title"]), position)
        # With its neighbour, since a lone figure could be anywhere. A table may be split between the two.
        row = table["rows"][-1]
        ends = [squeezed(row[before] + row[-1]) for before in range(len(row) - 1)]
        assert any(end in printed[position:] for end in ends), table["title"]
    assert printed.endswith(squeezed(page.locator("pre").last.text_content())[-20:])
    # Chromium shrinks a whole page to fit a table that is too wide, before it cuts that off.
    first_letter = sheets[0].get_textpage().get_charbox(0, loose=True)
    assert first_letter[3] - first_letter[1] == pytest.approx(unshrunk_height(page), rel=0.01)


def unshrunk_height(page):
    page.evaluate("document.querySelectorAll('main > :not(h1)').forEach(part => part.remove())")
    _, bottom, _, top = pypdfium2.PdfDocument(page.pdf(format="A4"))[0].get_textpage().get_charbox(0, loose=True)
    return top - bottom


def squeezed(text):
    """Without what wrapping, ligatures and a missing font change."""
    return re.sub(r"[^!-,.-~]|f[fil]*", "", text)
