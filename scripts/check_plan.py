"""Whether `mrc plan` finds the cheapest fleet, and whether the one that it recommends holds on fresh traffic.

Usage: python -m scripts.check_plan [optimum] [margin] [--seeds FIRST-LAST] [--processes N]

It exits 1 if the search is over 1% dearer than --exhaustive or than a narrower search, or if a recommended fleet
holds on fewer than 9 of 10 fresh seeds of its recipe.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import mrc
from mrc.cli import main as command_line
from scripts.measuring import print_table

#: Dense, MoE and hybrid. Each needs a few GPUs for this traffic, so that every fleet can be replayed.
MODELS = [
    [("llama-3.1-70b", "h100"), ("qwen3-32b", "a100")],
    [("qwen3-235b-a22b", "h200"), ("deepseek-v3", "b200")],
    [("gemma-3-27b", "a100"), ("qwen3.5-397b-a17b", "h200")],
]
#: Each recipe with its requests a second.
TRAFFIC = {"chat": {"chat": 8}, "agents": {"agent": 1.2}, "mix": {"chat": 3, "agent": 0.8}}
MARGIN_TRAFFIC = [*TRAFFIC.items(), ("rag", {"rag": 4}), ("bursty", {"bursty": 3})]
TOLERANCE, FRESH_SEEDS, LEAST_HELD = 0.01, 10, 9


def make_inputs(recipes, seed, duration_s, folder):
    for recipe, rate in recipes.items():
        mrc.synth(recipe, Path(folder, f"{recipe}.parquet"), seed=seed, rate=rate, duration=duration_s)
    return [f"{recipe}={Path(folder, f'{recipe}.parquet')}" for recipe in recipes]


def draw_case(seed, traffics):
    random = np.random.default_rng(seed)
    (model, gpu), (name, recipes) = MODELS[seed % 3][random.integers(2)], traffics[seed // 3 % len(traffics)]
    is_chat = set(recipes) <= {"chat", "bursty", "rag"}
    targets = {"ttft_p99": float(random.choice([1.5, 3, 6] if is_chat else [8, 15, 30]))}
    targets |= {"tpot_p99": float(random.choice([0.05, 0.1, 0.2]))} if random.random() < 0.5 else {}
    options = {"model": model, "gpu": gpu, "arrivals": str(random.choice(["logged", "think"]))}
    return name, recipes, targets, options | {"trust": False, "threads": 1}


def optimum_case(seed):
    """A row of the table, and whether the case passes."""
    name, recipes, targets, options = draw_case(seed, list(TRAFFIC.items()))
    with tempfile.TemporaryDirectory() as folder:
        inputs = make_inputs(recipes, seed, 900 / sum(recipes.values()), folder)
        options |= targets | {"warmup": "25%", "confidence": 0}
        found, whole = (mrc.plan(inputs, exhaustive=flag, **options) for flag in (False, True))
        best, optimum = found.best, whole.best
        narrowings = [{"nodes": optimum["nodes"], "gpus": optimum["gpus"]}, {"gpus": 8}, {"router": "sticky"}]
        narrowed = [mrc.plan(inputs, **options, **narrowing) for narrowing in [*narrowings, {"tier": "pool=0"}]]
    least = min((plan.best["usd_per_mtok"] for plan in narrowed if plan.meets_target), default=None)
    gap = best["usd_per_mtok"] / optimum["usd_per_mtok"] - 1 if whole.meets_target else 0
    narrowed_gap = max(0, best["usd_per_mtok"] / least - 1) if least else 0
    fleet = " ".join(optimum["simulate_args"]).split(" --model")[0] if whole.meets_target else "none"
    row = [seed, options["model"], name, *map(targets.get, ("ttft_p99", "tpot_p99")), fleet]
    row += [found.search["replays"], whole.search["replays"], f"{gap:.2%}", f"{narrowed_gap:.2%}"]
    return row, found.meets_target == whole.meets_target and max(gap, narrowed_gap) <= TOLERANCE


def holds(fleet, inputs, targets):
    """As `mrc simulate` says."""
    done = CliRunner().invoke(command_line, ["simulate", *inputs, *fleet["simulate_args"], "--no-tipping", "--json"])
    result = json.loads(done.stdout)
    return not result["overloaded"] and all(result[f"{key}_s"] <= limit_s for key, limit_s in targets.items())


def margin_case(seed):
    name, recipes, targets, options = draw_case(seed, MARGIN_TRAFFIC)
    duration_s, held = 4000 / sum(recipes.values()), np.zeros(2, int)
    with tempfile.TemporaryDirectory() as folder:
        plan = mrc.plan(make_inputs(recipes, seed, duration_s, folder), warmup="25%", **targets, **options)
        row = [seed, options["model"], name, *map(targets.get, ("ttft_p99", "tpot_p99"))]
        if not plan.recommended:
            return [*row, *["-"] * 4], True
        for fresh in range(1000 + FRESH_SEEDS * seed, 1000 + FRESH_SEEDS * (seed + 1)):
            inputs = make_inputs(recipes, fresh, duration_s, folder)
            held += [holds(fleet, inputs, targets) for fleet in (plan.best, plan.recommended)]
    margin = plan.margin
    row += [f"{margin['meeting_target']} of {margin['samples']}", f"{margin['share']:.0%}", *held]
    return row, held[1] >= LEAST_HELD or not margin["holds"]


CASE = ["Seed", "Model", "Traffic", "TTFT, s", "TPOT, s"]
CHECKS = {
    "optimum": (optimum_case, "0-29", ["Optimum", "Replays", "Exhaustive", "Dearer by", "Than narrowed"]),
    "margin": (margin_case, "0-14", ["Resamplings", "Margin", "Best held", "Recommended held"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", choices=[*CHECKS, []])
    parser.add_argument("--seeds")
    parser.add_argument("--processes", type=int)
    arguments, failed = parser.parse_args(), []

    def rows(name, results):
        for row, has_passed in results:
            failed.extend([f"{name} {row[0]}"] * (not has_passed))
            yield ["-" if cell is None else cell for cell in row]

    with ProcessPoolExecutor(arguments.processes) as pool:
        for name in arguments.checks or CHECKS:
            case, seeds, headings = CHECKS[name]
            first, last = map(int, (arguments.seeds or seeds).split("-"))
            print_table(CASE + headings, rows(name, pool.map(case, range(first, last + 1))))
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
