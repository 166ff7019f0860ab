import json
import shutil
from pathlib import Path

import polars as pl
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import mrc
from mrc.generators.sources import presets
from mrc.trace import read_trace

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("preset", presets())
def test_every_preset_writes_exactly_the_requests_asked_for(run, tmp_path, preset):
    output = tmp_path / "trace.parquet"
    printed = json.loads(run("synth", preset, "-o", output, "--requests", 777, "--json").stdout)
    trace = read_trace(output)
    assert len(trace) == printed["trace"]["requests"] == 777
    assert trace.kind == printed["trace"]["kind"]
    assert trace.table.to_pylist() == mrc.synth(preset, requests=777).table.to_pylist()
    total = "input_tokens" if trace.kind == "prefix" else "size_bytes"
    assert printed["trace"][total] == pc.sum(trace.table[total]).as_py()


def test_the_sample_is_what_its_recipe_makes():
    stored, made = read_trace(ROOT / "traces/sample.parquet").table, mrc.synth(ROOT / "traces/sample.toml").table
    for name in (times := ["time_s", "think_s"]):
        assert stored[name].to_numpy() == pytest.approx(made[name].to_numpy(), abs=1e-4, nan_ok=True)
    assert stored.drop_columns(times).to_pylist() == made.drop_columns(times).to_pylist()


def test_a_preset_written_as_a_recipe_gives_the_same_trace(run, tmp_path):
    options = ["--seed", 3, "--duration", "10m", "--context", 2, "--arrivals", "bursty", "--set", "tenants=2"]
    assert "Wrote the recipe" in run("synth", "rag", "-o", tmp_path / "mine.toml", *options).stdout
    assert " requests over " in run("synth", "rag", "-o", tmp_path / "direct.parquet", *options).stdout
    run("synth", tmp_path / "mine.toml", "-o", tmp_path / "again.parquet")
    assert (tmp_path / "again.parquet").read_bytes() == (tmp_path / "direct.parquet").read_bytes()


def test_a_trace_of_many_row_groups_reads_back_whole(run, tmp_path, monkeypatch):
    monkeypatch.setattr("mrc.trace.parquet._ROWS_PER_GROUP", 10_000)
    run("synth", "bursty", "-o", tmp_path / "day.parquet")
    assert pq.ParquetFile(tmp_path / "day.parquet").num_row_groups > 5
    assert pl.from_arrow(read_trace(tmp_path / "day.parquet").table).equals(pl.from_arrow(mrc.synth("bursty").table))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o out.parquet", "give a preset"),
        ("caht -o out.parquet", "Did you mean 'chat'?"),
        ("real.parquet -o out.parquet", "use --like"),
        ("chat -o out.jsonl", "not .jsonl"),
        ("chat -o nowhere/out.parquet", "does not exist"),
        ("mine.toml -o mine.toml", "would overwrite the input"),
        ("chat --arrivals mine.toml -o mine.toml", "would overwrite the input"),
        ("--like real.parquet -o ./real.parquet", "would overwrite the input"),
        ("--like real.parquet -o out.parquet --save-recipe real.parquet", "would overwrite the input"),
        ("chat -o out.parquet --save-recipe out.parquet", "the same file"),
        ("--like absent.jsonl -o out.toml", "absent.jsonl"),
        ("mine.toml -o real.parquet --set arrivals.end=1m --requests 99999", "the traffic ends"),
    ],
)
def test_bad_usage_exits_2_and_leaves_every_file_as_it_was(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "traces/sample.parquet", "real.parquet")
    shutil.copy(ROOT / "traces/sample.toml", "mine.toml")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("synth", *arguments.split(), status=2)
    assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
