"""Whole `mrc` processes on the real prefix traces, against a ten-request trace and against kvcache-simulator.

Usage: python scripts/bench_prefix.py [DATA_FOLDER]      Needs the `bench` extra and a C++ compiler for the peer.

DATA_FOLDER holds mooncake/conversation_trace.jsonl and weka/traces-710.tar.zst.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from measuring import MRC, SHARED_DATA, measure, print_machine, print_table

SOURCE_TOKENS, BLOCK_TOKENS = 512, 16
BUDGETS_GIB = [2**power for power in range(14)]


def cut_into_small_blocks(source, target):
    per_id = SOURCE_TOKENS // BLOCK_TOKENS
    with source.open() as lines, target.open("w") as output:
        for request in map(json.loads, lines):
            blocks = range(-(-request["input_length"] // BLOCK_TOKENS))
            request["hash_ids"] = [request["hash_ids"][block // per_id] * per_id + block % per_id for block in blocks]
            print(json.dumps(request), file=output)


def row(name, run, against=None):
    return [name, f"{run.cpu_s:.2f}", f"{run.peak_mib:.0f}", f"{run.cpu_s / against.cpu_s:.2f}" if against else ""]


def weka_rows(data, folder):
    trace, tiny = folder / "weka.parquet", folder / "tiny.parquet"
    converted = measure([*MRC, "convert", data / "weka/traces-710.tar.zst", "-o", trace], repeats=2)
    measure([*MRC, "synth", "chat", "--requests", 10, "-o", tiny])
    command = [*MRC, "analyze", "--policy", "lru", "--json"]
    small, large = (measure([*command, path], repeats=6) for path in (tiny, trace))
    os.environ["MRC_CACHE_DIR"] = str(folder / "kernels")
    first = measure([*command, tiny])
    del os.environ["MRC_CACHE_DIR"]
    return [
        row("LRU curve of ten requests", small),
        row("LRU curve of the WEKA set from Parquet", large, small),
        row("Ten requests, on the first run after install", first, small),
        row("Converting the WEKA archive", converted),
    ]


def peer_rows(data, folder):
    trace = folder / "small-blocks.jsonl"
    cut_into_small_blocks(data / "mooncake/conversation_trace.jsonl", trace)
    # These flags are the peer's counting rules.
    sizes = ",".join(f"{budget}GiB" for budget in BUDGETS_GIB)
    flags = ["--policy", "lru,opt", "--partial-block", "--warmup", "50%", "--sizes", sizes, "--json"]
    own = measure([*MRC, "analyze", trace, *flags], repeats=4)
    command = [sys.executable, "-m", "kvcache_sim", "run", "--trace", trace, "--model", "llama-3.1-70b"]
    command += [
        "--block-size",
        BLOCK_TOKENS,
        "--policies",
        "lru,optimal",
        "--budgets-gib",
        ",".join(map(str, BUDGETS_GIB)),
    ]
    # Its first run compiles its core.
    measure([*command, "--max-records", 100])
    peer = measure(command)
    return [row("`lru,opt` at 14 sizes, 9M blocks of JSONL", own), row("The same in kvcache-simulator", peer, own)]


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(sys.argv[1]) if sys.argv[1:] else SHARED_DATA, Path(scratch)
        print_table(["", "CPU s", "Peak MiB", "Ratio"], weka_rows(*folders) + peer_rows(*folders))
