"""How close recipes fitted to real traces come to them.

python scripts/fit_accuracy.py [--data ../shared/data] [mooncake weka ragpulse]

Each trace is fitted once. Its recipe is read back from TOML and generated with five seeds that the fit never uses, and
`mrc.analyze` measures both sides. Exits 1 if a limit is broken.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mrc
from mrc.ingest import load

SEEDS = range(1, 6)
TTLS = ("1m", "5m", "30m")
TTL_LIMIT_POINTS = 5
TEBIBYTES = tuple(f"{2.0**power}TiB" for power in range(-2, 5))


class Case(NamedTuple):
    path: str
    sizes: tuple[str, ...]
    limit_points: float


CASES = {
    "mooncake": Case("mooncake/conversation_trace.jsonl", TEBIBYTES, 3),
    "weka": Case("weka/traces-710.tar.zst", TEBIBYTES, 5),
    "ragpulse": Case("ragpulse/0_trace.jsonl", ("1%", "3%", "10%", "30%"), 3),
}


class Accuracy(NamedTuple):
    """Medians over the seeds of absolute errors, in points of hit ratio."""

    lru_points: float
    ttl_points: list[float]
    numbers: int
    fit_cpu_s: float


def hit_points(trace: Any, capacities: list[int]) -> list[float]:
    rows = mrc.analyze(trace, policy="lru", sizes=capacities)["curves"]
    rows += [mrc.analyze(trace, policy="lru", sizes="100%", ttl=ttl)["curves"][0] for ttl in TTLS]
    return [100 * row["hits"] / row["total"] for row in rows]


def count_numbers(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(count_numbers, value.values() if isinstance(value, dict) else value))
    return int(str(value)[0].isdigit())


def measure(case: Case, data: Path) -> Accuracy:
    real = load(data / case.path)
    # Shares are of the real working set, so that both sides are measured at the same sizes.
    capacities = [row["capacity"] for row in mrc.analyze(real, policy="lru", sizes=case.sizes)["curves"]]
    with tempfile.TemporaryDirectory() as folder:
        recipe, started_s = Path(folder, "fitted.toml"), time.process_time()
        written = mrc.synth(like=real, output=recipe)
        fit_cpu_s = time.process_time() - started_s
        generated = [hit_points(mrc.synth(recipe, seed=seed), capacities) for seed in SEEDS]
    by_size, by_ttl = np.hsplit(np.abs(np.subtract(generated, hit_points(real, capacities))), [len(capacities)])
    lru_points = float(np.median(by_size.mean(axis=1)))
    return Accuracy(lru_points, np.median(by_ttl, axis=0).tolist(), count_numbers(written.recipe), fit_cpu_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data")
    arguments = parser.parse_args()
    print(f"| Trace | LRU, mean over sizes | Limit | TTL {' / '.join(TTLS)} | Numbers in the recipe | Fit, CPU s |")
    print("|---|---|---|---|---|---|")
    is_broken = False
    for name in arguments.names:
        case = CASES[name]
        found = measure(case, arguments.data)
        is_broken |= found.lru_points > case.limit_points or max(found.ttl_points) > TTL_LIMIT_POINTS
        ttls = " / ".join(f"{points:.1f}" for points in found.ttl_points)
        cells = [name, f"{found.lru_points:.1f}", case.limit_points, ttls, found.numbers, f"{found.fit_cpu_s:.0f}"]
        print(f"| {' | '.join(map(str, cells))} |")
    return int(is_broken)


if __name__ == "__main__":
    sys.exit(main())
