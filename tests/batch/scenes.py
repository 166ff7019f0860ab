"""Small traces, a user's policy, and ways to run a shootout and read what it wrote."""

import os
import subprocess
import sys
import time

import numpy as np
import polars as pl

from tests.conftest import ROOT

SAMPLE = ROOT / "traces/sample.parquet"
#: It stops at the capacity `stop_at` and does there what `then` says. Else it makes LRU, so that nothing new compiles.
POLICY = """
from typing import NamedTuple

from mrc.policies import policy
from mrc.policies.classic import fifo, lru


@policy
class Mine(NamedTuple):
    unused: int

    @classmethod
    def create(cls, setup, stop_at=0, then=""):
        if setup.capacity == stop_at:
            stop(then)
        return lru.Lru.create(setup)

    def evict(self, cache, key): return key
    def insert(self, cache, key): pass
    def remove(self, cache, key): pass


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


def keys(seed=0, count=2000):
    return pl.DataFrame({"key": np.random.default_rng(seed).zipf(1.2, count) % 300})


def written(folder):
    """The table, without the one column that differs from run to run."""
    return pl.read_parquet(folder / "results.parquet").drop("run_s")


def start(*args, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.Popen([sys.executable, "-m", *map(str, args)], env=environment, **options)


def wait_for(path, has_ended):
    """Until `path` exists. It fails if what should make it has ended."""
    while not path.exists():
        assert has_ended() in (None, False)
        time.sleep(0.02)
    return path.read_text()
