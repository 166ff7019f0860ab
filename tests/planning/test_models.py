"""A fleet for each model of a log."""

import json

import numpy as np
import pyarrow as pa
import pytest

import mrc
from mrc import MrcError
from mrc.report import plan_models
from tests.traffic import by_name, conversations, simulated, unshared

QUICK = {"ttft_p99": "5s", "vary": "nodes", "nodes": "1-2", "trust": False, "block_size": 512}
SMALL, MOE = "meta-llama/Llama-3.1-8B-Instruct", "QWEN/Qwen3-30B-A3B"


def log_of(*names, count=12, **columns):
    """The conversations go to the models in turn."""
    trace = conversations(count, 3)
    for column, values in {"model": names, **columns}.items():
        chosen = [values[number % len(values)] for number in trace["conversation"].to_pylist()]
        trace = trace.append_column(column, pa.array(chosen, pa.string()))
    return trace


def planned(trace, **options):
    return mrc.plan(trace, **QUICK | options)


def codes(result):
    return {warning.code: warning for warning in result.warnings}


def fleets_of(result):
    return {tuple(row["logged_models"]): row["model"] for row in result["models"]}


def test_each_model_gets_the_plan_of_its_own_requests_and_the_total_sums_them():
    trace = log_of(SMALL, MOE, "in-house", None, SMALL.lower())
    result = planned(trace)
    assert fleets_of(result) == {
        (SMALL, SMALL.lower()): "llama-3.1-8b",
        (MOE,): "qwen3-30b-a3b",
        ("in-house",): "llama-3.1-70b",
        ("(none)",): "llama-3.1-70b",
    }
    assert "in-house, (none)" in codes(result)["unknown-models"] and result.models["requests"].sum() == len(trace)
    alone = planned(trace.filter(pa.compute.field("model") == MOE), model="qwen3-30b-a3b")
    assert result.plans[MOE].best | {"simulate_args": []} == alone.best | {"simulate_args": []}
    fleets, total = [plan.best for plan in result.plans.values()], result.total["best"]
    assert total["usd_per_month"] == pytest.approx(sum(fleet["usd_per_month"] for fleet in fleets))
    assert total["gpus"] == sum(fleet["nodes"] * fleet["gpus"] for fleet in fleets)
    # Every fleet is paid for while the log lasts, which is longer than its own requests do.
    mtok = (np.sum(trace["input_tokens"]) + np.sum(trace["output_tokens"])) / 1e6
    assert total["usd_per_mtok"] == pytest.approx(total["usd_per_month"] / 730 / 3600 * 42 / mtok, rel=0.02)
    assert result.best == fleets[0] and result["models"][0]["name"] in codes(result)["fleet-for-each-model"]


@pytest.mark.parametrize(
    "options",
    [
        {"warmup": "9s", "isolate": "conversation"},
        {"warmup": "25%", "concurrency": 4},
        {"warmup": 5, "rate": 2},
        {"budget": "chat:p99=4s", "class_order": "chat"},
    ],
)
def test_simulate_reproduces_each_fleet_from_the_whole_input(run, tmp_path, options):
    trace = log_of(SMALL, "a,b [c]*", None, **{"class": ["chat", "batch", "batch"]})
    trace = trace.drop_columns("time_s") if "rate" in options else trace
    mrc.convert(trace, output=(path := tmp_path / "log.parquet"))
    result, whole = planned(path, **options), simulated(path, **options, block_size=512)
    assert result.total["requests"] == len(trace) - whole.rules["warmup_steps"]
    assert result.meets_target and len(result.plans) == 3
    for name, plan in result.plans.items():
        again = json.loads(run("simulate", path, *plan.best["simulate_args"], "--no-tipping", "--json").stdout)
        for field in ("hit_ratio", "ttft_p99_s", "usd_per_mtok", "usd_per_month"):
            assert again[field] == plan.best[field]
        assert again["throughput"]["completed_requests"] == by_name(result["models"], "requests")[name]
        assert all(fleet["simulate_args"][-1] == name for fleet in (plan.baseline, *plan["frontier"]))


def test_one_model_keeps_the_times_and_the_warmup_of_the_whole_log():
    trace = unshared(range(8), 1024, model=list("aaabaabb")).drop_columns("time_s")
    rows = simulated(trace, only_model="B*", rate=0.5, warmup="7s", block_size=512).requests
    assert (rows["sent_s"].to_list(), rows["scored"].to_list()) == ([0, 6, 8], [False, True, True])
    assert "several-models" in codes(simulated(trace, block_size=512))


