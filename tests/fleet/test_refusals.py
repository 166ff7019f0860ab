"""Classes that the trace lacks, and times that the clock cannot hold."""

import pyarrow as pa
import pytest

import mrc
from mrc import MrcError
from tests.traffic import requests, simulated

YEAR_S = 365 * 86400
MISSPELT = [
    {"budget": "chta:p99=1s"},
    {"class_order": "batch,chta"},
    {"tier": "hbm=9GB,pinned=1GB,pinned_classes=chta"},
]


def turns(gap_s=10.0):
    """Six conversations of two turns. Only the last is of the class batch."""
    chains = [turn % 6 for turn in range(12)]
    columns = {"conversation": chains, "class": ["batch" if chain == 5 else "chat" for chain in chains]}
    return requests([gap_s * turn for turn in range(12)], [[(chain, 6400)] for chain in chains], 10, **columns)


@pytest.mark.parametrize("options", MISSPELT, ids=lambda options: next(iter(options)))
@pytest.mark.parametrize("command", ["simulate", "plan", "diagnose"])
def test_a_class_that_the_trace_lacks_is_refused(command, options, tmp_path):
    if command == "plan" and "tier" in options:
        # A plan's --tier lists the sizes to search.
        (tmp_path / "now.toml").write_text('[[tier]]\nname = "hbm"\npinned = "1GB"\npinned_classes = ["chta"]\n')
        options = {"current": tmp_path / "now.toml"}
    with pytest.raises(MrcError, match=r"unknown class 'chta'\. Did you mean 'chat'"):
        getattr(mrc, command)(turns(), **options)


def test_a_shootout_refuses_it_too(tmp_path):
    with pytest.raises(MrcError, match="Did you mean 'chat'"):
        mrc.shootout({"turns": turns()}, tmp_path, policy="lru", sizes="9GB", system="hbm-only", budget="chta:p99=1s")


def test_a_resampled_trace_may_lack_a_rare_class():
    plan = mrc.plan(turns(), ttft_p99=5, nodes=1, vary="nodes", budget="batch:p99=5s", class_order="batch")
    assert plan["resampled"]["meeting_target"] == 19


@pytest.mark.parametrize("preset", ["cxl-four-tier", "pcie-swap"])
def test_presets_that_pin_weights_take_a_trace_without_any(preset):
    assert simulated(turns(), system=preset, budget="p99=5s").hits == 6 * 6400


@pytest.mark.parametrize("load_factor", [0.001, 10_000])
def test_a_year_of_traffic_runs_at_either_end_of_the_load_factor(load_factor):
    result, usual = (simulated(turns(YEAR_S / 11), load_factor=load) for load in (load_factor, 1))
    assert result.duration_s == pytest.approx(YEAR_S / load_factor, abs=1)
    assert (result.hits, result.ttft_p99_s) == (usual.hits, pytest.approx(usual.ttft_p99_s, rel=1e-3))


def test_arrivals_past_the_end_of_the_clock_are_refused():
    with pytest.raises(MrcError, match=r"simulated time would pass .* Raise --load-factor"):
        simulated(turns(100 * YEAR_S), load_factor=0.001)


@pytest.mark.parametrize(("speed", "reason"), [("1e-18", "simulated time would pass"), ("1e-320", "from 1e-18 to")])
def test_a_link_too_slow_for_the_clock_is_refused(speed, reason):
    objects = pa.table({"time_s": [0, 1, 2], "key": [1, 2, 1], "size_bytes": [10**9] * 3})
    for trace in (turns(), objects):
        with pytest.raises(MrcError, match=reason):
            simulated(trace, tier=["hbm=3GB", f"dram=all,read_gb_s={speed},write_gb_s=100"])


def test_a_backoff_too_long_for_the_clock_is_refused_and_a_timeout_that_never_comes_is_not():
    with pytest.raises(MrcError, match="simulated time would pass"):
        simulated(turns(), tier="hbm=1", timeout="1us", retries=20, backoff="10000d")
    assert simulated(turns(), timeout="10000d").ttft_p99_s == simulated(turns()).ttft_p99_s
