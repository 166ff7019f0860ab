"""The charts of a report, in a browser."""

import json

import pytest

from tests.report.studies import POLICIES, STUDIES

#: Pairs of labels that touch, and labels that leave their chart.
COLLISIONS = """[...document.querySelectorAll('.chart > svg')].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const labels = [...svg.querySelectorAll('text')].map(text => [text.textContent, text.getBoundingClientRect()]);
    // A line's box is higher than its letters.
    const shared = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.2 * Math.min(a.height, a.width, b.height);
    const leaves = (a) => a.left < frame.left - 2 || a.right > frame.right + 2 || a.bottom > frame.bottom + 2;
    return labels.flatMap(([text, box], at) => [
        ...(leaves(box) ? [[svg.parentNode.ariaLabel, text]] : []),
        ...labels.slice(at + 1).filter(([, other]) => shared(box, other)).map(([other]) => [text, other]),
    ]);
})"""
LRU, OURS, _ = POLICIES


@pytest.mark.parametrize("name", STUDIES)
def test_no_label_is_printed_over_another_and_every_chart_gives_values(opened, name, screen):
    page = opened(name, screen, unfolded=True)
    assert page.locator(".chart text").count() >= 5 and page.evaluate(COLLISIONS) == []
    for figure in page.locator("figure").all():
        figure.locator(".chart").press("Home")
        assert any(letter.isdigit() for letter in figure.locator("output").inner_text())


def miss_ratios(result, size, policies):
    rows = [row for row in result["curves"] if row["size"] == size and row["policy"] in policies]
    return f"{size}: " + ", ".join(f"{row['policy']} {row['miss_ratio']:.1%}" for row in rows)


def test_pointing_or_tapping_gives_the_tables_value_and_a_line_can_be_switched_off(opened, study, screen):
    page, result = opened("analyze", screen), study("analyze")[1]
    figure = page.locator("figure").first
    line, reading = figure.locator(".chart [data-series='1']"), figure.locator("output")
    marker = line.locator("use").nth(2)
    figure.locator(".chart").scroll_into_view_if_needed()
    box = marker.bounding_box()
    (page.touchscreen.tap if screen == "phone" else page.mouse.move)(
        box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    )
    assert reading.inner_text() == miss_ratios(result, "3 GB", POLICIES)

    switch = figure.get_by_role("button", name=OURS)
    switch.click()
    assert not marker.is_visible() and figure.locator(".chart [data-series='0'] use").first.is_visible()
    assert OURS not in reading.inner_text() and LRU in reading.inner_text()
    switch.click()
    assert marker.is_visible()


def test_values_and_switches_work_by_keyboard(opened, study, screen):
    page, result = opened("analyze", screen), study("analyze")[1]
    figure = page.locator("figure").nth(1)
    figure.get_by_role("button").first.focus()
    for key in ("Space", "Tab", "Tab", "Enter", "Tab", "Tab", *["ArrowRight"] * 4, "ArrowLeft"):
        page.keyboard.press(key)
    (row,) = [row for row in result["curves"] if (row["policy"], row["size"]) == (OURS, "3 GB")]
    assert figure.locator("output").inner_text() == f"3 GB: {OURS} ${row['usd_per_mtok']:.3f}"
    assert figure.get_by_role("button", pressed=False).all_inner_texts() == [LRU, "bound"]


def test_a_tier_that_holds_eight_copies_is_drawn_and_listed_by_its_tokens(opened, study, screen):
    page, result = opened("simulate", screen, unfolded=True), study("simulate")[1]
    hbm, token_bytes = result["tiers"][0], result.assumptions["kv_bytes_per_token"]
    hit = f"{hbm['hits'] * token_bytes / 2**30:.3g} GiB"
    assert hbm["kv_copies"] == 8 and hbm["read_bytes"] == 8 * hbm["hit_bytes"] == 8 * hbm["hits"] * token_bytes

    def values_of(title):
        return page.locator("figure", has=page.get_by_role("heading", name=title)).locator("script").text_content()

    assert hit in values_of("Bytes along each path")
    # Two nodes of 5 GiB hold 1.25 GiB of tokens.
    readings = json.loads(values_of("Hit ratio against cache size"))
    assert [size for size, marks in readings if any(mark[0] == 1 for mark in marks)] == ["1.25 GiB"]
    assert hit in page.locator("tr", has_text="hbm").first.inner_text()
    assert f"{hbm['read_bytes'] / 2**30:.3g} GiB" not in page.inner_text("main")
