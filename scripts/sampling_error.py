"""How far `mrc analyze --sample` is from the exact hit ratio, and how well it says so itself.

python scripts/sampling_error.py [--seeds 10] [--policy lru] [PRESET:ROWS:RATE ...]

Errors are in points of hit ratio: the mean absolute error over the sizes, at the median of the seeds. The sizes are 5,
10, ... 100% of the working set, and apart from those, small ones that double from 1/8192 of it to 1/32.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from measuring import print_table

import mrc

CASES = ["zipf:10000000:1%", "agent:1000000:10%", "chat:1000000:10%", "agent:1000000:1%"]
LARGE_SHARES, SMALL_SHARES = np.arange(1, 21) / 20, 2.0 ** np.arange(-13, -4)


def measure(trace, rate, policy, seeds):
    whole = mrc.analyze(trace, policy="lru", sizes="100%")["curves"][0]
    unit = "B" if whole["capacity_unit"] == "bytes" else ""
    sizes = [f"{int(share * whole['capacity'])}{unit}" for share in (*LARGE_SHARES, *SMALL_SHARES)]
    exact = mrc.analyze(trace, policy=policy, sizes=sizes, threads=1).curves["hit_ratio"].to_numpy()
    results = [
        mrc.analyze(trace, policy=policy, sizes=sizes, sample=rate, seed=seed, threads=1) for seed in range(seeds)
    ]
    errors = 100 * np.abs([result.curves["hit_ratio"].to_numpy() - exact for result in results])
    stated = 100 * np.array([result.curves["hit_ratio_error"].to_numpy() for result in results])
    cells = []
    for columns in (slice(len(LARGE_SHARES)), slice(len(LARGE_SHARES), None)):
        cells += [f"{np.median(values[:, columns].mean(axis=1)):.2f}" for values in (errors, stated)]
    overlaps = [result["method"].get("overlapping_conversations") for result in results]
    return [*cells, f"{np.mean(errors <= 2 * stated):.0%}", "" if None in overlaps else f"{np.median(overlaps):.1f}"]


def rows(cases, policy, seeds, folder):
    for preset, count, rate in (case.split(":") for case in cases):
        trace = folder / f"{preset}-{count}.parquet"
        if not trace.exists():
            mrc.synth(preset, output=trace, requests=int(count))
        yield [f"`{preset}`, {int(count):,}", policy, rate, *measure(trace, rate, policy, seeds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--policy", default="lru")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--folder", type=Path, help="Keep the traces here, and use those that are there.")
    given = parser.parse_args()
    headings = ["Trace", "Policy", "Sample", "Error", "ModelOverrides", "Error, small sizes", "ModelOverrides"]
    with tempfile.TemporaryDirectory() as scratch:
        found = rows(given.cases, given.policy, given.seeds, given.folder or Path(scratch))
        print_table([*headings, "Within twice the stated", "Overlapping"], found)


if __name__ == "__main__":
    main()
