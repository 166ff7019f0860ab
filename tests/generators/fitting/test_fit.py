import json
import re
import tomllib
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import mrc
from mrc.generators.fitting.fit import fit
from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.generate import tables
from mrc.generators.recipe import parse_recipe
from mrc.trace import read_trace, write_trace
from scripts.fit_accuracy import CASES, measure
from tests.generators.made import PLAIN, recipe
from tests.generators.test_overlay import lengths_only


@pytest.fixture
def hasty(monkeypatch):
    """One seed an evaluation and few rounds, for tests that are not about accuracy."""
    monkeypatch.setattr("mrc.generators.fitting.calibrate._MOST_SEEDS", 1)
    monkeypatch.setattr("mrc.generators.fitting.calibrate._ROUNDS", 2)


def test_the_measure_is_that_of_analyze():
    trace = mrc.synth("sample")
    lru = LruStats(trace)
    for ttl, found in ((None, lru.hit_ratios(3000)), (300, lru.ttl_hit_ratios(np.array([300.0]))[0])):
        (row,) = mrc.analyze(trace, policy="lru", sizes=10**9 if ttl else 3000, ttl=ttl)["curves"]
        assert found == pytest.approx(row["hits"] / row["total"])


def test_a_recipe_fitted_to_traffic_that_it_cannot_express_has_its_curve(tmp_path, monkeypatch):
    # The trace is also too large to be calibrated on whole.
    monkeypatch.setattr("mrc.generators.fitting.fit._MOST_ROWS", 10_000)
    monkeypatch.setattr("mrc.generators.fitting.calibrate._MOST_SEEDS", 2)
    monkeypatch.setattr("mrc.generators.fitting.calibrate._ROUNDS", 3)
    mix = {"duration": "90m", "hash_block_tokens": 16, "workload": [{"preset": "chat"}, {"preset": "rag"}]}
    made = mrc.synth(mix)
    real = replace(made, table=made.table.drop_columns("conversation"))
    assert mrc.synth(like=real, output=tmp_path / "fitted.toml").warnings == ()
    written = (tmp_path / "fitted.toml").read_text()
    assert len(re.findall(r"[ \[\"]\d", re.sub(r"#.*|summary.*", "", written))) < 72
    generated = mrc.synth(tmp_path / "fitted.toml", seed=3)
    sizes = (LruStats(real).blocks.key_count * np.geomspace(0.003, 1, 6)).astype(int)
    assert np.abs(LruStats(generated).hit_ratios(sizes) - LruStats(real).hit_ratios(sizes)).mean() < 0.03
    assert len(generated) == pytest.approx(len(real), rel=0.1)
    assert generated.hash_block_tokens == 16


def test_the_generated_trace_and_its_saved_recipe_agree_and_can_be_scaled(run, tmp_path, hasty):
    real, generated, saved = (tmp_path / name for name in ("real.parquet", "generated.parquet", "fitted.toml"))
    write_trace(mrc.synth(recipe("10m", turns=3, think=5, arrivals={"rate": 0.5})), real)
    result = run("synth", "--like", real, "-o", generated, "--save-recipe", saved, "--users", 10, "--seed", 2, "--json")
    printed = json.loads(result.stdout)
    assert printed["recipe"] == tomllib.loads(saved.read_text())
    assert printed["fit"]["lru_mean_points"] < 3
    assert printed["trace"]["requests"] == pytest.approx(10 * len(read_trace(real)), rel=0.2)
    assert read_trace(generated).table.to_pylist() == mrc.synth(saved).table.to_pylist()
    assert len(mrc.synth(saved, duration="100m")) == pytest.approx(10 * printed["trace"]["requests"], rel=0.1)
    assert "fitted to only" in result.stderr


def test_a_poor_fit_is_called_one(run, tmp_path, hasty):
    # Two rigid rhythms, of short and of long prompts, which one workload cannot express.
    quick = PLAIN | {"name": "quick", "arrivals": {"rate": 0.1}, "turns": 200, "think": 1, "regenerate": 1}
    slow = PLAIN | {"name": "slow", "arrivals": {"rate": 0.05}, "turns": 5, "think": 200, "message_tokens": 3000}
    real = mrc.synth({"duration": "10m", "workload": [quick, slow]})
    write_trace(real, tmp_path / "real.parquet")
    result = run("synth", "--like", tmp_path / "real.parquet", "-o", tmp_path / "fitted.toml")
    assert "poor fit" in result.stderr
    assert float(re.search(r"within ([\d.]+) points of the real one", result.stdout)[1]) > 3


def test_lengths_alone_give_a_recipe_with_the_sharing_of_chat(tmp_path, hasty):
    bare = lengths_only(mrc.synth("rag", duration="30m"))
    written = mrc.synth(like=bare, output=tmp_path / "fitted.toml")
    assert "it comes from chat" in written.warnings[0]
    assert written.warnings[0].code == "source-trace"
    assert mrc.synth(tmp_path / "fitted.toml").numbers("input_tokens", int).sum() == pytest.approx(
        bare.numbers("input_tokens", int).sum(), rel=0.15
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"message_tokens": 1, "reply_tokens": 0},
        {"turns": 12, "arrivals": {"cohort": {"size": 1}}},
        {"turns": 4, "think": 0},
        {"turns": 4, "regenerate": 1},
        {"turns": 4, "restart": 1, "common_tokens": 6400},
    ],
)
def test_odd_traces_get_a_recipe(keys, hasty, monkeypatch):
    monkeypatch.setattr("mrc.generators.conversations.BATCH_ROWS", 2000)
    real = mrc.synth(recipe(**keys), requests=12)
    assert len(mrc.synth(like=real, requests=50)) == 50


def test_what_cannot_be_fitted_is_refused_and_a_rate_stands_in_for_times(hasty):
    with pytest.raises(mrc.MrcError, match="holds accesses to objects"):
        mrc.synth(like=mrc.synth("zipf", requests=100))
    with pytest.raises(mrc.MrcError, match="3 requests are too few"):
        mrc.synth(like=mrc.synth(recipe(), requests=3))
    timeless = mrc.synth(recipe(), requests=2000).table.drop_columns("time_s")
    with pytest.raises(mrc.MrcError, match="no times"):
        mrc.synth(like=timeless)
    generated = mrc.synth(like=timeless, rate=4)
    assert (len(generated), generated.numbers("time_s", float)[-1]) == pytest.approx((2000, 500), rel=0.1)


def test_fitting_and_generating_report_their_progress(monkeypatch, hasty):
    real, shares = mrc.synth(recipe(turns=3), requests=50), {}

    @contextmanager
    def task(label, total):
        yield lambda done: shares.setdefault(label, []).append(done / total)

    monkeypatch.setattr("mrc.progress.task", task)
    list(tables(parse_recipe(fit(real).document, ""), ""))
    fitting = shares["Fitting a recipe"]
    assert 0 == fitting[0] < max(fitting) <= 1
    assert shares["Generating"][-1] == pytest.approx(1, abs=0.6)


def test_the_mooncake_fit_is_within_its_limits(shared, monkeypatch):
    monkeypatch.setattr("mrc.generators.fitting.calibrate._MOST_SEEDS", 2)
    found = measure(CASES["mooncake"], shared / "data")
    assert found.lru_points < 3
    assert max(found.ttl_points) < 5