def test_serve_maps_names_and_a_plain_model_takes_the_rest():
    trace = log_of("claude-a", "claude-b", "Claude-mini", SMALL)
    serve = {"*mini": "llama-3.1-8b", "claude-*": "qwen3-32b"}
    assert fleets_of(planned(trace, serve=serve)) == {
        ("claude-a", "claude-b"): "qwen3-32b",
        ("Claude-mini", SMALL): "llama-3.1-8b",
    }
    rest = planned(trace, serve="claude-?=qwen3-32b", model="gemma-3-27b")
    assert fleets_of(rest)["Claude-mini", SMALL] == "gemma-3-27b"
    plain, mapped = planned(trace, model="qwen3-32b"), planned(trace, serve="*=qwen3-32b")
    assert plain.best["usd"] == mapped.best["usd"] and "models" not in plain.to_dict() | mapped.to_dict()
    assert "several-models" in codes(plain) and "several-models" not in codes(mapped)
    one = planned(trace, only_model="meta*")
    assert (one.assumptions["model"], one.trace["requests"]) == ("llama-3.1-8b", 9)


def test_a_single_name_is_planned_as_the_default_with_a_hint():
    result = planned(log_of(SMALL, None))
    assert result.assumptions["model"] == "llama-3.1-70b" and "models" not in result.to_dict()
    assert "--model llama-3.1-8b" in codes(result)["logged-model-not-used"]
    assert "logged-model-not-used" not in codes(planned(log_of("llama-3.1-70b")))


def test_rare_models_and_one_that_does_not_fit_leave_the_others_their_plans(run, tmp_path):
    names = ["early", *[SMALL] * 110, "<b>once</b>", "kimi-k2", "kimi-k2"]
    mrc.convert(unshared(range(len(names)), 1024, output_tokens=9, model=names), output=tmp_path / "log.parquet")
    flags = ["--ttft-p99", "5s", "--vary", "nodes", "--nodes", 1, "--gpus", 4, "--warmup", 1, "--no-trust"]
    words = ["plan", tmp_path / "log.parquet", *flags, "--block-size", 512]
    result = json.loads(run(*words, "--json", status=1).stdout)
    assert by_name(result["models"], "meets_target") == {name: name != "kimi-k2" for name in names}
    errors, once = by_name(result["models"], "error"), by_name(result["models"], "plan")["<b>once</b>"]["best"]
    assert "fit" in errors["kimi-k2"] and "nothing to score" in errors["early"] and once["nodes"] == 1
    assert (result["total"]["fleets"], result["total"]["unplanned_requests"]) == (2, 2)
    assert {"rare-models", "model-not-planned"} <= set(result["warning_codes"])
    again = run("simulate", tmp_path / "log.parquet", *once["simulate_args"], "--no-tipping", "--json")
    assert json.loads(again.stdout)["usd"] == once["usd"]
    text = run(*words, "--html", tmp_path / "plan.html", status=1).stdout
    for page in (text, html := (tmp_path / "plan.html").read_text()):
        marks = ["In all, 2 fleets of 8 GPUs", "The total lacks a fleet for kimi-k2", "Fleets", f"Plan for {SMALL}"]
        assert [page.index(mark) for mark in marks] == sorted(map(page.index, marks))
    assert "<b>once" not in html and "&lt;b&gt;once" in html


def test_a_target_that_one_model_misses_is_missed():
    result = planned(unshared(range(6), [99_000, 512] * 3, model=["long", "short"] * 3), ttft_p99="1s")
    assert by_name(result["models"], "meets_target") == {"long": False, "short": True}
    assert not result.meets_target and result.binds["message"].startswith("long: ")
    assert "No fleet meets the targets for long." in plan_models.describe(result).answers


def test_beyond_the_most_fleets_the_rarest_unknown_names_share_one(monkeypatch):
    monkeypatch.setattr("mrc.planning.models._MOST_FLEETS", 3)
    monkeypatch.setattr("mrc.report.plan_models.FLEETS_SHOWN", 2)
    result = planned(log_of("busy", "busy", "x", "y", "z", SMALL))
    assert set(fleets_of(result)) == {("busy",), ("x", "y", "z"), (SMALL,)}
    page = plan_models.describe(result)
    assert [row["requests"] for row in result["models"]] == [18, 12, 6]
    assert "3 rarest share" in codes(result)["unknown-models"]
    assert (len(page.followers), len(page.tables[0].cells)) == (2, 3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"serve": "qwen3-32b"}, "LOGGED=MODEL"),
        ({"serve": "a=qwen3-33b"}, "Did you mean 'qwen3-32b'"),
        ({"serve": "c*=qwen3-32b"}, "matches no model of the log, which has a, b"),
        ({"only_model": "c"}, "matches no model"),
        ({"serve": "a=qwen3-32b", "kv_tokens": 10**5}, "holds for one model"),
        ({"budget": "chta:p99=1s"}, "unknown class"),
        ({"serve": "a=qwen3-32b", "purchase": "drum=9"}, "Did you mean 'dram'"),
    ],
)
def test_wrong_options_are_refused(options, reason):
    with pytest.raises(MrcError, match=reason):
        planned(log_of("a", "b"), **options)
