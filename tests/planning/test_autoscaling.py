"""The schedule that `plan` puts beside the fixed fleet, checked by replaying it with `simulate`."""

import json
from functools import cache

import numpy as np
import pytest

from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import FleetOptions
from mrc.planning.autoscaling import MOST_REPLAYS, autoscale
from mrc.report import plan_day
from mrc.report.figures import Charts
from mrc.report.plan_day_html import add_charts
from mrc.report.svg import as_figure
from tests.traffic import simulated, unshared

HOUR_S = 3600
#: A node serves one request at a time, and each takes some seconds.
FLEET = {"model": "llama-3.1-8b", "gpus": 1, "max_batch": 1, "block_size": 1024, "router": "least-loaded"}
DAY = (150, 900, 2400, 1200, 0, 300)


def traffic(by_hour=DAY, input_tokens=2048):
    random = np.random.default_rng(0)
    times_s = np.concatenate([(hour + random.random(count)) * HOUR_S for hour, count in enumerate(by_hour)])
    return unshared(np.sort(np.append(0, times_s[1:])), input_tokens, output_tokens=1000)


def scaled(trace, ttft_p99_s=2.0, tpot_p99_s=None, *, spare=0, headroom=1.0, **options):
    setup, calls = FleetSetup(FleetOptions(**FLEET | options)), []
    given = {"spare": spare, "headroom": headroom, "on_replay": lambda: calls.append(None)}
    day = autoscale(setup.prepare(load(trace)), setup.system, ttft_p99_s, tpot_p99_s, **given)
    assert len(calls) == (day["replays"] if day else 0) <= MOST_REPLAYS
    return day


def nodes_of(day, role="nodes"):
    return np.array([hour[role] for hour in day["hours"]])


def p99s_s(result):
    hours, ttfts_s = result.requests["sent_s"].to_numpy() // HOUR_S, result.requests["ttft_s"].to_numpy()
    return {int(hour): np.percentile(ttfts_s[hours == hour], 99) for hour in np.unique(hours)}


@cache
def fewest_fixed(count):
    """For an hour of so many requests."""
    trace = traffic([count])
    return next(nodes for nodes in range(1, 99) if simulated(trace, nodes=nodes, **FLEET).ttft_p99_s <= 2)


@cache
def usual_day():
    return scaled(traffic(), nodes=fewest_fixed(max(DAY)) + 1)


def test_simulate_gives_the_same_figures_and_every_hour_meets_the_target():
    day = usual_day()
    options = FLEET | {"nodes": day["fixed"]["nodes"]}
    for row, prefix, changes in ((day, "", day["changes"]), (day["fixed"], "fixed_", {})):
        result = simulated(traffic(), **options | changes)
        assert all(row[name] == result[name] for name in ("usd", "usd_per_month", "usd_per_mtok", "ttft_p99_s"))
        assert row["node_hours"] == pytest.approx(result.gpu_hours)
        found = {number: hour[f"{prefix}ttft_p99_s"] for number, hour in enumerate(day["hours"]) if hour["requests"]}
        assert found == pytest.approx(p99s_s(result)) and max(found.values()) <= 2
    assert day["saving_share"] == pytest.approx(1 - day["usd"] / day["fixed"]["usd"], abs=1e-3)
    assert [hour["requests"] for hour in day["hours"]] == list(DAY) and json.dumps(day)


def test_each_hour_has_about_what_it_needs_alone_with_the_margin_of_the_peak():
    day = usual_day()
    alone = np.array([fewest_fixed(count) if count else 1 for count in DAY])
    assert nodes_of(day).max() == day["fixed"]["nodes"] and day["saving_share"] > 0.25
    assert np.abs(nodes_of(day) - np.ceil(alone * day["headroom"])).max() <= 1


def test_slack_that_lasts_all_day_is_not_called_a_saving():
    day = scaled(traffic([900] * 3), nodes=2 * fewest_fixed(900))
    assert day["headroom"] > 1.5 and day["saving_share"] < 0.15


