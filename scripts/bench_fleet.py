"""The timed replay on the conversation trace: against AISimulate's results and its stated time, and a whole plan.

Usage: python scripts/bench_fleet.py [SHARED_FOLDER]

AISimulate is not run here. Its 14 CPU seconds for one configuration, on this kind of machine, is a stated baseline.
"""

import csv
import sys
import time
from pathlib import Path

from measuring import MRC, SHARED_DATA, measure, print_machine, print_table

from mrc.fleet.setup import FleetSetup
from mrc.ingest import load
from mrc.options.serving import FleetOptions
from mrc.trace.transform import scale

PEER_CPU_S, REPEATS = 14, 5
TIERS = {"pool": "pool=4096GiB", "1 TiB DRAM": "dram=1TiB", "SSD": "nvme=4TiB"}


def replayed(trace, **options):
    """The replay, and its least CPU time. Reading the trace and compiling are left out."""
    simulator = FleetSetup(FleetOptions(write="write-through", **options)).prepare(trace)
    times_s = []
    for _ in range(REPEATS):
        start_s = time.process_time()
        run = simulator.run(simulator.setup.system)
        times_s.append(time.process_time() - start_s)
    return run, min(times_s)


def main(shared):
    print_machine()
    path = shared / "data/mooncake/conversation_trace.jsonl"
    trace, accuracy, speeds = load(path), [], {512: [], 64: []}
    with (shared / "reference/fleet.csv").open() as file:
        for row in csv.DictReader(file):
            tiers = [flag for words, flag in TIERS.items() if words in row["storage"]]
            router = "kv-aware" if row["router"] == "KV router" else "round-robin"
            for block_tokens, times_s in speeds.items():
                run, cpu_s = replayed(
                    trace, nodes=int(row["nodes"]), router=router, tier=tiers, block_size=block_tokens
                )
                times_s.append(cpu_s)
            hits = f"{run.hits / run.total:.1%}", f"{float(row['hit_ratio']):.1%}"
            p99s = f"{run.latency_s(99):.2f}{' (overloaded)' * run.is_overloaded}", row["ttft_p99_s"]
            accuracy.append([row["nodes"], ", ".join(tiers) or "none", router, *hits, *p99s])
    print_table(["Nodes", "Behind HBM", "Router", "Hits", "AISimulate", "p99 s", "AISimulate"], accuracy)

    rows = [
        [
            f"One replay, blocks of {tokens}",
            f"{min(times_s):.3f} to {max(times_s):.3f}",
            f"{PEER_CPU_S / max(times_s):.0f} to {PEER_CPU_S / min(times_s):.0f} times faster",
        ]
        for tokens, times_s in speeds.items()
    ]
    once, once_s = replayed(trace, nodes=4, tier="dram=1TiB")
    _, grown_s = replayed(scale(trace, once.workload.lineage.conversations, 10, 0), nodes=40, tier="dram=1TiB")
    rows.append(["Ten times the conversations and nodes", f"{grown_s:.2f}", f"{grown_s / once_s:.1f} times one replay"])
    for name, flags in (("The search of `plan --ttft-p99 8s`", ["--no-trust"]), ("With all its checks", [])):
        cpu_s = measure([*MRC, "plan", path, "--ttft-p99", "8s", "--json", *flags], repeats=2).cpu_s
        rows.append([f"{name}, as a process", f"{cpu_s:.1f}", f"{cpu_s / PEER_CPU_S:.1f} runs of AISimulate"])
    print_table(["", "CPU s", "Ratio"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else SHARED_DATA.parent)
