"""Specs, grids, and what is refused before any cell runs."""

import json
import re

import pytest

import mrc
from mrc.batch.grids import expand_policies
from mrc.batch.inputs import find_policies
from mrc.batch.local import Threads
from mrc.batch.spec import read_spec
from mrc.batch.storage import without_secrets
from mrc.options.commands import ShootoutOptions
from tests.batch.scenes import written
from tests.conftest import ROOT
from tests.policies.cases import COMPILES_ALL

MANUAL = (ROOT / "docs/shootout.md").read_text()


@pytest.mark.parametrize(
    ("entries", "policies"),
    [
        (["lru, s3fifo:small={0.1, 0.2},opt"], ["lru", "s3fifo:small=0.1", "s3fifo:small=0.2", "opt"]),
        (["{lru,fifo}{,+tinylfu}", "lru"], ["lru", "lru+tinylfu", "fifo", "fifo+tinylfu"]),
        (["x:a={1,2},b=3"], ["x:a=1:b=3", "x:a=2:b=3"]),
        ([{"name": "x", "a": [1, 2], "b": [True, "5m"]}], ["x:a=1:b=true", "x:a=1:b=5m", "x:a=2:b=true", "x:a=2:b=5m"]),
    ],
)
def test_grids(entries, policies):
    assert [text for _, text in expand_policies(entries)] == policies


def test_paths_are_relative_to_the_spec_and_flags_win(run, logs, out, tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/few.toml").write_text('requests = 500\n[[workload]]\npreset = "zipf"\n')
    (spec := tmp_path / "specs/spec.toml").write_text(
        'traces = ["../a.csv", "few.toml", { name = "both", path = ["../a.csv", "../b.csv"], warmup = 7 }]\n'
        'policies = "lru"\nsizes = [10, 20]\nseeds = [4]\n[options]\nWarmup = "50%"\n'
    )
    run("shootout", spec, "--out", out, "--sizes", 30)
    expected = [("a.csv", 30, 4, 1000), ("few", 30, 4, 250), ("both", 30, 4, 3993)]
    assert written(out).select("trace", "capacity", "seed", "total").rows() == expected
    run("shootout", spec, logs[1], "--out", out, "--warmup", 100, "--seeds", 1)
    assert written(out).select("trace", "seed", "total").rows() == [("b.csv", 0, 1900)] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("polices = []", "Did you mean 'policies'"),
        ("policies = []", "policies is an empty list"),
        ("policies = [3]", "a policy is a name"),
        ('policies = ["s3fifo:small={0.1"]', "do not pair"),
        ('policies = [{ name = "s3fifo", smal = [0.1] }]', "Did you mean 'small'"),
        ('policies = ["absent.py"]', "cannot read the policy"),
        ("sizes = [0.5]", "is not a size"),
        ("seeds = 0", "count of seeds"),
        ("seeds = [-1]", "must be a whole number"),
        ("seeds = 2\n[options]\nseed = 1", "seed or seeds, not both"),
        ("traces = []", "list of traces is empty"),
        ('systems = ["dram-ofload"]', "Did you mean 'dram-offload'"),
        ("version = 2", "Upgrade mrc"),
        ("[options]\nsizes = [1]", "Move it above"),
        ('[options]\nblock_size = "big"', "block_size must be a whole number"),
        ("[options]\nmodel = 7", "model must be text"),
        ("[options]\nwarmpu = 7", "Did you mean 'warmup'"),
        ("[options]\nuntimed = true", "only for cells with a system"),
        ('systems = "hbm-only"\n[options]\nhit_rule = "any"', "only for cells without a system"),
        ("[options]\nrequests = 7", "no trace here is one"),
        ('traces = ["a.csv", "a.csv"]', "listed twice"),
        ('traces = ["c.csv"]', "no such file"),
        ('traces = [{ name = "x" }]', "exactly one of path and recipe"),
        ('traces = [{ recipe = "chat", requests = "many" }]', "must be a whole number"),
        ('traces = ["nosuch://key:secret@host/a.csv"]', "nosuch://host/a.csv: Arrow cannot open"),
        ('traces = ["."]', "would be read as part of it"),
    ],
)
def test_bad_specs_are_refused_before_any_work(run, logs, out, tmp_path, text, message):
    (spec := tmp_path / "spec.toml").write_text(text if text.startswith("traces") else f'traces = ["a.csv"]\n{text}')
    error = run("shootout", spec, "--out", out, status=2).stderr
    assert message in error
    assert "secret" not in error
    assert not out.exists()


def test_an_input_is_never_overwritten(run, out):
    out.mkdir()
    mrc.synth("zipf", trace := out / "results.parquet", requests=100)
    before = trace.read_bytes()
    assert "would overwrite the input" in run("shootout", trace, "--out", out, status=2).stderr
    assert trace.read_bytes() == before


def test_keys_in_a_url_stay_out_of_reports():
    assert without_secrets("s3://id:se/cret@bucket/a.csv?token=1") == "s3://bucket/a.csv"


@pytest.mark.parametrize(("name", "rows"), [("classic", 3 * 4), ("offload", 2 * 3)])
def test_the_examples_run(name, rows, out):
    """With policies that other tests compile, unless all are to be."""
    spec = ROOT / f"reports/{name}-shootout.toml"
    listed = find_policies(read_spec(ShootoutOptions(spec, out)))
    result = mrc.shootout(spec, out, policy=None if COMPILES_ALL else "lru,opt", seeds=1)
    assert (len(result["curves"]), result["passed"]) == (rows * (len(listed) if COMPILES_ALL else 2), True)


def test_rows_carry_their_parameters(logs, out, mine, monkeypatch):
    monkeypatch.setattr("mrc.batch.dispatch.GuardedThreads", Threads)
    mrc.shootout(logs[0], out, policy={"name": str(mine), "stop_at": [1, 2]}, sizes=10)
    assert [json.loads(text) for text in written(out)["parameters"]] == [{"stop_at": 1}, {"stop_at": 2}]


def test_the_spec_in_the_manual_runs(logs, out, tmp_path):
    (tmp_path / "monday.parquet").write_bytes((ROOT / "traces/sample.parquet").read_bytes())
    (spec := tmp_path / "spec.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    result = mrc.shootout(spec, out, policy="lru", seeds=1)
    assert (len(result["curves"]), result["passed"]) == (2 * 2 * 2, True)
