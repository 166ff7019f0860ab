"""Nothing is lost, and nothing is done twice."""

import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import polars as pl
import pyarrow as pa
import pyarrow.fs as pafs
import pytest

import mrc
from mrc.batch.local import Threads
from mrc.batch.storage import StoragePath
from mrc.batch.store import CellStore
from tests.batch.scenes import POLICY, keys, start, wait_for, written

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and locks")


@pytest.fixture
def unguarded(monkeypatch):
    """Runs a user's policy in this process, which saves starting another."""
    monkeypatch.setattr("mrc.batch.dispatch.GuardedThreads", Threads)


def test_only_what_changed_runs_again(logs, out, tmp_path, monkeypatch):
    def ran(**changes):
        return mrc.shootout(logs, out, **{"policy": "lru", "sizes": "10,20"} | changes)["cells"]["ran"]

    assert [ran(), ran(), ran(sizes="20,30"), ran(policy="lru,opt"), ran(hit_rule="leading")] == [4, 0, 2, 4, 0]
    assert [ran(seed=1), ran(warmup=5)] == [4, 4]
    logs[0] = logs[0].rename(tmp_path / "renamed.csv")
    assert ran() == 0
    keys(9).write_csv(logs[1])
    assert ran() == 2
    for price in (1, 2):
        (catalog := tmp_path / "prices.toml").write_text(f"[tiers.dram]\nusd_per_gb_month = {price}")
        assert [ran(catalog=catalog), ran(catalog=catalog)] == [4, 0]
    monkeypatch.setattr("mrc.batch.cells.code_version", lambda: "next")
    assert ran() == 4


def test_an_edit_reruns_only_that_policy_and_never_the_running_job(logs, out, tmp_path, unguarded):
    (policy := tmp_path / "edited.py").write_text(POLICY)
    command = {"policy": ["lru", "fifo", policy], "sizes": "10,20", "threads": 1}

    def edit(*_):
        policy.write_text(POLICY.replace("lru.Lru", "fifo.Fifo"))

    def hits(name):
        return written(out).filter(policy=str(name))["hits"].to_list()

    mrc.shootout(logs[0], out, progress=edit, **command)
    assert hits(policy) == hits("lru") != hits("fifo")
    assert mrc.shootout(logs[0], out, **command)["cells"]["ran"] == 2
    assert hits(policy) == hits("fifo")


def test_a_trace_that_changes_under_a_job_is_not_saved_as_the_old_one(logs, out):
    def rewrite(done, *_):
        if not done:
            keys(9).write_csv(logs[1])

    (failure,) = mrc.shootout(logs, out, policy="lru", sizes=10, progress=rewrite)["failures"]
    assert "b.csv changed after the shootout began" in failure["cause"]


def test_an_interrupted_run_does_only_what_is_missing(run, logs, out, monkeypatch):
    def interrupt(done, *_):
        if done == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(sys.modules["mrc.cli.shootout"], "_log", interrupt)
    stopped = run("shootout", *logs, "--policy", "lru", "--sizes", "10,20", "--out", out, status=130)
    assert "Finished cells are saved" in stopped.stderr
    assert mrc.shootout(logs, out, policy="lru", sizes="10,20")["cells"]["ran"] == 1


def test_a_killed_run_resumes_and_equals_an_unbroken_one(run, logs, out, mine, gate, unguarded):
    command = "shootout", *logs, "--policy", f"fifo,{mine}:stop_at=20", "--sizes", "10,20", "--threads", 1, "--out"
    with start("mrc", *command, out, stderr=subprocess.PIPE, text=True) as job:
        wait_for(gate.with_name("pid"), job.poll)
        job.kill()
        # The pipe closes only when the job's child has ended too.
        log = job.communicate()[1]
    assert job.returncode == -signal.SIGKILL
    assert "[1/16] fifo at 10 of a.csv: " in log
    assert "Traceback" not in log
    gate.unlink()
    cells = json.loads(run(*command, out, "--json").stdout)["cells"]
    assert (cells["reused"], cells["ran"]) == (3, 13)
    run(*command, unbroken := out.with_name("unbroken"))
    assert written(out).equals(written(unbroken))


def test_sigterm_ends_a_job_whose_policy_hangs_and_leaves_nothing_behind(logs, out, mine, gate, monkeypatch):
    (scratch := out.with_name("scratch")).mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = "shootout", logs[0], "--policy", f"{mine}:stop_at=10", "--sizes", "10,20", "--threads", 2, "--out", out
    with start("mrc", *command, stderr=subprocess.PIPE, text=True) as job:
        # All the other cells finish around the one that hangs.
        assert any(line.startswith("[5/6]") for line in job.stderr)
        job.terminate()
        log = job.stderr.read()
    assert (job.returncode, "Traceback" in log) == (128 + signal.SIGTERM, False)
    assert (len(list(out.glob("cells/*.json"))), list(out.rglob("*.tmp")), list(scratch.iterdir())) == (5, [], [])


