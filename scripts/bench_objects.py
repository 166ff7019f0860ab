"""The LRU curve and each shared policy against libCacheSim, on 10M Zipf(1.0) accesses over 1M keys.

Usage: python scripts/bench_objects.py [POLICY...]      Needs the `bench` extra.

Both sides run on one thread in their own process, and are timed after loading and compiling. mrc starts from dense
ids, and the peer from its own binary format, with a cache of 100,000 objects.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import measure, print_machine, print_table

ACCESSES, KEYS, CAPACITY, REPEATS = 10_000_000, 1_000_000, 100_000, 5
CURVE = "whole-lru-curve"
PEER_NAMES = {
    CURVE: "LRU",
    **{name: name.upper() for name in ("lru", "fifo", "lfu", "slru", "arc", "lirs", "s3fifo", "gdsf")},
    **{name: name.capitalize() for name in ("clock", "sieve", "random", "belady")},
    "2q": "TwoQ",
    "wtinylfu": "WTinyLFU",
}


def write_trace(folder):
    rng = np.random.default_rng(0)
    popularity = np.cumsum(1 / np.arange(1, KEYS + 1))
    keys = rng.permutation(KEYS)[np.searchsorted(popularity, rng.random(ACCESSES) * popularity[-1])]
    np.save(folder / "keys.npy", keys)
    records = np.zeros(ACCESSES, [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], records["next"] = keys + 1, 1, 2**63 - 1
    order = np.argsort(keys, kind="stable")
    recurs = keys[order[1:]] == keys[order[:-1]]
    records["next"][order[:-1][recurs]] = order[1:][recurs] + 1
    records.tofile(folder / "trace.bin")


def peer_run(name, folder):
    import libcachesim as peer

    reader = peer.TraceReader(
        str(folder / "trace.bin"), peer.TraceType.ORACLE_GENERAL_TRACE, peer.ReaderInitParam(ignore_obj_size=True)
    )
    return lambda: getattr(peer, PEER_NAMES[name])(cache_size=CAPACITY, hashpower=20).process_trace(reader)[0]


def own_run(name, folder):
    from dataclasses import replace

    import pyarrow as pa

    from mrc.curves.reuse import ObjectReuse
    from mrc.policies import Setup
    from mrc.policies.spec import PolicySpec
    from mrc.replay.scoring import Rules
    from mrc.replay.single import Replay
    from mrc.trace import ObjectTrace, Provenance

    workload, _ = Rules().prepare(ObjectTrace.build(pa.table({"key": np.load(folder / "keys.npy")}), Provenance(), ""))
    if name == CURVE:
        return lambda: (
            1 - ObjectReuse(replace(workload.steps), False, None, slice(None), None).curve.hits_at(CAPACITY) / ACCESSES
        )
    setup, choice = Setup(workload, CAPACITY), PolicySpec.parse(name)
    return lambda: 1 - np.count_nonzero(Replay(setup, choice.create(setup)).run().hits) / ACCESSES


def time_one_side(side, name, folder):
    run, runs = (peer_run if side == "peer" else own_run)(name, Path(folder)), []
    for _ in range(2 if side == "peer" else REPEATS):
        start_s = time.process_time()
        miss_ratio = float(run())
        runs.append((time.process_time() - start_s, miss_ratio))
    print(json.dumps(min(runs)))


def main(names):
    print_machine()
    rows, speedups = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_trace(Path(folder))
        for name in names:
            own, peer = (measure([sys.executable, __file__, "--side", side, name, folder]) for side in ("own", "peer"))
            (own_s, own_ratio), (peer_s, peer_ratio) = (json.loads(run.output.splitlines()[-1]) for run in (own, peer))
            times = f"{own_s:.3f}", f"{peer_s:.2f}", f"{peer_s / own_s:.1f}"
            rows.append(
                [name, *times, f"{own_ratio:.4f} / {peer_ratio:.4f}", f"{own.peak_mib:.0f} / {peer.peak_mib:.0f}"]
            )
            speedups += [peer_s / own_s] * (name != CURVE)
    print_table(["", "mrc CPU s", "libCacheSim CPU s", "Times faster", "Miss ratios", "Process peak MiB"], rows)
    if speedups:
        print(f"Geometric mean over policies: {statistics.geometric_mean(speedups):.1f} times")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        time_one_side(*sys.argv[2:])
    else:
        main(sys.argv[1:] or PEER_NAMES)
