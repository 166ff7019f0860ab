"""The CPU time of `mrc plan`: beside an earlier commit's in the same run, and for a day beside its busiest hour.

Usage: python scripts/bench_plan.py [--commit HASH] [--shared FOLDER]

Run it in a git clone. It takes about ten minutes.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
from bench_fleet import FIRST_RELEASE, ROOT, Version, check_out
from measuring import MRC, SHARED_DATA, print_machine, print_table

MIXED = "--model deepseek-v3 --gpu b200 --warmup 10m --ttft-p99 10s --purchase dram=9 --no-trust"
FIRST_CHOICES = "--vary nodes,dram,nvme,pool,router,write,policy,ttl --write write-through,write-back,selective"
FIRST_CHOICES += " --policy lru,arc"
CASES = {
    "The same choices, without a margin": f"{FIRST_CHOICES} --confidence 0",
    "The same choices, and the recommended fleet": FIRST_CHOICES,
    "All layouts, without a margin": "--confidence 0",
    "All layouts, and the recommended fleet": "",
}
DAY = ["agent", "--duration", "1d", "--set", 'arrivals.daily={swing=0.7,peak="14h"}', "--set", "arrivals.rate=0.0095"]
DAY_TARGETS = "--ttft-p99 20s --tpot-p99 100ms"


def planned(version, trace, flags, repeats):
    """Its CPU seconds, and the cells that describe it."""
    done = version.run([*MRC, "plan", trace, *flags.split(), "--json"], repeats)
    plan = json.loads(done.output)
    return done.cpu_s, [plan["search"]["replays"], f"${plan['best']['usd_per_month']:,.0f}", f"{done.cpu_s:.1f}"]


def mixed_trace(version, shared, folder, name):
    """Each version converts its own, as only later ones keep think times."""
    agents, mixed = folder / f"agents-{name}.parquet", folder / f"mixed-{name}.parquet"
    weka = shared / "data/weka/traces-710.tar.zst"
    version.run([*MRC, "convert", weka, "--concurrency", 64, "--end", "1h", "-o", agents])
    version.run([*MRC, "convert", agents, shared / "data/mooncake/conversation_trace.jsonl", "-o", mixed])
    return mixed


def busiest_hour_s(trace):
    table = pyarrow.parquet.read_table(trace)
    time_s, tokens = (table[name].to_numpy() for name in ("time_s", "input_tokens"))
    return 3600 * int(np.bincount((time_s // 3600).astype(int), tokens).argmax())


def main(arguments, folder):
    print_machine()
    check_out(arguments.commit, folder)
    now, before = Version(ROOT, folder / "kernels-now", {}), Version(folder, folder / "kernels", {})
    shared, headings = arguments.shared.resolve(), ["", "Replays", "Cheapest, a month", "CPU s", "Ratio"]
    # Of two runs, the first may compile.
    before_s, cells = planned(before, mixed_trace(before, shared, folder, "before"), MIXED, 2)
    rows, trace = [[arguments.commit, *cells, "1"]], mixed_trace(now, shared, folder, "now")
    for name, flags in CASES.items():
        cpu_s, cells = planned(now, trace, f"{MIXED} {flags}", 2)
        rows.append([name, *cells, f"{cpu_s / before_s:.2f}"])
    print_table(headings, rows)

    day, hour, rows = folder / "day.parquet", folder / "hour.parquet", []
    now.run([*MRC, "synth", *DAY, "-o", day])
    start_s = busiest_hour_s(day)
    now.run([*MRC, "convert", day, "--start", f"{start_s}s", "--end", f"{start_s + 3600}s", "-o", hour])
    for name, flags in ("without checks", f"{DAY_TARGETS} --no-trust"), ("with checks", DAY_TARGETS):
        (hour_s, of_hour), (day_s, of_day) = planned(now, hour, flags, 2), planned(now, day, flags, 1)
        rows += [[f"The busiest hour, {name}", *of_hour, "1"], [f"The day, {name}", *of_day, f"{day_s / hour_s:.1f}"]]
    print_table(headings, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--shared", type=Path, default=SHARED_DATA.parent)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
