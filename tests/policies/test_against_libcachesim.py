"""Equality in bytes with libCacheSim, which is GPL and aborts on errors, so it runs in its own process."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import mrc

PEER_NAMES = {"lru": "LRU", "fifo": "FIFO", "clock": "Clock", "sieve": "Sieve", "lfu": "LFU"}
# The first is below the largest objects.
CAPACITIES = [700, 9000]
PEER = """
import json, sys
import libcachesim as peer
reader = peer.TraceReader(sys.argv[1], peer.TraceType.ORACLE_GENERAL_TRACE, peer.ReaderInitParam(ignore_obj_size=False))
caches = [getattr(peer, name)(cache_size=size, hashpower=12) for name, size in json.loads(sys.argv[2])]
print(json.dumps([cache.process_trace(reader) for cache in caches]))
"""


@pytest.mark.skipif(not importlib.util.find_spec("libcachesim"), reason="needs libcachesim, from the `bench` extra")
@pytest.mark.parametrize("sizes_change", [False, True])
def test_misses_in_bytes_are_equal(tmp_path, sizes_change):
    rng = np.random.default_rng(sizes_change)
    records = np.zeros(2000, [("time", "<u4"), ("key", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["key"] = rng.zipf(1.2, len(records)) % 400 + 1
    records["size"] = rng.lognormal(4.5, 1.1, len(records))[... if sizes_change else records["key"]] + 1
    records.tofile(tmp_path / "trace.bin")
    cells = json.dumps([(name, size) for name in PEER_NAMES.values() for size in CAPACITIES])
    done = subprocess.run([sys.executable, "-c", PEER, tmp_path / "trace.bin", cells], capture_output=True, check=True)

    table = pa.table({"key": records["key"], "size_bytes": records["size"]})
    rows = mrc.analyze(table, policy=PEER_NAMES, sizes=[f"{size}B" for size in CAPACITIES], debug=True)["curves"]
    for row, expected in zip(rows, json.loads(done.stdout.splitlines()[-1]), strict=True):
        assert [row["miss_ratio"], row["byte_miss_ratio"]] == pytest.approx(expected, abs=1e-9), row["policy"]
