"""Kernels compile once per install, are never stale, and need no cache folder."""

import os
import shutil
import subprocess
import sys

from numba.core import event

import mrc
from mrc.jit import inplace_kernel
from tests.conftest import ROOT

COUNTING = """
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    {}
print(len(compiles.buffer) > 0)
"""
# A kernel whose constant lies in another module, which Numba's own cache does not watch.
PROBE = """
from mrc.jit import helper, kernel
from mrc.probe_constants import ANSWER

@helper
def answer():
    return ANSWER

@kernel
def ask():
    return answer()
"""


def start(code, folder=ROOT, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder)} | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def words_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.split()


def test_processes_and_checkouts_share_one_compile_that_is_never_stale(tmp_path):
    def ask(checkout, answer):
        package = tmp_path / checkout / "mrc"
        shutil.copytree(ROOT / "mrc", package, ignore=shutil.ignore_patterns("__pycache__"))
        (package / "probe.py").write_text(PROBE)
        (package / "probe_constants.py").write_text(f"ANSWER = {answer}  # {checkout}")
        code = COUNTING.format("from mrc.probe import ask; print(ask())")
        return start(code, package.parent, MRC_CACHE_DIR=tmp_path / "cache")

    assert sorted(map(words_of, [ask("first", 1), ask("second", 1)])) == [["1", "False"], ["1", "True"]]
    assert words_of(ask("edited", 2)) == ["2", "True"]


def double(value):
    return 2 * value


def answer_and_compiles():
    with event.install_recorder("numba:compile") as compiles:
        return inplace_kernel(double)(21), bool(compiles.buffer)


def test_a_damaged_kernel_is_compiled_and_saved_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MRC_CACHE_DIR", str(tmp_path))
    assert answer_and_compiles() == (42, True)
    stored = max(tmp_path.glob("*/*"), key=lambda path: path.stat().st_size)
    with stored.open("r+b") as file:
        file.seek(300)
        file.write(bytes(4096))
    assert [answer_and_compiles(), answer_and_compiles()] == [(42, True), (42, False)]


def test_kernels_run_where_no_cache_folder_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MRC_CACHE_DIR", str(tmp_path / "file/cache"))
    assert [answer_and_compiles(), answer_and_compiles()] == [(42, True), (42, True)]


def test_a_second_process_compiles_nothing_and_loads_only_the_policies_asked_for():
    mrc.analyze(ROOT / "traces/sample.parquet", policy="lru,segmented,opt", sizes=1000)
    call = "import mrc; mrc.analyze('traces/sample.parquet', policy='lru,segmented,opt', sizes=1000)"
    listing = "import sys; print(*(name for name in sys.modules if name.startswith('mrc.policies.')))"
    compiled, *modules = words_of(start(COUNTING.format(call) + listing))
    families = {"classic", "engines", "inference", "parts"}
    policies = {name.split(".")[3] for name in modules if name.count(".") == 3 and name.split(".")[2] in families}
    assert (compiled, policies) == ("False", {"lru", "segmented"})
