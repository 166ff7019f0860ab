"""Hits and p99 TTFT on the conversation trace, beside those that AISimulate gave for the same fleets.

Usage: python scripts/check_fleet.py [SHARED_FOLDER]
"""

import csv
import sys
from pathlib import Path

from measuring import SHARED_DATA, print_table

import mrc
from mrc.ingest import load

TIERS = {"pool": "pool=4096GiB", "1 TiB DRAM": "dram=1TiB", "SSD": "nvme=4TiB"}


def main(shared):
    trace, rows = load(shared / "data/mooncake/conversation_trace.jsonl"), []
    with (shared / "reference/fleet.csv").open() as file:
        for row in csv.DictReader(file):
            tiers = [flag for words, flag in TIERS.items() if words in row["storage"]]
            router = "kv-aware" if row["router"] == "KV router" else "round-robin"
            fleet = {"nodes": int(row["nodes"]), "router": router, "tier": tiers}
            result = mrc.simulate(trace, **fleet, block_size=64, write="write-through", tipping=False)
            hits = f"{100 * result.hit_ratio:.1f}", f"{100 * float(row['hit_ratio']):.1f}"
            p99s = f"{result.ttft_p99_s:.2f}", row["ttft_p99_s"]
            rows.append([row["nodes"], ",".join(tiers) or "none", router, *hits, *p99s])
    print_table(["Nodes", "Behind HBM", "Router", "Hits, %", "AISimulate", "p99 TTFT, s", "AISimulate"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else SHARED_DATA.parent)
