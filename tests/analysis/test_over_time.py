import numpy as np
import pyarrow as pa
import pytest

import mrc
from tests.conftest import ROOT

SAMPLE = ROOT / "traces/sample.parquet"


def analyzed(**options):
    return mrc.analyze(SAMPLE, **{"policy": "lru", "sizes": "64GiB,1TiB", "warmup": "10%"} | options)


@pytest.fixture(scope="module")
def result():
    return analyzed()


def test_windows_add_up_to_the_whole(result):
    totals = result.over_time["window_totals"]
    for row, windows in zip(result["curves"], result.over_time["windows"], strict=True):
        ratios = np.array(windows["hit_ratios"])
        assert (sum(totals), ratios @ totals) == (row["total"], pytest.approx(row["hits"]))
        assert (windows["lowest"], windows["highest"]) == (ratios.min(), ratios.max())
        assert windows["deviation"] ** 2 == pytest.approx(np.average((ratios - row["hit_ratio"]) ** 2, weights=totals))


def test_a_window_without_traffic_has_no_ratio_and_a_burst_of_new_keys_is_a_dip():
    times_s = [*range(100), *range(200, 301)]
    keys = [time_s if 240 <= time_s < 270 else 0 for time_s in times_s]
    (row,) = mrc.analyze(pa.table({"time_s": times_s, "key": keys}), policy="lru", sizes=99).over_time["windows"]
    assert row["hit_ratios"] == [29 / 30, 1, 1, 1, None, None, 1, 1, 0, 1]


def test_each_cell_of_the_surface_is_a_run_with_that_ttl(result):
    cells = result.over_time["ttl_surface"]
    for ttl_s in (30, 600, None):
        expected = [row["hits"] for row in analyzed(ttl=ttl_s)["curves"]]
        assert [cell["hits"] for cell in cells if cell["ttl_s"] == ttl_s] == expected


@pytest.mark.parametrize("percent", [95, 99])
def test_the_shortest_ttl_keeps_its_share_and_a_millisecond_less_does_not(result, percent):
    found = [*result.over_time["ttl_by_size"], result.over_time | {"capacity": 10**9}]
    assert len(found) == 3
    for row in found:
        ttl_ms = round(1000 * row[f"ttl_for_{percent}_s"])
        ttls = f"{ttl_ms - 1}ms", f"{ttl_ms}ms", None
        less, kept, whole = (analyzed(sizes=row["capacity"], ttl=ttl)["curves"][0]["hits"] for ttl in ttls)
        assert 100 * less < percent * whole <= 100 * kept


def test_reuse_times_and_working_sets_of_a_steady_loop():
    table = pa.table({"time_s": np.arange(1000.0), "key": np.arange(1000) % 20})
    over_time = mrc.analyze(table).over_time
    assert {row["age"]: row["share"] for row in over_time["reuse_times"] if row["share"]} == {"under 30 s": 1}
    assert (over_time["median_reuse_s"], over_time["ttl_for_99_s"]) == (20, 20.001)
    by_window = {row["window_s"]: row["working_set"] for row in over_time["working_set_by_window"]}
    assert [by_window[window_s] for window_s in (3, 10, 300)] == [3, 10, 20]


def test_the_working_set_grows_with_context_up_to_the_whole(result):
    by_context = [row["working_set"] for row in result.over_time["working_set_by_context"]]
    assert by_context == sorted(set(by_context))
    assert by_context[-1] == result.trace["working_set"]


def test_without_times_windows_count_steps_and_there_are_no_ttls():
    over_time = mrc.analyze(pa.table({"key": np.arange(100) % 5})).over_time
    assert (over_time["window_starts_s"], over_time["window_first_steps"]) == (None, [0, 20, 40, 60, 80])
    assert (over_time["ttl_surface"], over_time["ttl_for_95_s"]) == ([], None)
