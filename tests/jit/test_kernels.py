"""Kernels compile once per install, are never stale, and need no cache folder."""

import os
import shutil
import subprocess
import sys

import pytest

import mrc
from tests.conftest import ROOT

COUNTING = """
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    {}
print(len(compiles.buffer) > 0)
"""
# A kernel whose helper lies in another module, which Numba's own cache does not watch.
PROBE = """
from mrc.curves.probe_helper import answer
from mrc.jit import kernel

@kernel
def ask():
    return answer()
"""
HELPER = "from mrc.jit import helper\n\n@helper\ndef answer():\n    return {}\n"


def python(code, folder=ROOT, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder)} | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        [sys.executable, "-B", "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def ask(tmp_path):
    """Call the probe in a fresh process, on a copy of the package. Gives its answer and whether it compiled."""
    shutil.copytree(ROOT / "mrc", tmp_path / "mrc", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "mrc/curves/probe.py").write_text(PROBE)

    def call(answer, cache=tmp_path / "cache"):
        (tmp_path / "mrc/curves/probe_helper.py").write_text(HELPER.format(answer))
        return python(COUNTING.format("from mrc.curves.probe import ask; print(ask())"), tmp_path, MRC_CACHE_DIR=cache)

    return call


def test_an_edit_to_a_helper_is_never_stale_and_a_damaged_cache_is_rebuilt(ask, tmp_path):
    assert [ask(1), ask(1), ask(2)] == [["1", "True"], ["1", "False"], ["2", "True"]]
    for stored in (tmp_path / "cache").rglob("*.nb?"):
        stored.write_bytes(stored.read_bytes()[:40])
    assert ask(2) == ["2", "True"]


def test_kernels_run_where_no_cache_folder_can_be_made(ask, tmp_path):
    (tmp_path / "file").touch()
    assert ask(3, cache=tmp_path / "file/cache") == ["3", "True"]
    assert not list(tmp_path.rglob("*.nb?"))


def test_a_second_process_compiles_nothing_and_loads_only_the_policies_asked_for():
    mrc.analyze(ROOT / "traces/sample.parquet", policy="lru,segmented,opt", sizes=1000)
    call = "import mrc; mrc.analyze('traces/sample.parquet', policy='lru,segmented,opt', sizes=1000)"
    listing = "import sys; print(*(name for name in sys.modules if name.startswith('mrc.policies.')))"
    compiled, *modules = python(COUNTING.format(call) + listing)
    families = {"classic", "engines", "inference", "parts"}
    policies = {name.split(".")[3] for name in modules if name.count(".") == 3 and name.split(".")[2] in families}
    assert (compiled, policies) == ("False", {"lru", "segmented"})
