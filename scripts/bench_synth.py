"""What generating a trace costs, against its LRU analysis in the same run.

python scripts/bench_synth.py [--preset chat] [--requests 10000000]

Each figure is one whole process, from start to exit, with its kernels already compiled. Exits 1 if writing the trace
takes 2 GiB, or more than 5 times the time of `mrc analyze --policy lru` on it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
MOST_GIB, MOST_TIMES_ANALYSIS = 2, 5


class Usage(NamedTuple):
    cpu_s: float
    wall_s: float
    peak_gib: float


def run_python(*arguments: object) -> Usage:
    started_s = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    child = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    messages = child.stderr.read()
    _, status, used = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{messages}")
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(used.ru_utime + used.ru_stime, time.perf_counter() - started_s, peak_bytes / 2**30)


def measure(preset: str, requests: int, trace: Path) -> dict[str, Usage]:
    return {
        "mrc synth, to Parquet": run_python("-m", "mrc", "synth", preset, "--requests", requests, "-o", trace),
        "mrc.synth(), in memory": run_python("-c", f"import mrc; mrc.synth({preset!r}, requests={requests})"),
        "mrc analyze --policy lru": run_python("-m", "mrc", "analyze", trace, "--policy", "lru", "--json"),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="chat")
    parser.add_argument("--requests", type=int, default=10_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.parquet")
        measure(arguments.preset, 1000, trace)
        usages = measure(arguments.preset, arguments.requests, trace)
    written, _, analysis = usages.values()
    print(f"| {arguments.requests:,} {arguments.preset} requests | CPU s | Wall s | Peak GiB | CPU against analysis |")
    print("|---|---|---|---|---|")
    for name, (cpu_s, wall_s, peak_gib) in usages.items():
        print(f"| `{name}` | {cpu_s:.1f} | {wall_s:.1f} | {peak_gib:.2f} | {cpu_s / analysis.cpu_s:.2f} |")
    return int(written.peak_gib >= MOST_GIB or written.cpu_s > MOST_TIMES_ANALYSIS * analysis.cpu_s)


if __name__ == "__main__":
    sys.exit(main())
