import json
import subprocess
import sys
from pathlib import Path

import pyarrow.compute as pc
import pytest

import mrc
from mrc.synth.sources import presets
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
    assert stored["time_s"].to_numpy() == pytest.approx(made["time_s"].to_numpy(), abs=1e-4)
    assert stored.drop_columns("time_s").to_pylist() == made.drop_columns("time_s").to_pylist()


@pytest.mark.parametrize("first", ["import mrc", "import mrc.synth.recipe", "from mrc import synth; import mrc"])
def test_the_function_and_the_package_share_a_name_in_any_import_order(first):
    calls = "print(len(mrc.synth('zipf', requests=5)), len(mrc.synth('zipf', requests=6)), mrc.synth.recipe.__name__)"
    done = subprocess.run([sys.executable, "-c", f"{first}; {calls}"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "5 6 mrc.synth.recipe\n", done.stderr