def test_a_script_without_a_main_guard_runs_a_users_policy_on_a_table(out, mine, tmp_path, monkeypatch):
    # It exits before the report, which saves loading the libraries for figures.
    (tmp_path / "job.py").write_text(
        "import sys, mrc, pyarrow\n"
        "mrc.shootout(pyarrow.table({'key': [1, 2, 1]}), 'out', policy='mine.py', sizes=[1, 2], threads=2,\n"
        "             progress=lambda done, total, _: done < total or sys.exit())"
    )
    monkeypatch.chdir(tmp_path)
    assert start("job").wait() == 0
    assert mrc.shootout(pa.table({"key": [1, 2, 1]}), out, policy=mine, sizes=[1, 2])["cells"]["ran"] == 0
    assert written(out)["hits"].to_list() == [0, 1]


def test_a_full_disk_loses_no_saved_cell_and_no_earlier_table(run, logs, out, monkeypatch):
    command = "shootout", *logs, "--policy", "lru", "--out", out, "--json", "--sizes"
    run(*command, 10)
    before, room = written(out), iter(range(3))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left on device. 5 of 8 cells are saved" in run(*command, "10,20,30,40", status=2).stderr
    assert written(out).equals(before)
    assert not list(out.rglob("*.tmp"))
    assert json.loads(run(*command, "10,20,30,40").stdout)["cells"]["ran"] == 3


def test_damaged_cells_run_again(logs, out):
    mrc.shootout(logs, out, policy="lru", sizes="10,20")
    before, (cut, changed, swapped, whole) = written(out), sorted(out.glob("cells/*.json"))
    cut.write_bytes(cut.read_bytes()[:50])
    changed.write_text(changed.read_text().replace('"hits": ', '"hits": 1'))
    swapped.write_bytes(whole.read_bytes())
    assert mrc.shootout(logs, out, policy="lru", sizes="10,20")["cells"]["ran"] == 3
    assert written(out).equals(before)


def test_failing_cells_are_reported_while_the_rest_finish(run, logs, out, mine):
    logs[1].write_bytes(b"\x00\x01 not a log")
    policies = f"{mine}:stop_at=20:then={{raise,crash}},vllm"
    result = run(
        "shootout", *logs, "--policy", policies, "--sizes", "10,20", "-o", out, "--threads", 2, "--json", status=1
    )
    document = json.loads(result.stdout)
    causes = {(row["trace"], row["policy"][-5:], row["size_given"]): row["cause"] for row in document["failures"]}
    assert "RuntimeError: out of ideas" in causes.pop(("a.csv", "raise", "20"))
    assert "it ended its process (Killed" in causes.pop(("a.csv", "crash", "20"))
    assert all("needs a trace of kind prefix" in causes.pop(("a.csv", "vllm", size)) for size in ("10", "20"))
    assert [(trace, "unknown format" in cause) for (trace, *_), cause in causes.items()] == [("b.csv", True)] * 10
    assert written(out).select("capacity", "miss_reduction").rows() == [(10, 0), (10, 0)]
    assert "out of ideas" in (out / "report.html").read_text()
    assert "no cell could run" in run("shootout", logs[1], "--out", out, status=2).stderr


def test_two_jobs_share_a_folder_and_the_work(run, logs, out, mine, gate, unguarded):
    command = "shootout", logs[0], "--policy", f"{mine}:stop_at=20", "--sizes", "10,20", "--threads", 1, "--json", "-o"
    lines = []

    def follow(done, total, line):
        lines.append(line)
        if done == total - 1:
            gate.unlink()

    with start("mrc", *command, out, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as first:
        wait_for(gate.with_name("pid"), first.poll)
        mrc.shootout(logs[0], out, policy=command[3], sizes="10,20", threads=1, progress=follow)
        cells = json.loads(first.communicate()[0])["cells"]
    # The cell that the first job holds is left for last, and the first job finds the others done.
    assert "stop_at=20 at 20 of a.csv" in lines[-1]
    assert (first.returncode, cells["ran"], cells["reused"]) == (0, 2, 4)
    run(*command, alone := out.with_name("alone"))
    assert written(out).equals(written(alone))


def test_jobs_with_different_cells_each_keep_their_table(logs, out):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda log: mrc.shootout(log, out, policy="lru", sizes=10), logs))
    tables = [pl.read_parquet(result["table"]) for result in results]
    assert [table["trace"].to_list() for table in tables] == [["a.csv"], ["b.csv"]]


def test_cells_are_saved_on_a_file_system_that_is_not_local(tmp_path):
    bucket = StoragePath(pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem()), "bucket", "store://bucket")
    with closing(CellStore(bucket)) as store:
        assert (store.claim("ab"), store.find("ab")) == (True, None)
        assert store.save("ab", {"hits": 1}) == store.find("ab") == {"hits": 1}
    (bucket / "report.html").write(b"page")
    assert sorted(bucket.names_below()) == ["cells/ab.json", "report.html"]
