"""Print the hit rate, effective latency and prefetch traffic of each stage in reports/decode-ablation.toml."""

import argparse
import tomllib
from pathlib import Path

import mrc
from mrc.generators.sources import presets
from mrc.ingest import load
from mrc.report.page import gigabytes

SPEC = Path(__file__).resolve().parent.parent / "reports" / "decode-ablation.toml"
HEADINGS = "Policy", "HBM hits", "Step", "Effective latency", "Fetched GB/token", "Of it prefetched", "Tokens/s"


def open_trace(name: str, folder: Path):
    if name in presets():
        return mrc.synth(name)
    return mrc.synth(folder / name) if name.endswith(".toml") else load(folder / name)


def size_where_lru_hits(trace, share: float, options: dict) -> str:
    """The least share of the working set, to a thousandth of a percent."""
    sizes = [f"{thousandths / 1000}%" for thousandths in range(1, 100_001)]
    low, high = 0, len(sizes) - 1
    while low < high:
        middle = (low + high) // 2
        reached = mrc.analyze(trace, policy="lru", sizes=sizes[middle], **options)["curves"][0]["hit_ratio"] >= share
        low, high = (low, middle) if reached else (middle + 1, high)
    return sizes[low]


def stage(trace, policy: str, size: str, system: str, options: dict) -> tuple[float, list[str]]:
    """`opt` is a bound on the hits of the top tier, so it has no place in the tiers below."""
    if policy == "opt":
        row = mrc.analyze(trace, policy=policy, sizes=size, **options)["curves"][0]
        return row["hit_ratio"], ["", gigabytes(row["miss_bytes_per_token"]), "", ""]
    result = mrc.simulate(trace, system=system, tier=[f"hbm={size},policy={policy}"], **options)
    fetched_bytes = result["miss_bytes_per_token"]
    demanded_bytes = result["misses"]["bytes"] / (result["throughput"]["decode_tokens_per_s"] * result["duration_s"])
    return result["tiers"][0]["hit_ratio"], [
        f"{result['effective_latency_ns']:,.1f} ns",
        gigabytes(fetched_bytes),
        gigabytes(round(fetched_bytes - demanded_bytes)),
        f"{result['throughput']['decode_tokens_per_s']:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", nargs="?", type=Path, default=SPEC)
    parser.add_argument("--lru-hits", type=float, metavar="PERCENT", help="run each trace only where LRU hits this")
    arguments = parser.parse_args()
    spec = tomllib.loads(arguments.spec.read_text(encoding="utf-8"))
    options = spec.get("options", {})
    for name in spec["traces"]:
        trace = open_trace(name, arguments.spec.parent)
        sizes = [size_where_lru_hits(trace, arguments.lru_hits / 100, options)] if arguments.lru_hits else spec["sizes"]
        for system, size in ((system, size) for system in spec["systems"] for size in sizes):
            print(f"\n{name} on {system}, with {size} in HBM\n\n| {' | '.join(HEADINGS)} |\n|---|{'--:|' * 6}")
            before = None
            for policy in spec["policies"]:
                hit_ratio, cells = stage(trace, policy, size, system, options)
                step = "" if before is None or policy == "opt" else f"{100 * (hit_ratio - before):+.1f}"
                print(f"| `{policy}` | {hit_ratio:.1%} | {step} | {' | '.join(cells)} |", flush=True)
                before = hit_ratio


if __name__ == "__main__":
    main()
