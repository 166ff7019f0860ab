"""Each named quantity has one value, on the page, on the terminal and in JSON."""

import json
import re

import numpy as np
import pytest

import mrc
from mrc.report.formats import percent, percent_change, points, usd
from mrc.report.terminal import print_page
from mrc.report.views import report_of
from mrc.units import format_bytes, format_duration, format_number
from tests.report.studies import STUDIES, trace
from tests.traffic import unshared

NAMED = """[...document.querySelectorAll('.headlines div')].filter(one => !one.closest('article'))
    .map(one => [...one.children].map(part => part.textContent))"""


def monthly(fleet):
    return [f"{usd(fleet['usd_per_month'])} a month", usd(fleet["usd_per_mtok"])]


def of_analysis(found):
    best, no_cache = found["summary"]["cheapest"], found["summary"]["no_cache"]
    return {
        "Cheapest size": [best["size"], best["policy"], percent(best["hit_ratio"])],
        "Elastic cost per million tokens": [usd(best["usd_per_mtok"])],
        "Saving": [percent(best["usd_saved"] / no_cache["usd"]), usd(no_cache["usd_per_mtok"])],
        "90% of the ceiling takes": [found["summary"]["sizes_reaching"][1]["size"]],
        "Hit ratio of this cache": [percent(best["hit_ratio"])],
        "Its elastic cost per million tokens": [usd(best["usd_per_mtok"])],
        "Cheapest size in the table, at these prices": [best["size"], usd(best["usd_per_mtok"])],
    }


def of_simulation(found):
    return {
        "Provisioned cost": monthly(found),
        "Hit ratio": [percent(found["hit_ratio"])],
        "TTFT p99": [format_duration(found["ttft_p99_s"])],
        "TPOT p99": [format_duration(found["tpot_p99_s"])],
    }


def of_plan(found):
    fleet, saved = found["recommended"], found["comparison"]
    return {
        "Target": [format_duration(found[part]["ttft_p99_s"]) for part in ("target", "recommended")],
        "Provisioned cost": monthly(fleet),
        "Saving": [usd(saved["usd_per_month"]), percent(saved["share"])],
        "How sure": [f"{found['margin']['confidence']:.0%} confidence"],
    }


def of_comparison(found):
    before, after = found["before"], found["after"]
    return {
        "Hit ratio in a replay": [f"{percent(before['hit_ratio'])} to {percent(after['hit_ratio'])}"],
        "Elastic cost per million tokens": [usd(side["usd_per_mtok"]) for side in (before, after)],
    }


