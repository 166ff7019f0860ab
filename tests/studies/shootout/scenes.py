"""Small traces, a user's policy, and ways to run a shootout and read what it wrote."""

import os
import re
import subprocess
import sys
import time

import numpy as np
import polars as pl

from tests.conftest import ROOT

SAMPLE = ROOT / "traces/sample.parquet"
#: LRU, which stops in `create` at the capacity `stop_at` and does there what `then` says.
POLICY = (
    re.search(r"```python\n(.*?)```", (ROOT / "docs/writing-a-policy.md").read_text(), re.DOTALL)[1]
    .replace("def create(cls, setup):", 'def create(cls, setup, stop_at=0, then=""):')
    .replace("        return cls(", "        if setup.capacity == stop_at:\n            stop(then)\n        return cls(")
    + """

def stop(then):
    import os, pathlib, signal, time
    if then == "raise":
        raise RuntimeError("out of ideas")
    if then == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    gate = pathlib.Path(os.environ["MRC_TEST_GATE"])
    if gate.exists():
        gate.with_name("pid.tmp").write_text(str(os.getpid()))
        gate.with_name("pid.tmp").replace(gate.with_name("pid"))
    while gate.exists():
        time.sleep(0.02)
"""
)


def keys(seed=0, count=2000):
    return pl.DataFrame({"key": np.random.default_rng(seed).zipf(1.2, count) % 300})


def written(folder):
    """The table, without the one column that differs from run to run."""
    return pl.read_parquet(folder / "results.parquet").drop("run_s")


def start(*args, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.Popen([sys.executable, "-m", *map(str, args)], env=environment, **options)


def wait_for(path, *processes):
    """Until `path` exists. It fails if a process that should make it has ended."""
    while not path.exists():
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)
    return path.read_text()
