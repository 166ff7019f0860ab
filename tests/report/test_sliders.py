"""The sliders of a report, in a browser."""

import pytest

import mrc
from mrc.report.formats import percent, usd
from tests.report.studies import COPIED, OURS_AND_LRU, POLICIES, trace

STATE = """[
    document.forms[0].elements.size.value,
    ...['.hit-ratio', '.cost'].map(part => document.querySelector(part).textContent),
]"""


def shown(page):
    return page.inner_text(".hit-ratio"), page.inner_text(".cost")


def field(page, name):
    return page.locator(f".sliders [name={name}]")


def sizes_passed(page):
    """By the arrow keys, with what the page shows at each."""
    slider, found = field(page, "size_slider"), {}
    slider.press("Home")
    for _ in range(int(slider.get_attribute("max")) + 1):
        size, *figures = page.evaluate(STATE)
        found[size] = tuple(figures)
        page.keyboard.press("ArrowRight")
    return found


def test_they_reach_every_size_of_the_table_and_give_its_figures(opened, study, screen):
    page, result = opened("analyze", screen), study("analyze")[1]
    for policy in OURS_AND_LRU:
        field(page, "policy").select_option(label=policy)
        rows = [row for row in result["curves"] if row["policy"] == policy]
        table = {row["size"]: (percent(row["hit_ratio"]), usd(row["usd_per_mtok"])) for row in rows}
        assert len(table) == 7 and table.items() <= sizes_passed(page).items()


def test_on_a_plan_they_reach_the_sizes_of_its_tiers(opened, study, screen):
    result = study("plan")[1]
    fleets = [result.recommended, result.baseline, *result["frontier"]]
    sizes = {tier["size"] for fleet in fleets for tier in fleet["tiers"]}
    assert len(sizes) > 1 and sizes <= sizes_passed(opened("plan", screen, unfolded=True)).keys()


@pytest.mark.parametrize(("gpu", "tier"), [(1.3, 0.02), (0.00001, 0), (90_000, 40), (0.3, 2000)])
def test_typed_sizes_and_prices_give_what_the_library_does(opened, study, screen, gpu, tier):
    page = opened("analyze", screen)
    field(page, "policy").select_option(index=0)
    field(page, "gpu").fill(str(gpu))
    field(page, "tier").fill(str(tier))
    prices, sizes = {"gpu_price": gpu, "tier_price": tier}, ["5120mib", "12.3 GiB", "0.04TB"]
    exact, *between = mrc.analyze(trace(), policy="lru", sizes=sizes, **prices)["curves"]
    field(page, "size").fill(sizes[0])
    assert shown(page) == (percent(exact["hit_ratio"]), usd(exact["usd_per_mtok"])) and not page.inner_text(".remark")
    for size, row in zip(sizes[1:], between, strict=True):
        field(page, "size").fill(size)
        hit_ratio, cost = (float(text.strip("$%").replace(",", "")) for text in shown(page))
        assert hit_ratio == pytest.approx(100 * row["hit_ratio"], abs=1.5)
        assert cost == pytest.approx(row["usd_per_mtok"], rel=0.03, abs=1e-6)
        assert page.inner_text(".remark").startswith("Interpolated between")
    given = [row["capacity"] for row in study("analyze")[1]["curves"][:7]]
    best = mrc.analyze(trace(), policy=POLICIES, sizes=given, **prices).summary["cheapest"]
    assert page.inner_text(".cheapest-note").endswith(usd(best["usd_per_mtok"])) == (best["usd_saved"] > 0)
    assert (page.inner_text(".cheapest") == "no cache") == (best["usd_saved"] <= 0)


@pytest.mark.parametrize(
    ("name", "text", "remark"),
    [
        ("size", "1,5 TiB", "with its unit"),
        ("size", "12", "with its unit"),
        ("size", "9 PiB", "sizes go from"),
        ("gpu", "-1", "from 0 up"),
    ],
)
def test_what_cannot_be_read_gives_a_reason_and_no_cost(opened, name, text, remark):
    page = opened("analyze")
    field(page, name).fill(text)
    field(page, name).press("Enter")
    assert shown(page)[1] == "-" and remark in page.inner_text(".remark")


def test_after_the_browsers_back_they_compute_with_what_they_show(opened, screen):
    page = opened("analyze", screen)
    for name in ("size_slider", "gpu_slider", "tier_slider"):
        field(page, name).press("PageDown")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    size, gpu, tier = (field(page, name).input_value() for name in ("size", "gpu", "tier"))
    policy = POLICIES[field(page, "policy").input_value()]
    (row,) = mrc.analyze(trace(), policy=policy, sizes=size, gpu_price=gpu, tier_price=tier)["curves"]
    assert shown(page) == (percent(row["hit_ratio"]), usd(row["usd_per_mtok"]))
    assert int(field(page, "gpu_slider").input_value()) == pytest.approx(100 * float(gpu) / 2.95)
    assert int(field(page, "tier_slider").input_value()) == pytest.approx(100 * float(tier) / 1.46)
    for key in ("ArrowLeft", "ArrowRight"):
        field(page, "size_slider").press(key)
    assert field(page, "size").input_value() == size


def test_an_owned_fleet_starts_from_what_its_gpus_cost(opened, study, screen):
    page, result = opened("simulate", screen, unfolded=True), study("simulate")[1]
    gpu_usd = sum(
        row["provisioned_usd"] for row in result["cost_parts"] if row["part"] in ("gpu_depreciation", "power")
    )
    price = gpu_usd / result.gpu_hours
    assert float(field(page, "gpu").input_value()) == pytest.approx(price, rel=1e-4)
    assert f"owned, at {usd(price)} a GPU-hour" in page.inner_text("main") and "$4.00" not in page.inner_text("main")
    field(page, "size").fill("6 GiB")
    (row,) = mrc.analyze(trace(), policy="lru", sizes="6GiB", gpu_price=price, engine="vllm", **COPIED)["curves"]
    assert shown(page) == (percent(row["hit_ratio"]), usd(row["usd_per_mtok"]))