def test_spares_are_whole_nodes_in_every_hour():
    peak = fewest_fixed(max(DAY))
    day = scaled(traffic(), nodes=peak + 3, spare=3, headroom=(peak + 3) / peak)
    without = simulated(traffic(), nodes_by_hour=nodes_of(day) - 3, **FLEET)
    assert nodes_of(day)[DAY.index(0)] >= 4 and max(p99s_s(without).values()) <= 2


def test_an_hour_gets_more_than_the_fixed_fleet_only_if_it_needs_them():
    nodes = fewest_fixed(max(DAY)) - 2
    day = scaled(traffic(), nodes=nodes)
    assert (nodes_of(day) > nodes).tolist() == [count == max(DAY) for count in DAY]
    assert all(hour["meets_targets"] for hour in day["hours"]) and not day["hours"][2]["fixed_meets_targets"]


@pytest.mark.parametrize(("slow", "is_met"), [(1, True), (2, False)])
def test_a_quiet_hour_may_have_one_slow_request_and_no_nodes_are_spent_on_more(slow, is_met):
    lengths = np.full(940, 2048)
    lengths[920 : 920 + slow] = 100_000
    day = scaled(traffic([900, 10, 30], lengths), nodes=8)
    hour = day["hours"][2]
    assert hour["ttft_p99_s"] > 2 and hour["meets_targets"] == is_met and hour["nodes"] < 8


@pytest.mark.parametrize("limit", [{"tpot_p99_s": 0.0085}, {"budget": "tpot_p99=8.5ms"}])
def test_a_limit_on_tpot_takes_nodes_that_ttft_would_not(limit):
    options = {"nodes": 12, "max_batch": 256}
    trace = traffic(input_tokens=16_384)
    day = scaled(trace, None, **options, **limit)
    assert day["changes"] and max(hour["tpot_p99_s"] or 0 for hour in day["hours"]) <= 0.0085
    assert day["headroom"] < scaled(trace, **options)["headroom"]


def test_both_roles_scale_and_the_warm_up_is_not_starved():
    day = scaled(traffic((2400, 2400, 900, 150)), nodes=14, prefill_nodes=3, warmup="1h")
    decode, prefill = nodes_of(day), nodes_of(day, "prefill_nodes")
    assert decode[0] == decode[1] == 14 and (prefill == np.ceil(decode * 3 / 14)).all() and prefill.min() < 3
    assert simulated(traffic((2400, 2400, 900, 150)), warmup="1h", **FLEET, **day["changes"]).usd == day["usd"]


def test_a_fleet_of_one_node_stays_fixed():
    day = scaled(traffic([20, 5, 20]), 60, nodes=1)
    assert (day["changes"], day["saving_usd_per_month"], day["replays"]) == ({}, 0, 1)
    assert plan_day.sentences(day)[0].startswith("No schedule") and not plan_day.table(day).cells


def test_there_is_no_schedule_without_hours_to_follow():
    logged = traffic([5] * 3).append_column("node", [["a"] * 15])
    assert scaled(traffic([5, 5]), nodes=2) is None
    assert scaled(logged, nodes=2, clients=2) is None and scaled(logged, router="recorded") is None
    assert plan_day.sentences(None) == [] and not plan_day.table(None).cells


def test_the_report_gives_the_saving_with_what_it_assumes():
    day, charts = usual_day(), Charts()
    answer, caveat = plan_day.sentences(day)
    assert f"{day['saving_share']:.1%}" in answer and "in advance" in caveat and "5 min" in caveat
    table = plan_day.table(day)
    assert [row[table.headings.index("Nodes")] for row in table.cells] == list(map(str, nodes_of(day)))
    add_charts(charts, day)
    assert [as_figure(chart, "").legend[0].name for chart in charts] == ["autoscaled"] * 3
