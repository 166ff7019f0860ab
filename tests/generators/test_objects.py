import numpy as np
import polars as pl
import pytest
from scipy import stats

import mrc
from tests.generators.made import zipf_exponent

PLAIN = {"kind": "objects", "arrivals": {"rate": 100}, "keys": 5000}


def accesses(requests=200_000, **keys):
    return pl.from_arrow(mrc.synth({"requests": requests, "workload": [PLAIN | keys]}).table)


@pytest.mark.parametrize("exponent", [0.6, 1, 1.4])
def test_keys_follow_the_zipf_exponent(exponent):
    keys = accesses(zipf=exponent)["key"]
    assert zipf_exponent(keys) == pytest.approx(exponent, abs=0.03)
    assert (keys.value_counts()["count"].max() / len(keys)) == pytest.approx(
        stats.zipfian(exponent, 5000).pmf(1), rel=0.06
    )


def test_an_exponent_of_zero_is_uniform_over_all_keys():
    assert stats.chisquare(np.bincount(accesses(zipf=0)["key"], minlength=5000)).pvalue > 0.001


def test_a_key_keeps_one_size_from_the_distribution():
    sizes = accesses(size_bytes={"p50": "4KiB", "p90": "64KiB"}).select("key", "size_bytes").unique()
    assert sizes["key"].is_unique().all()
    assert [(sizes["size_bytes"] <= size).mean() for size in (4096, 65536)] == pytest.approx([0.5, 0.9], abs=0.025)


def test_scans_never_return_and_loops_always_do():
    keys = accesses(scans={"share": 0.2, "length": 30}, loops={"share": 0.3, "length": 70})["key"].to_numpy()
    looped, scanned = keys[(keys >= 5000) & (keys < 5070)], keys[keys >= 5070]
    assert (len(scanned) / len(keys), len(looped) / len(keys)) == pytest.approx((0.2, 0.3), abs=0.025)
    assert (scanned == 5070 + np.arange(len(scanned))).all()
    assert (looped == 5000 + np.arange(len(looped)) % 70).all()


def test_runs_read_neighbours_within_the_keys():
    keys = accesses(runs={"share": 0.4, "length": 8})["key"].to_numpy()
    assert np.mean(np.diff(keys) == 1) == pytest.approx(0.4 * 7 / 8, abs=0.01)
    assert keys.max() == 4999


def test_workloads_have_keys_of_their_own():
    workloads = [PLAIN | {"name": "a", "class": "weight"}, PLAIN | {"name": "b", "tenant": "acme"}]
    made = pl.from_arrow(mrc.synth({"requests": 5000, "workload": workloads}).table)
    assert set(made.select("class", "tenant").rows()) == {("weight", "a"), ("other", "acme")}
    assert made.select("key", "tenant").unique()["key"].is_unique().all()
