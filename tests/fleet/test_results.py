"""What a user is told of each request, of closed loops, and of nodes that only prefill."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import mrc
from mrc import MrcError
from tests.traffic import by_name, conversations, poisson_s, requests, simulated, unshared

BLOCK = {"block_size": 512}
TIMES = ["sent_s", "ttft_s", "end_s"]
TOKEN_BYTES = 327_680


@pytest.mark.parametrize("name", ["requests.csv", "requests.PARQUET"])
def test_the_file_of_requests_gives_the_figures_of_the_document(run, tmp_path, name):
    mrc.convert(trace := conversations(12, 4, think_s=1.0), output=tmp_path / "trace.parquet")
    flags = ["--nodes", 2, "--router", "sticky", "--warmup", 4, "--requests-out", tmp_path / name]
    result = json.loads(run("simulate", tmp_path / "trace.parquet", *flags, "--no-tipping", "--json").stdout)
    table = (pl.read_csv if name.endswith("csv") else pl.read_parquet)(tmp_path / name)
    assert table.columns[:8] == [*TIMES, "node", "input_tokens", "output_tokens", "hit_tokens", "preemptions"]
    assert table["input_tokens"].to_list() == trace["input_tokens"].to_pylist() and set(table["node"]) == {0, 1}
    assert table.equals(simulated(trace, nodes=2, router="sticky", warmup=4).requests) and "requests" not in result
    scored = table.filter("scored")
    tpot_s = (scored["end_s"] - scored["sent_s"] - scored["ttft_s"]) / (scored["output_tokens"] - 1)
    expected = {
        "hits": scored["hit_tokens"].sum(),
        "ttft_mean_s": scored["ttft_s"].mean(),
        "tpot_mean_s": tpot_s.mean(),
        "tpot_p99_s": np.percentile(tpot_s, 99),
        "token_p50_s": tpot_s.median(),
        "output_tokens_per_s": scored["output_tokens"].sum() / (scored["end_s"].max() - scored["sent_s"].min()),
    }
    assert {field: result[field] for field in expected} == pytest.approx(expected) and result["hits"] > 0


def test_requests_that_were_not_served_or_not_timed_have_no_times():
    trace = unshared([0, 0, 0, 0], [640, 99_000, 60_000, 640])
    table = simulated(trace, max_context=64_000, timeout="1s", **BLOCK).requests
    assert table["status"].to_list()[:3] == ["served", "refused", "failed"]
    assert table.head(3).select(*TIMES, "node").null_count().row(0) == (2, 2, 2, 2) and table["ttft_s"][0] > 0
    untimed = simulated(trace, max_context=64_000, untimed=True, nodes=2, **BLOCK).requests
    assert untimed["node"].to_list() == [0, None, 1, 0] and untimed["ttft_s"].null_count() == 4


@pytest.mark.parametrize("options", [{}, {"untimed": True}, {"nodes": 2, "prefill_nodes": 1}])
def test_refused_requests_change_no_latency_or_cost_but_are_counted(options):
    trace = conversations(20, 3)
    long = unshared(np.arange(30) + 1.5, 100_000, output_tokens=900, conversation=np.arange(30) + 100)
    long = long.set_column(3, "path", requests(range(30), [[(999, 100_000)]] * 30)["path"])
    plain, mixed = (
        simulated(table, max_context=50_000, **options, **BLOCK) for table in (trace, pa.concat_tables([trace, long]))
    )
    same = ["hits", "ttft_mean_s", "ttft_p50_s", "tpot_p99_s", "conversation_mean_s", "output_tokens_per_s"]
    same += ["usd_per_mtok", "elastic_usd_per_mtok", "overloaded", "throughput"]
    assert all(mixed[field] == pytest.approx(plain[field]) for field in same)
    assert (mixed.refused_requests, mixed.unserved, mixed.total - plain.total) == (30, 3_000_000, 3_000_000)
    assert set(mixed["warning_codes"]) - set(plain["warning_codes"]) == {"refused"}


def test_a_trace_that_is_all_refused_has_no_figures(run, tmp_path):
    mrc.convert(unshared([0, 5], 640), output=tmp_path / "trace.parquet")
    flags = [tmp_path / "trace.parquet", "--max-context", 100]
    assert "Refused: 2 requests" in run("simulate", *flags, "--html", tmp_path / "report.html").stdout
    result = json.loads(run("simulate", *flags, "--json").stdout)
    assert [result[field] for field in ("ttft_p99_s", "usd_per_mtok", "overloaded")] == [None, None, False]
    assert "refuses every request" in run("plan", *flags, status=2).stderr


def test_preemption_is_counted_and_what_it_repeats_is_paid_for():
    trace = unshared(np.arange(8) / 10, 1024, output_tokens=3000)
    tight, roomy = (simulated(trace, kv_tokens=tokens, **BLOCK) for tokens in (12_000, 100_000))
    counts = tight.requests["preemptions"]
    assert (tight.preemptions, tight.preempted_requests) == (counts.sum(), (counts > 0).sum()) and tight.preemptions
    assert set(tight["warning_codes"]) - set(roomy["warning_codes"]) >= {"preempted"} and not roomy.preemptions
    more_s = tight.node_time_s["prefill_s"] - roomy.node_time_s["prefill_s"]
    assert more_s == pytest.approx(tight.recomputed_node_s) and more_s > 0


def test_a_slow_fleet_makes_conversations_longer_only_in_a_closed_loop():
    trace = conversations(10, 5, pause_s=0.5, think_s=0.5)
    logged, thinking = simulated(trace, arrivals="logged"), simulated(trace)
    assert (logged.rules["arrivals"], thinking.rules["arrivals"]) == ("logged", "think")
    assert simulated(trace.drop_columns("think_s")).rules["arrivals"] == "logged"
    assert thinking.conversation_mean_s == pytest.approx(5 * thinking.e2e_mean_s + 4 * 0.5)
    assert logged.conversation_mean_s == pytest.approx(logged.e2e_mean_s + 4 * 0.5, rel=0.2)


@pytest.mark.parametrize("has_times", [False, True])
def test_clients_need_no_times_and_never_overload(has_times):
    trace = unshared(np.zeros(400), 16_000, output_tokens=50)
    result = mrc.simulate(trace if has_times else trace.drop_columns("time_s"), clients=40, **BLOCK)
    # Little's law.
    assert result.throughput["requests_per_s"] * result.e2e_mean_s == pytest.approx(40, rel=0.06)
    assert result.ttft_p99_s > 10 and not result.overloaded and result.tipping_load is None
    assert result.usd > 0 and (result.rules["arrivals"], result.rules["clients"]) == ("closed", 40)
    assert not {"untimed", "unknown-duration", "no-steady-state"} & set(result["warning_codes"])


def test_clients_that_mostly_queue_are_told_that_the_fleet_is_saturated():
    few, many = (simulated(unshared(np.zeros(900), 16_000), clients=count, **BLOCK) for count in (4, 100))
    assert set(many["warning_codes"]) - set(few["warning_codes"]) == {"saturated"} and not many.overloaded


def test_a_closed_loop_says_when_its_figures_are_not_those_of_a_steady_state():
    assert "no-steady-state" in simulated(conversations(5, 9), clients=50)["warning_codes"]
    assert "no-steady-state" in simulated(conversations(5, 30, think_s=20.0))["warning_codes"]
    assert "warmup-overlaps" in simulated(conversations(40, 4, pause_s=99), clients=2, warmup="50%")["warning_codes"]
    assert "no-steady-state" not in simulated(conversations(300, 3, think_s=5.0))["warning_codes"]


def test_conversations_that_start_faster_than_they_end_are_overload_though_their_turns_wait():
    trace = conversations(60, 20, pause_s=0.1, think_s=0.1, output_tokens=1000, turn_tokens=512)
    few, many = (simulated(trace, nodes=nodes, router="sticky", **BLOCK) for nodes in (1, 12))
    assert few.overloaded and not many.overloaded and few.ttft_p50_s < 1


def test_nodes_that_only_prefill_are_billed_by_their_gpus_and_their_transfers_are_counted(tmp_path):
    (tmp_path / "fleet.toml").write_text("[link.fabric]\nread_gb_s = 20\nusd_per_link_hour = 2\npicojoules_per_bit = 5")
    trace = unshared(poisson_s(1, 100), 8192, output_tokens=100)
    fleet = {"nodes": 2, "prefill_nodes": 3, "prefill_gpus": 4, "tier": "dram=1TiB", "system": tmp_path / "fleet.toml"}
    result, together = simulated(trace, **fleet, **BLOCK), simulated(trace, nodes=3, tier="dram=1TiB", **BLOCK)
    hours, parts = result.duration_s / 3600, by_name(result["cost_parts"], "provisioned_usd", "part")
    assert result.gpu_hours == pytest.approx((2 * 8 + 3 * 4) * hours) and parts["network"] == pytest.approx(10 * hours)
    rent_usd = by_name(together["cost_parts"], "provisioned_usd", "part")["memory"]
    assert parts["memory"] == pytest.approx(rent_usd * result.duration_s / together.duration_s)
    fabric, moved_bytes = result["links"][-1], 100 * 8192 * TOKEN_BYTES
    assert (fabric["name"], fabric["read_bytes"], fabric["written_bytes"]) == ("fabric", moved_bytes, 0)
    assert fabric["mean_use"] == pytest.approx(moved_bytes / 20e9 / 2 / result.duration_s)
    assert fabric["joules"] == pytest.approx(moved_bytes * 8 * 5e-12)
    busy = by_name(result["node_groups"], "busy_share", "role")
    prefill_gpu_s = busy["prefill"] * 3 * 4 * result.duration_s
    assert result.node_time_s["prefill_s"] * 8 == pytest.approx(prefill_gpu_s, rel=0.15) and busy["decode"] > 0
    assert set(result.requests["prefill_node"]) == {0, 1, 2} and set(result.requests["node"]) == {0, 1}


@pytest.mark.parametrize(
    ("prompt_tokens", "reply_tokens", "enough"), [(32_000, 10, "prefill_nodes"), (512, 9000, "nodes")]
)
def test_either_kind_of_node_can_be_overloaded(prompt_tokens, reply_tokens, enough):
    trace = unshared(np.arange(200) / 2, prompt_tokens, output_tokens=reply_tokens)
    other = "nodes" if enough == "prefill_nodes" else "prefill_nodes"
    assert simulated(trace, **{enough: 1, other: 12}, **BLOCK).overloaded
    assert not simulated(trace, **{enough: 12, other: 1}, **BLOCK).overloaded


def test_every_option_of_a_fleet_works_as_a_flag_and_as_a_keyword(run, tmp_path):
    mrc.convert(conversations(8, 3), output=(path := tmp_path / "trace.parquet"))
    options = {"model": "deepseek-v3", "gpu": "h200", "gpus": 16, "nodes": 2, "router": "llm-d", "policy": "lru"}
    options |= {"engine": "sglang", "attention_dp": 4, "expert_parallel": 16, "kv_tokens": 90_000, "max_context": 7000}
    options |= {"prefill_nodes": 1, "arrivals": "closed", "clients": 3, "tier": "dram=1TiB", "write": "write-back"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    result = mrc.simulate(path, **options)
    assert json.loads(run("simulate", path, *flags, "--json").stdout) == json.loads(result.to_json())
    shown = " ".join(run("simulate", path, *flags, "--html", tmp_path / "report.html").stdout.split())
    for text in ("from 3 clients", "A whole conversation", "fabric", "4 attention ranks", "1 of 16 GPUs to prefill"):
        assert text in shown and text in (tmp_path / "report.html").read_text()
    assert result.expected_error["summary"] in shown


def test_a_trace_of_objects_is_like_no_measured_fleet():
    error = simulated(pa.table({"key": [1, 2, 1]}), tier="hbm=2").expected_error
    assert not error["is_measured"] and error["tpot_median_error"] is None and "objects" in error["summary"]


@pytest.mark.parametrize(
    ("trace", "options", "reason"),
    [
        (unshared([0, 1], 64), {"clients": 2, "untimed": True}, "--clients .* --untimed has none"),
        (unshared([0, 1], 64), {"arrivals": "closed", "untimed": True}, "--arrivals closed .* --untimed has none"),
        (unshared([0, 1], 64).drop_columns("time_s"), {"arrivals": "closed"}, "Give --rate or --clients"),
        (unshared([0, 1], 64), {"requests_out": "requests.json"}, "ends in .csv or .parquet"),
        (unshared([0, 1], 64), {"requests_out": "no/such/requests.csv"}, "does not exist"),
        (pa.table({"key": [1, 2]}), {"clients": 2, "tier": "hbm=2"}, "--clients is for requests"),
        (pa.table({"key": [1, 2]}), {"arrivals": "closed", "tier": "hbm=2"}, "--arrivals is for requests"),
        (pa.table({"key": [1, 2]}), {"requests_out": "requests.csv"}, "--requests-out is for requests"),
    ],
)
def test_options_that_do_not_apply_are_refused(trace, options, reason):
    with pytest.raises(MrcError, match=reason):
        mrc.simulate(trace, **options)


def test_the_file_of_requests_never_replaces_the_trace(tmp_path):
    mrc.convert(unshared([0, 1], 64), output=(path := tmp_path / "trace.parquet"))
    with pytest.raises(MrcError, match="overwrite the input"):
        mrc.simulate(path, requests_out=path)
