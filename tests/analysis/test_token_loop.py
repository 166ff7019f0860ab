"""`analyze` and `simulate` on experts and decode-time KV, against sums done by hand. Everything runs uncompiled."""

import json

import numpy as np
import polars as pl
import pytest

import mrc
from mrc import MrcError
from mrc.batch.cache_cells import CacheCells
from mrc.batch.fleet_cells import FleetCellOptions, FleetCells, choose_system
from mrc.catalog import Catalog
from mrc.ingest import load
from mrc.jit import uncompiled
from mrc.options.analysis import AnalysisOptions
from mrc.trace import ObjectTrace, Provenance
from mrc.trace.passes import find_passes, in_batches
from mrc.trace.routing import Routing

LAYERS, EXPERTS, TOP_K, PROMPT, DECODED = 3, 8, 2, 4, 16
EXPERT_BYTES = 3 * 1000 * 500 * 2
CATALOG = f"""
[models.toy]
summary = "toy"
layers = {LAYERS}
hidden = 1000
heads = 1
kv_heads = 1
head_dim = 100
vocabulary = 1000
experts = {{ layers = {LAYERS}, count = {EXPERTS}, top_k = {TOP_K}, width = 500 }}

[gpus.card]
summary = "card"
memory_gb = 0.05
memory_gb_s = 100
bf16_tflops = 1000
watts = 1
host_link_gb_s = 1
peer_link_gb_s = 1
usd_per_hour = 3.6

[tiers.dram]
latency_s = 0
usd_per_gb_month = 0

[engines.vllm]
overhead_scale = 1
memory_scale = 1
expert_overhead_s = 0
kernel_s = 0
sequence_s = 0
"""
SEQUENCES = [
    np.argsort(np.random.default_rng(seed).random((PROMPT + DECODED, LAYERS, EXPERTS)))[..., :TOP_K] for seed in (0, 1)
]
TRACE = ObjectTrace.build(
    Routing.concatenated([Routing.of_array(own, PROMPT) for own in SEQUENCES]).table(), Provenance(), "routing"
)


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "catalog.toml").write_text(CATALOG)
    return {"catalog": tmp_path / "catalog.toml", "model": "toy", "gpu": "card"}


def analyze(trace=TRACE, policy="lru", **options):
    with uncompiled():
        return mrc.analyze(trace, policy=policy, debug=True, **options)


def simulate(trace=TRACE, **options):
    with uncompiled():
        return mrc.simulate(trace, **options)


def lru_by_hand(capacity):
    """Hits and accesses by phase."""
    cache, counts = [], {"prefill": [0, 0], "decode": [0, 0]}
    for own in SEQUENCES:
        for phase, tokens in [("prefill", own[:PROMPT]), *(("decode", token[None]) for token in own[PROMPT:])]:
            for layer in range(LAYERS):
                keys = list(dict.fromkeys((layer, expert) for expert in tokens[:, layer].ravel().tolist()))
                counts[phase][0] += sum(key in cache for key in keys)
                counts[phase][1] += len(keys)
                cache = ([key for key in cache if key not in keys] + keys)[-capacity:]
    return counts


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_one_phase_is_scored_wherever_its_steps_lie(toy, phase):
    hits, total = lru_by_hand(12)[phase]
    result = analyze(policy="lru,lru+anchors,opt", sizes=12, phase=phase, **toy)
    one_pass, replayed, opt = result["curves"]
    for row in (one_pass, replayed):
        assert (row["total"], row["miss_bytes"]) == (total, (total - row["hits"]) * EXPERT_BYTES)
        assert row["written_bytes"] == row["miss_bytes"]
    assert one_pass["hits"] == hits < opt["hits"]
    assert sum(result["over_time"]["window_totals"]) == total
    fleet = simulate(tier=["hbm=12", "dram=all"], phase=phase, **toy)
    assert (fleet["tiers"][0]["hits"], fleet["total"]) == (hits, total)
    assert fleet["links"][0]["read_bytes"] == (total - hits) * EXPERT_BYTES


def test_bytes_speed_and_dollars_per_token(toy):
    result = analyze(sizes=12, phase="decode", context_tokens=100, **toy)
    (row,), (hits, total) = result["curves"], lru_by_hand(12)["decode"]
    assert (result["trace"]["input_tokens"], result["trace"]["output_tokens"]) == (2 * PROMPT, 2 * DECODED)
    model = Catalog(toy["catalog"]).model("toy")
    read_bytes = model.dense_bytes + LAYERS * TOP_K * EXPERT_BYTES + 100 * model.kv_bytes_per_token
    gpu = result["assumptions"]["gpu_details"]
    compute_s = LAYERS * gpu["layer_overhead_s"] + read_bytes / (100e9 * gpu["memory_efficiency"])
    token_bytes = (total - hits) * EXPERT_BYTES / (2 * DECODED)
    assert row["miss_bytes_per_token"] == token_bytes
    assert row["link_tokens_per_s"] == pytest.approx(1e9 / token_bytes)
    # Activations add a little.
    assert row["tokens_per_s"] == pytest.approx(1 / (compute_s + token_bytes / 1e9), rel=5e-4)
    assert row["usd_per_mtok"] == pytest.approx(1e6 * 0.001 / row["tokens_per_s"])
    for options in ({"tier": ["hbm=12", "dram=all"]}, {"tier": ["hbm=12"]}, {"tier": ["hbm=12"], "untimed": True}):
        fleet = simulate(phase="decode", context_tokens=100, **toy, **options)
        assert fleet["miss_bytes_per_token"] == token_bytes
        assert fleet["throughput"]["decode_tokens_per_s"] == pytest.approx(row["tokens_per_s"], rel=1e-3)
        assert fleet["usd_per_mtok"] == pytest.approx(row["usd_per_mtok"], rel=1e-3)
    everything = analyze(sizes=12, **toy)["curves"][0]
    assert everything["usd_per_mtok"] * (PROMPT + DECODED) == pytest.approx(everything["usd_per_output_mtok"] * DECODED)


