"""What one more size costs in `mrc analyze`, against a run of libCacheSim, on 10M Zipf(1.0) accesses over 1M keys.

Usage: python scripts/bench_objects.py [POLICY...]      Needs the `bench` extra.

Each side runs as a whole process on one thread, with one size and with several near 100,000 objects. One more size
costs the difference in CPU time over the added sizes. In mrc that includes the baselines, LRU and `opt`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import MRC, measure, print_machine, print_table

ACCESSES, KEYS, REPEATS = 10_000_000, 1_000_000, 3
SIZES, PEER_SIZES = range(100_000, 110_001, 500), range(100_000, 110_001, 5000)
PEER_NAMES = {
    **{name: name.upper() for name in ("lru", "fifo", "lfu", "slru", "arc", "lirs", "s3fifo", "gdsf")},
    **{name: name.capitalize() for name in ("clock", "sieve", "random", "belady")},
    "2q": "TwoQ",
    "wtinylfu": "WTinyLFU",
}
PEER = """
import sys, libcachesim as peer
file, policy, *sizes = sys.argv[1:]
for size in sizes:
    reader = peer.TraceReader(file, peer.TraceType.ORACLE_GENERAL_TRACE, peer.ReaderInitParam(ignore_obj_size=True))
    print(getattr(peer, policy)(cache_size=int(size), hashpower=20).process_trace(reader)[0])
"""


def write_traces(folder):
    rng = np.random.default_rng(0)
    popularity = np.cumsum(1 / np.arange(1, KEYS + 1))
    keys = rng.permutation(KEYS)[np.searchsorted(popularity, rng.random(ACCESSES) * popularity[-1])]
    pq.write_table(pa.table({"key": keys}), folder / "trace.parquet")
    records = np.zeros(ACCESSES, [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], records["next"] = keys + 1, 1, 2**63 - 1
    order = np.argsort(keys, kind="stable")
    recurs = keys[order[1:]] == keys[order[:-1]]
    records["next"][order[:-1][recurs]] = order[1:][recurs] + 1
    records.tofile(folder / "trace.bin")


def compare(policy, folder):
    def run_mrc(sizes):
        options = ["--policy", policy, "--sizes", ",".join(map(str, sizes)), "--threads", 1, "--no-stream", "--json"]
        return measure([*MRC, "analyze", folder / "trace.parquet", *options])

    def run_peer(sizes):
        return measure([sys.executable, "-c", PEER, folder / "trace.bin", PEER_NAMES[policy], *sizes])

    # The sides take turns, so that a busy moment hits both. Keeping the least time also drops the run that compiles.
    rounds = [
        (run_mrc(SIZES[:1]), run_mrc(SIZES), run_peer(PEER_SIZES[:1]), run_peer(PEER_SIZES)) for _ in range(REPEATS)
    ]
    one, many, peer_one, peer_many = map(min, zip(*rounds, strict=True))
    size_s = (many.cpu_s - one.cpu_s) / (len(SIZES) - 1)
    peer_size_s = (peer_many.cpu_s - peer_one.cpu_s) / (len(PEER_SIZES) - 1)
    miss_ratios = json.loads(one.output)["curves"][0]["miss_ratio"], float(peer_one.output.split()[-1])
    return peer_size_s / size_s, [
        f"{size_s:.3f} / {peer_size_s:.2f}",
        f"{one.cpu_s:.2f} / {peer_one.cpu_s:.2f}",
        f"{one.peak_mib:.0f} / {peer_one.peak_mib:.0f}",
        " / ".join(f"{ratio:.4f}" for ratio in miss_ratios),
    ]


def main(policies):
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        write_traces(Path(folder))
        compared = {policy: compare(policy, Path(folder)) for policy in policies}
    print_table(
        ["mrc / libCacheSim", "Times faster", "One more size, CPU s", "First size, CPU s", "Peak MiB", "Miss ratio"],
        [[policy, f"{speedup:.1f}", *cells] for policy, (speedup, cells) in compared.items()],
    )


if __name__ == "__main__":
    main(sys.argv[1:] or PEER_NAMES)
