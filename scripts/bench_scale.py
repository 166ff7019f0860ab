"""The CPU time and peak memory of `mrc analyze --policy lru` on traces past memory.

python scripts/bench_scale.py [--folder DIR] [PRESET:ROWS[:stream|:RATE] ...]

Each figure is one whole process, from start to exit, with its kernels already compiled. A rate is for --sample.
The default cases write 7 GB of traces. Exits 1 if a prefix trace takes 8 GiB or an object trace 4 GiB.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measuring import MRC, measure, print_machine, print_table

CASES = ["agent:3000000", "agent:3000000:stream", "agent:30000000", "zipf:500000000"]
MOST_GIB = {"prefix": 8, "object": 4}
ACCESSES_PER_KEY, FEW_ROWS = 50, 300_000


def written(preset, rows, folder):
    trace = folder / f"{preset}-{rows}.parquet"
    if not trace.exists():
        # The preset's 100,000 keys would make a long trace easy.
        settings = ["--set", f"keys={rows // ACCESSES_PER_KEY}"] if preset == "zipf" else []
        measure([*MRC, "synth", preset, "--requests", rows, *settings, "-o", trace])
    return trace


def run(case, folder):
    preset, rows, *how = case.split(":")
    rate = [word for word in how if word != "stream"]
    command, flags = [*MRC, "analyze", "--policy", "lru", "--json"], ["--sample", *rate] if rate else ["--stream"]
    measure([*command, written(preset, FEW_ROWS, folder), *flags])
    cpu_s, peak_mib, output = measure([*command, written(preset, int(rows), folder), *(flags if how else [])])
    result = json.loads(output)
    trace, method = result["trace"], result["method"]
    held = (
        f"{method['chains']:,} chains"
        if "chains" in method
        else f"{trace['working_set']:,} {trace['working_set_unit']}"
    )
    tokens = f"{trace['input_tokens'] / 1e9:,.0f} G" if trace["input_tokens"] else ""
    cells = [f"`{preset}`", f"{int(rows):,}", tokens, held, " ".join([method["name"], *rate])]
    return [*cells, f"{cpu_s:.1f}", f"{peak_mib / 1024:.2f}"], peak_mib / 1024 < MOST_GIB[trace["kind"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--folder", type=Path, help="Keep the traces here, and use those that are there.")
    given = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        rows, fit = zip(*(run(case, given.folder or Path(scratch)) for case in given.cases), strict=True)
    print_table(["Trace", "Rows", "Input tokens", "Distinct", "Method", "CPU s", "Peak GiB"], rows)
    sys.exit(not all(fit))


if __name__ == "__main__":
    main()