def test_a_step_waits_out_the_latency_once(toy):
    toy["catalog"].write_text(CATALOG.replace("latency_s = 0", "latency_s = 1"))
    row = analyze(sizes="1B", phase="decode", **toy)["curves"][0]
    assert 1 / row["link_tokens_per_s"] == pytest.approx(LAYERS * (1 + TOP_K * EXPERT_BYTES / 1e9))
    fleet = simulate(tier=["hbm=1B", "dram=all"], phase="decode", **toy)
    assert fleet["throughput"]["decode_tokens_per_s"] == pytest.approx(row["tokens_per_s"], rel=0.01)


def test_a_ttl_runs_on_the_modelled_step_time(toy):
    kept, expired = (analyze(sizes=24, ttl=ttl, **toy)["curves"][0]["hits"] for ttl in ("1h", "0.1ms"))
    assert expired == 0 < kept


def test_the_budget_and_the_ways_to_use_it(toy):
    result = analyze(sizes=12, context_tokens=1000, cpu_gb_s=4, target_tokens_per_s=200, **toy)
    offload, model = result["offload"], Catalog(toy["catalog"]).model("toy")
    budget_bytes = 45_000_000 - model.dense_bytes - 1000 * model.kv_bytes_per_token
    assert (offload["expert_budget_bytes"], offload["all_experts_bytes"]) == (budget_bytes, 24 * EXPERT_BYTES)
    cached, static, _, on_cpu = offload["ways"]
    hits, total = lru_by_hand(budget_bytes // EXPERT_BYTES)["decode"]
    assert cached["hit_ratio"] == hits / total
    assert (static["layers_on_gpu"], static["link_bytes_per_token"]) == (1, 2 * TOP_K * EXPERT_BYTES)
    compute_s = 1 / offload["unbounded_tokens_per_s"]
    assert 1 / on_cpu["tokens_per_s"] == pytest.approx(compute_s + 2 * TOP_K * EXPERT_BYTES / 4e9)
    needed = offload["target"]["cache_bytes"]
    options = {"phase": "decode", "context_tokens": 1000} | toy
    short, enough = analyze(sizes=[f"{needed - EXPERT_BYTES}B", f"{needed}B"], **options).curves["tokens_per_s"]
    assert short < 200 <= enough
    assert offload["target"]["gpu_memory_bytes"] == pytest.approx((45e6 - budget_bytes + needed) / 0.9)
    assert analyze(sizes=12, target_tokens_per_s=1e6, **toy)["offload"]["target"]["cache_bytes"] is None
    assert simulate(context_tokens=1000, **toy)["tiers"][0]["capacity_bytes"] == budget_bytes


def test_a_batch_reads_each_expert_once(toy):
    batched = in_batches(TRACE, 2)
    passes = find_passes(batched)
    assert passes.tokens.tolist() == [PROMPT, PROMPT] + [2] * DECODED
    together = np.concatenate([own[PROMPT:] for own in SEQUENCES], axis=-1)
    distinct = sum(len(set(ids)) for ids in together.reshape(-1, 2 * TOP_K).tolist())
    result = analyze(sizes=1, batch=2, phase="decode", **toy)
    assert result["curves"][0]["total"] == distinct
    single, double = result["batching"][:2]
    assert double["grouped_uncached_bytes_per_token"] == distinct * EXPERT_BYTES / (2 * DECODED)
    assert double["ungrouped_uncached_bytes_per_token"] == single["grouped_uncached_bytes_per_token"]
    with pytest.raises(MrcError, match="must be a multiple of 2"):
        in_batches(batched, 3)


def test_sizes_come_from_the_trace_then_the_model(toy, tmp_path):
    def token_bytes(trace=TRACE, **options):
        return analyze(trace, sizes=1, **options)["trace"]["bytes_per_pass"] / (LAYERS * TOP_K)

    sized = pl.from_arrow(TRACE.table).with_columns(size_bytes=1000)
    assert (token_bytes(**toy), token_bytes(weight_bits=4, **toy)) == (EXPERT_BYTES, EXPERT_BYTES / 4)
    assert token_bytes(sized, weight_bits=4, **toy) == token_bytes(object_size="1000B") == 1000
    assert analyze(sizes=12)["curves"][0]["miss_bytes_per_token"] is None
    for command, options in ((analyze, {}), (analyze, {"sizes": "1GB"}), (simulate, {})):
        with pytest.raises(MrcError, match="the expert size is missing"):
            command(**options)
    generated = mrc.synth("moe", model="mixtral-8x7b", requests=64)
    assert analyze(generated, sizes=1, weight_bits=4)["trace"]["bytes_per_pass"] == 64 * 84 * 2**20


def test_streamed_dense_layers_are_weight_misses(toy):
    model = Catalog(toy["catalog"]).model("toy")
    dense_bytes = model.dense_bytes - 2 * model.embedding_parameters
    row = analyze(sizes="1B", stream_dense=True, phase="decode", **toy)["curves"][0]
    assert row["miss_bytes_per_token"] == dense_bytes + LAYERS * TOP_K * EXPERT_BYTES
    assert row["weight_miss_bytes"] - row["expert_miss_bytes"] == 2 * DECODED * dense_bytes
    fleet = simulate(tier=["hbm=1B", "dram=all"], stream_dense=True, phase="decode", **toy)
    assert {part["name"]: part["bytes"] for part in fleet["misses"]["what"]}["weight"] == row["miss_bytes"]
    dense = analyze(mrc.synth("moe", model="llama-3.1-8b", set={"tokens": 3}), sizes="1B")["curves"][0]
    llama = Catalog().model("llama-3.1-8b")
    assert dense["miss_bytes_per_token"] == llama.weight_bytes - 2 * llama.embedding_parameters


def test_a_table_of_ones_own_has_a_token_for_each_tenant_in_a_pass():
    rows = [(layer, user) for _ in range(5) for layer in range(2) for user in "ab"]
    table = pl.DataFrame(rows, ["layer", "tenant"], orient="row").with_row_index("key")
    assert find_passes(load(table.with_columns(pl.lit("kv").alias("class")))).tokens.tolist() == [2] * 5


def test_decode_kv_is_priced_per_token_and_its_context_is_in_the_backing_store():
    trace = mrc.synth("decode", set={"users": 2, "tokens": 2, "model": "smollm2-135m"})
    row = analyze(trace, sizes="1B")["curves"][0]
    assert row["miss_bytes_per_token"] == 16 * 64 * Catalog().model("smollm2-135m").kv_bytes_per_token
    fleet = simulate(trace, tier=["hbm=1B", "dram=all"])
    assert fleet["links"][0]["bytes_per_output_token"] == row["miss_bytes_per_token"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"phase": "decod"}, "Did you mean 'decode'"),
        ({"batch": 0}, "--batch must be a whole number"),
        ({"batch": 64}, "more than the 32 decode tokens"),
        ({"nodes": 2}, "layers of one model"),
        ({"model": "llama-3.1-8b"}, "has no experts"),
        ({"weight_bits": 4}, "Give --model"),
        ({"target_tokens_per_s": 5}, "give --model"),
        ({"phase": "prefill", "warmup": "90%"}, "leaves nothing to score"),
        ({"trace": pl.DataFrame({"key": [1, 2]}), "phase": "decode"}, "has no phases"),
        ({"trace": pl.from_arrow(TRACE.table).with_columns(pl.col("key") + 1), "model": "mixtral-8x7b"}, "id 8 is out"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(MrcError, match=cause):
        analyze(sizes=4, **options)


def test_the_terminal_answers_the_owner_of_one_card(run, toy, tmp_path):
    np.save(tmp_path / "routing.npy", SEQUENCES[0])
    arguments = ["analyze", tmp_path / "routing.npy", *(f"--{name}={value}" for name, value in toy.items()), "--debug"]
    arguments += ["--sizes", "12", "--target-tokens-per-s", "100", "--prompt-tokens", PROMPT]
    with uncompiled():
        text, document = run(*arguments).stdout, json.loads(run(*arguments, "--json").stdout)
    for words in ("On 1 x card", "whole layers", "computed on the CPU", "100 tokens/s over the link needs", "GB/token"):
        assert words in text
    assert document["trace"]["output_tokens"] == DECODED


def test_a_shootout_gives_the_rows_of_analyze_and_simulate(toy):
    options = {"phase": "decode", "context_tokens": 100} | toy
    row = analyze(sizes=12, **options)["curves"][0]
    with uncompiled():
        fleet_options = FleetCellOptions(**options)
        runners = (
            CacheCells(TRACE, AnalysisOptions(**options)),
            FleetCells(TRACE, fleet_options, choose_system("hbm-only", fleet_options)),
        )
        single, fleet = (runner.measure("lru", "12", 0)["row"] for runner in runners)
        bounds = [runner.measure("opt", "12", 0)["row"] for runner in runners]
    for field in ("hits", "total", "miss_bytes_per_token", "usd_per_mtok"):
        assert single[field] == row[field] == pytest.approx(fleet[field], rel=1e-3)
    assert bounds[0]["hit_ratio"] == bounds[1]["hit_ratio"]
