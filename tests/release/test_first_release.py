"""What 0.1.0 offers that cannot be recorded: stored traces, the objects that come back, callbacks and other names."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import mrc
from mrc.catalog import Catalog, Gpu, Link, Model, Tier
from mrc.ingest import FORMATS, ReadOptions, input_paths, load
from mrc.jit import uncompiled
from mrc.trace import ObjectTrace, PrefixTrace, Provenance, Trace, from_table, read_trace, write_trace

pytestmark = pytest.mark.usefixtures("files")
CAVEAT = "A caveat that the file carries."


@pytest.mark.parametrize("kind", ["prefix", "object"])
def test_a_trace_of_the_first_release_gives_the_same_counts(kind):
    """These two have every column of format version 1. Their counts agree with the twins in tests/naive."""
    file, expected = f"{kind}.parquet", json.loads(Path("counts.json").read_text())[kind]
    assert set(expected["columns"]) <= set(read_trace(file).table.column_names)
    with uncompiled():
        result = mrc.analyze(file, policy=list(expected["hits"]), sizes=expected["sizes"], threads=1)
    assert {field: result["trace"][field] for field in expected["trace"]} == expected["trace"]
    assert [row["hits"] for row in result["curves"]] == [hits for row in expected["hits"].values() for hits in row]
    assert {row["total"] for row in result["curves"]} == {expected["total"]}
    assert CAVEAT in result.warnings


def test_a_trace_is_written_with_plain_text_as_its_warnings():
    table = pq.read_table("prefix.parquet")
    write_trace(PrefixTrace.build(table, Provenance("mine", True, (CAVEAT,)), "a table"), "out/t.parquet")
    stored = json.loads(pq.read_schema("out/t.parquet").metadata[b"mrc"])
    assert (stored["format_version"], stored["kind"]) == (1, "prefix")
    assert stored["provenance"]["warnings"] == [CAVEAT]
    assert read_trace(Path("out/t.parquet")).provenance == Provenance("mine", True, (CAVEAT,))
    assert isinstance(from_table(pq.read_table("object.parquet"), "a table"), ObjectTrace)


@pytest.mark.parametrize("given", [pq.read_table, pl.read_parquet, read_trace])
def test_a_trace_may_be_given_in_memory(given):
    hits = [mrc.analyze(trace, sizes=30).curves["hits"].to_list() for trace in ("chat.parquet", given("chat.parquet"))]
    assert hits[0] == hits[1]


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        (lambda: mrc.analyze(trace="chat.parquet", sizes=30), "curves"),
        (lambda: mrc.simulate(trace="chat.parquet", tipping=False), "tiers"),
        (lambda: mrc.plan(trace="chat.parquet", vary="nodes", nodes=1, trust=False), "frontier"),
        (lambda: mrc.diagnose(trace="chat.parquet", ttl=1), "findings"),
        (lambda: mrc.cost(), "tiers"),
        (lambda: mrc.check_policy(policy="lru"), "checks"),
    ],
    ids=["analyze", "simulate", "plan", "diagnose", "cost", "check_policy"],
)
def test_a_result_is_its_document_with_rows_as_frames(call, rows):
    result = call()
    document = result.to_dict()
    assert json.loads(result.to_json()) == json.loads(json.dumps(document))
    assert set(document) <= set(dir(result))
    assert len(getattr(result, rows)) > 0
    for field, value in document.items():
        assert result[field] == value
        attribute = getattr(result, field)
        if isinstance(value, list) and field not in ("warnings", "warning_codes"):
            assert isinstance(attribute, pl.DataFrame)
            assert len(attribute) == len(value)
            assert set(attribute.columns) >= {name for row in value for name in row}
        else:
            assert attribute == value
    assert not hasattr(result, "no_such_field")
    with pytest.raises(KeyError):
        result["no_such_field"]


def test_convert_returns_the_trace_and_where_it_went():
    result = mrc.convert(inputs="prefix.parquet", output="out/t.parquet")
    assert result.output == Path("out/t.parquet")
    assert isinstance(result.trace, PrefixTrace)
    assert len(result.trace) == result.to_dict()["trace"]["requests"] == 120
    assert result.warnings == tuple(result.to_dict()["warnings"]) == (CAVEAT,)


def test_synth_returns_a_trace_or_what_it_wrote():
    workload = {"kind": "objects", "keys": 10, "arrivals": {"rate": 1}}
    trace = mrc.synth({"requests": 20, "workload": [workload]})
    assert isinstance(trace, Trace)
    assert (trace.kind, len(trace)) == ("object", 20)
    written = mrc.synth("keys.recipe.toml", "out/t.parquet", requests=20)
    assert (written.output, written.trace["requests"], written.recipe["requests"]) == ("out/t.parquet", 20, 20)
    assert (written.fit, written.warnings) == (None, ())


@pytest.mark.parametrize("preset", ["chat", "bursty", "agent", "rag", "moe", "decode", "zipf", "sample"])
def test_a_preset_is_known(preset):
    assert mrc.synth(preset, "out/recipe.toml").recipe["workload"]


@pytest.mark.parametrize(
    ("alias", "router"),
    [
        ("sglang", "cache-aware"),
        ("dynamo", "kv-aware"),
        ("kv", "kv-aware"),
        ("topology", "topology-aware"),
        ("Least_Loaded", "least-loaded"),
    ],
)
def test_a_router_keeps_its_other_name(alias, router):
    results = [mrc.simulate("chat.parquet", nodes=3, router=name, tipping=False) for name in (alias, router)]
    assert results[0]["ttft_p50_s"] == results[1]["ttft_p50_s"]
    assert results[0]["hits"] == results[1]["hits"]


def test_a_precision_keeps_its_names():
    bits = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4}
    assert {name: mrc.cost(kv_dtype=name)["assumptions"]["kv_bits"] for name in bits} == bits


def test_a_catalog_holds_its_entries_by_name():
    catalog = Catalog("catalog.toml")
    model, gpu, tier = catalog.model("meta-llama/Llama-3.1-70B-Instruct"), catalog.gpu("H100"), catalog.tier("fast-ssd")
    assert (type(model), type(gpu), type(tier)) == (Model, Gpu, Tier)
    assert isinstance(tier, Link)
    assert (catalog.models["llama-3.1-70b"], catalog.gpus["h100"], catalog.tiers["fast-ssd"]) == (model, gpu, tier)
    assert (model.kv_bytes_per_token, gpu.usd_per_hour, tier.read_gb_s) == (327_680, 2.10, 56)
    mixed = catalog.model("mixed")
    assert (mixed.latent.kv_rank, mixed.experts.top_k, mixed.recurrent.layers) == (512, 4, 4)


def test_formats_and_inputs_can_be_listed():
    assert [(entry.name, entry.kind, entry.summary) for entry in FORMATS.values()] == [
        (row["name"], row["kind"], row["summary"]) for row in mrc.list_names("formats")
    ]
    assert input_paths(["hashed.*", Path("access.csv")]) == [Path("hashed.jsonl"), Path("access.csv")]


TABLE = {"column": {"key": "url", "size": "bytes_sent", "time": "when"}, "date_order": "dmy", "decimal": ","}
HASHED = {"format": "mooncake", "source_block_size": 16, "ids": "shared", "time_unit": "s", "skip_bad": True}


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("access.csv", TABLE),
        (["hashed.jsonl", "broken.jsonl"], HASHED | {"max_unpacked": "1GB", "tokenizer": "unused"}),
        ("hashed.jsonl", {"lengths_only": True}),
        ("chat.parquet", {"isolate": "tenant", "public_prefix": "system", "concurrency": 2}),
        ("routed.jsonl", {"routing_shape": "2x2", "prompt_tokens": 2}),
    ],
)
def test_load_reads_as_convert_does(inputs, options):
    with uncompiled():
        converted = mrc.convert(inputs, "out/t.parquet", **options).trace
        assert load(inputs, ReadOptions(**options)).table.equals(converted.table)


def test_load_checks_routing_against_the_routed_model():
    options = ReadOptions(routed_model=Catalog().model("olmoe-1b-7b"))
    np.save("fits.npy", np.tile(np.arange(8), (3, 16, 1)))
    np.save("too-many.npy", np.tile(np.arange(60, 68), (3, 16, 1)))
    with uncompiled():
        assert len(load("fits.npy", options=options)) == len(load("too-many.npy")) == 3 * 16 * 8
        with pytest.raises(mrc.MrcError, match="too-many"):
            load("too-many.npy", options)


def test_read_options_are_a_frozen_dataclass():
    options = dataclasses.replace(ReadOptions(column="key=url", skip_bad=True), time_unit="ms")
    assert options == ReadOptions(column={"key": "url"}, skip_bad=True, time_unit="ms")
    assert (options.column, options.columns()) == ({"key": "url"}, {"key": "url"})
    with pytest.raises(mrc.MrcError, match="fortnights"):
        dataclasses.replace(options, time_unit="fortnights")
    with pytest.raises(AttributeError):
        options.skip_bad = False


def test_analyze_reports_finished_and_all_cells():
    calls = []
    mrc.analyze("chat.parquet", policy="fifo", sizes=[10, 20], threads=1, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] >= 2
    assert {len(call) for call in calls} == {2}


def test_a_streamed_analysis_reports_rows():
    calls = []
    mrc.analyze("keys.parquet", policy="lru", sizes=10, stream=True, progress=lambda *call: calls.append(call))
    assert calls[-1][0] == calls[-1][1] >= len(read_trace("keys.parquet"))
    assert {len(call) for call in calls} == {2}


def test_plan_reports_replays_of_an_unknown_total():
    calls = []
    mrc.plan("chat.parquet", vary="nodes", nodes="1-2", trust=False, progress=lambda *call: calls.append(call))
    assert calls
    assert calls == [(done + 1, None) for done in range(len(calls))]


@pytest.mark.parametrize("command", ["analyze", "simulate", "plan", "diagnose"])
def test_html_names_the_report(command):
    """A refusal shows that the path is heeded, and spares drawing the figures."""
    Path("out/report.html").mkdir()
    with pytest.raises(mrc.MrcError, match=r"report\.html"):
        getattr(mrc, command)("chat.parquet", html=Path("out/report.html"))


@pytest.mark.parametrize("words", [["-h"], ["--help"], ["--version"], ["analyze", "-h"]])
def test_help_and_version_are_flags(run, words):
    assert "mrc" in run(*words).stdout