QUANTITIES = {
    "analyze": of_analysis,
    "simulate": of_simulation,
    "plan": of_plan,
    "models": lambda found: {"Provisioned cost": monthly(found["total"]["recommended"])},
    "diagnose": lambda found: {
        "Hit ratio": [percent(found["hit_ratio"])],
        "With the remedies": [percent(found["mended_hit_ratio"])],
        "Cold misses": [percent(found["cold_misses"]["share"])],
    },
    "compare": of_comparison,
    "bill": lambda found: {"Modelled bill": [usd(found["paid"]["usd"])]},
    "shootout": lambda found: {
        "First by mean rank": [found["standings"][0]["policy"]],
        "Its gap to opt": [points(found["standings"][0]["gap_to_opt"])],
    },
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_a_named_quantity_has_one_value_everywhere(opened, study, name, screen, capsys):
    result, named = study(name)[1], opened(name, screen).evaluate(NAMED)
    on_page = {label: " ".join(texts) for label, *texts in named}
    assert len(on_page) == len(named), "a name is used twice"
    print_page(report_of(result).page)
    on_terminal = " ".join(capsys.readouterr().out.split())
    for label, values in QUANTITIES[name](json.loads(result.to_json())).items():
        assert [value for value in values if value not in on_page[label] or value not in on_terminal] == [], label


@pytest.mark.parametrize("name", ["plan", "models", "simulate", "diagnose"])
def test_the_page_of_a_fleet_names_its_two_costs_and_no_cheapest_size(opened, name, screen):
    page = opened(name, screen, unfolded=True)
    text = page.inner_text("main")
    assert "Provisioned cost pays for whole nodes" in text and "Elastic cost pays for GPUs only" in text
    assert "cheapest size" not in text.lower()
    costs = [label for label in page.locator(".headlines dt").all_inner_texts() if re.search("cost|million", label)]
    assert costs and all(re.search("Provisioned|elastic", label) for label in costs)


@pytest.mark.parametrize("name", STUDIES)
def test_no_money_has_an_exponent_or_is_a_negative_zero(opened, name, screen):
    text = opened(name, screen, unfolded=True).inner_text("main")
    assert "$" in text and re.findall(r"\$[\d.]+e|-\$0\.0+\b|-0\.0+(?:%| points)", text) == []


def test_the_next_tib_shows_what_it_subtracts(opened, study, screen):
    rows = study("plan")[1]["next_tib"]
    assert any(row["wear_usd_per_month"] > 1 for row in rows)
    page = opened("plan", screen, unfolded=True)
    table = page.locator("section", has_text="What the next TiB is worth").locator("table").first
    headings = table.locator("th").all_inner_texts()
    for row, line in zip(rows, table.locator("tbody tr").all(), strict=True):
        cells = dict(zip(headings, line.locator("td").all_inner_texts(), strict=True))
        worth, wear, rent = row["worth_usd_per_month"], row["wear_usd_per_month"], row["usd_per_gb_month"] * 2**40 / 1e9
        figures = [cells[f"{heading}, $/month"] for heading in ("GPU time saved", "Wear", "Rent", "Net")]
        assert figures == list(map(usd, (worth, wear, rent, worth - wear - rent)))


@pytest.mark.parametrize(("model", "copies"), [("llama-3.1-70b", 1), ("deepseek-v3", 8)])
def test_a_trace_too_short_for_a_slow_tier_is_told_the_room_that_it_does_not_fill(model, copies):
    fleet = {"nodes": 2, "gpu": "h200", "kv_tokens": 20_000, "model": model}
    result = mrc.plan(trace(), ttft_p99="9s", vary="nvme", tier="nvme=0,1TiB", trust=False, confidence=0, **fleet)
    (text,) = (warning for warning in result.warnings if warning.code == "too-short-for-slow-tiers")
    made, held = (
        float(size) * 2 ** (30 if unit == "G" else 40) for size, unit in re.findall(r"([\d.]+) ([GT])iB", text)
    )
    hbm_bytes = result.best["tiers"][0]["capacity_bytes"] / copies
    assert made == pytest.approx(result.trace["working_set_bytes"], rel=0.005) and made < 4 * held
    assert held == pytest.approx(2 * (2**40 + hbm_bytes), rel=0.005)


def test_a_target_of_a_class_is_shown_with_the_figure_of_that_class():
    traffic = unshared(np.arange(200.0), [512, 16_384] * 100, **{"class": ["short", "long"] * 100})
    result = mrc.plan(traffic, ttft_p99="short=2s", vary="nodes", trust=False, confidence=0)
    (limit,), target = result["limits"], report_of(result).page.headlines[0]
    assert limit["value_s"] < result.recommended["ttft_p99_s"] / 2
    assert target[1:] == ("p99 TTFT of short within 2 s", f"It has {format_duration(limit['value_s'])}.")


@pytest.mark.parametrize("longest", [100, 4000])
def test_refused_requests_come_first(tmp_path, longest):
    result = mrc.simulate(trace(), max_context=longest, tipping=False, html=tmp_path / "r.html")
    first = report_of(result).page.headlines[0]
    assert result.refused_requests > 50 and first.value == f"{result.refused_requests} of 300 requests"


def test_the_page_gives_the_sizes_behind_the_warning_about_slow_tiers(opened, tmp_path, screen):
    fleet = {"nodes": 2, "vary": "nvme", "tier": "nvme=0,1TiB", "kv_tokens": 20_000}
    result = mrc.plan(trace(), ttft_p99="9s", trust=False, confidence=0, html=tmp_path / "plan.html", **fleet)
    page = opened(tmp_path / "plan.html", screen, unfolded=True)
    made, held = re.findall(r"[\d.]+ [GT]iB", page.locator(".warning", has_text="too short to value").inner_text())
    assert f"working set {made}" in page.inner_text("main")
    assert held == format_bytes(2 * (2**40 + result.best["tiers"][0]["capacity_bytes"]))


def test_owned_gpus_are_worth_what_they_cost_in_a_diagnosis(tmp_path):
    (system := tmp_path / "owned.toml").write_text("[ownership]\nusd_per_gpu = 32000")
    owned = mrc.diagnose(trace(), tier="hbm=5GiB", system=system)
    rented = mrc.diagnose(trace(), tier="hbm=5GiB", gpu_price=owned.assumptions["usd_per_gpu_hour"])
    assert owned.assumptions["usd_per_gpu_hour"] == pytest.approx(32000 / 4 / 8760 + 0.7 * 1.2 * 0.1)
    for part in ("cold_misses", "observed"):
        assert owned[part]["usd"] == pytest.approx(rented[part]["usd"])


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (usd, -1.9e-9, "$0.00"),
        (usd, 0.0000432, "$0.0000432"),
        (usd, -0.474, "-$0.474"),
        (usd, 0.9996, "$1.00"),
        (usd, 999.996, "$1,000"),
        (usd, 12.3, "$12.30"),
        (percent, -1e-9, "0.0%"),
        (percent_change, 0.0004, "0.0%"),
        (percent_change, 0.012, "+1.2%"),
        (points, 0.0004, "0.04 points"),
        (format_number, 0.00001234, "0.0000123"),
    ],
)
def test_a_unit_has_one_spelling(show, value, text):
    assert show(value) == text
