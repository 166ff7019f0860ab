"""A real Dask scheduler and two worker processes, all on 127.0.0.1."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import mrc
from mrc.batch.local import Threads
from tests.batch.scenes import keys, start, wait_for, written

distributed = pytest.importorskip("distributed", reason="needs the dask extra")
# Without a host, Dask looks for an address that reaches the outside.
LOCAL = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@pytest.fixture
def cluster(tmp_path, gate, monkeypatch):
    """The scheduler's address and the workers by process id. They run in a folder of their own."""
    (folder := tmp_path / "elsewhere").mkdir()
    with ExitStack() as stack:

        def launch(program, *args):
            process = start(f"distributed.cli.dask_{program}", *args, *LOCAL, cwd=folder, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        file = folder / "scheduler.json"
        with monkeypatch.context() as patch:
            # Or it tries the killed worker for 30 s.
            patch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "3s")
            scheduler = launch("scheduler", "--port", 0, "--scheduler-file", file)
        own = "--scheduler-file", file, "--nthreads", 1, "--no-nanny", "--local-directory", folder
        workers = [launch("worker", *own) for _ in range(2)]
        while not (text := wait_for(file, scheduler.poll)).rstrip().endswith("}"):
            pass
        with distributed.Client(address := json.loads(text)["address"], set_as_default=False) as client:
            client.wait_for_workers(2, timeout=300)
            assert all(name.startswith("tcp://127.0.0.1:") for name in [address, *client.nthreads()])
        yield address, {worker.pid: worker for worker in workers}


def test_a_cluster_gives_the_local_table_also_when_a_worker_is_killed(cluster, logs, out, mine, gate, monkeypatch):
    address, workers = cluster
    monkeypatch.setattr("mrc.batch.dispatch.GuardedThreads", Threads)
    # Named from this folder, the policy is no file that a worker could open.
    monkeypatch.chdir(mine.parent)
    traces = {"path": logs[0], "url": logs[1].as_uri(), "table": keys(2)}
    command = {"policy": "lru,fifo,mine.py:stop_at=20,opt", "sizes": "10,30,40,50"}

    result = mrc.shootout(traces, out, scheduler=address, **command)
    assert (result["passed"], result["cells"]["ran"]) == (True, 48)
    assert len(traces) <= result["cells"]["trace_loads"] <= 2 * len(traces)

    traces, command = traces | {"more": keys(3)}, command | {"sizes": "10,20,30,40,50"}
    with ThreadPoolExecutor(1) as background:
        job = background.submit(mrc.shootout, traces, out, scheduler=address, **command)
        try:
            (victim := workers[int(wait_for(gate.with_name("pid"), job.done))]).kill()
            victim.wait()
        finally:
            gate.unlink()
        assert (job.result()["passed"], job.result()["cells"]["ran"]) == (True, 32)
    mrc.shootout(traces, local := out.with_name("local"), **command)
    assert written(out).equals(written(local))

    (failure,) = mrc.shootout(logs[0], out, policy="mine.py:stop_at=9:then=raise", sizes=9, scheduler=address)[
        "failures"
    ]
    assert failure["cause"].startswith("mine.py, line ")
    monkeypatch.setattr("mrc.batch.cluster.code_version", lambda: "next")
    with pytest.raises(mrc.MrcError, match=r"a worker runs mrc .*, and this job next"):
        mrc.shootout(logs[0], out, policy="lru", sizes=8, scheduler=address)


def test_a_job_says_that_it_waits_for_a_worker_and_ends_with_its_scheduler(logs, out):
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as idle:

        def close_when_waiting(_done, _total, line):
            if getattr(line, "code", None) == "no-workers":
                idle.close()

        with pytest.raises(mrc.MrcError, match="lost the Dask scheduler"):
            mrc.shootout(logs, out, policy="lru", scheduler=idle.scheduler_address, progress=close_when_waiting)
