"""The estimates alone, before calibration, against the recipe that made the trace."""

from dataclasses import replace

import numpy as np
import pytest

import mrc
from mrc.generators.distribution import TurnCount
from mrc.generators.fitting.fit import estimate
from mrc.generators.fitting.follow_ups import Matches, inferred_conversations, logged_conversations
from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.fitting.rate_shape import rate_shape
from mrc.trace.types import dense_ids
from tests.generators.made import frame, recipe

SLOW = {
    "arrivals": {"rate": 3, "lead_in": "6h"},
    "turns": {"p50": 4, "p90": 10},
    "think": {"p50": "4m", "p90": "12m"},
    "first_tokens": {"p50": 2000, "p90": 6000},
    "message_tokens": {"p50": 200, "p90": 500},
    "common_tokens": 256,
    "tenants": 30,
    "tenant_zipf": 1.2,
    "system_tokens": 640,
}


def estimated(trace, conversations=None):
    lru = LruStats(trace)
    matches = Matches.of(lru)
    conversations = inferred_conversations(lru, matches) if conversations is None else conversations
    return estimate(trace, lru, matches, conversations)["workload"][0]


def test_conversations_are_found_from_the_prompts_alone():
    trace = mrc.synth(recipe("30m", **SLOW))
    lru = LruStats(trace)
    assert (dense_ids(inferred_conversations(lru, Matches.of(lru)))[0] == logged_conversations(trace)).all()


def test_ids_that_never_repeat_are_not_conversations():
    trace = mrc.synth(recipe("5m"))
    assert logged_conversations(trace) is None
    assert logged_conversations(replace(trace, table=trace.table.drop_columns("conversation"))) is None


def test_a_trace_that_cuts_conversations_off_at_both_ends_still_gives_their_true_numbers():
    trace = mrc.synth(recipe("1h", **SLOW))
    found, seen = estimated(trace), frame(trace)
    true_turns = TurnCount(SLOW["turns"]).whole_mean
    assert seen["conversation"].n_unique() > 1.25 * 3 * 3600
    assert found["arrivals"]["rate"] == pytest.approx(3, rel=0.05)
    assert seen["conversation"].unique_counts().mean() < 0.8 * true_turns
    assert TurnCount(found["turns"]).whole_mean == pytest.approx(true_turns, rel=0.08)
    assert seen["gap_s"].quantile(0.9) < 0.93 * 720
    assert found["think"]["max"] == pytest.approx(720, rel=0.05)
    assert found["first_tokens"]["p50"] == pytest.approx(2000, rel=0.05)
    assert not {"profile", "cv", "cohort"} & set(found["arrivals"])


def test_sharing_and_lengths_are_recovered():
    found = estimated(mrc.synth(recipe("1h", **SLOW, regenerate=0.1, reasoning=0.5, cache_replies=False, model="m")))
    assert (found["common_tokens"], found["system_share"], found["model"]) == (256, pytest.approx(1, abs=0.01), "m")
    assert found["system_tokens"]["p50"] == pytest.approx(640, abs=64)
    assert found["tenant_zipf"] == pytest.approx(1.2, abs=0.1)
    assert found["regenerate"] == pytest.approx(0.1, abs=0.01)
    assert found["message_tokens"]["p50"] + found["reply_tokens"]["p50"] == pytest.approx(200 + 64, rel=0.05)
    assert found["cache_replies"] is False


def test_conversations_that_start_together_are_a_cohort():
    trace = mrc.synth(recipe("1d", **SLOW | {"arrivals": {"cohort": {"size": 200}}}))
    arrivals = estimated(trace, logged_conversations(trace))["arrivals"]
    assert arrivals["cohort"]["size"] == 200
    assert "lead_in" not in arrivals


def starts(duration, **arrivals):
    return mrc.synth(recipe(duration, arrivals=arrivals)).numbers("time_s", float)


def test_several_days_give_a_daily_profile():
    profile = rate_shape(starts("9d", rate=0.05, daily={"swing": 0.8, "peak": "15h"}), 9 * 86400)["profile"]
    assert profile["step"] == 7200
    assert profile["levels"] == pytest.approx(1 + 0.8 * np.cos((np.arange(12) - 7) * np.pi / 6), abs=0.08)


def test_a_surge_gives_steps_and_burstiness_gives_a_cv():
    surge = rate_shape(starts("1h", rate=3, profile={"step": ["20m", "10m", "30m"], "levels": [1, 7, 1]}), 3600)
    assert surge["profile"]["step"] == pytest.approx([1200, 600, 1800], rel=0.05)
    assert surge["profile"]["levels"] == pytest.approx([0.5, 3.5, 0.5], rel=0.07)
    assert "cv" not in surge
    assert rate_shape(starts("2h", rate=3, cv=2), 7200)["cv"] == pytest.approx(2, rel=0.15)
