"""`hbm_kv_tokens` against the capacities that engines logged, and whether every measured fleet has room.

Usage: python scripts/check_room.py [DATA_FOLDER]

It exits 1 if a capacity that the constants were fitted to is missed by over 15%, or a measured fleet has no room.
"""

import statistics
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import measured
from measured import CATALOG, LLAMA_8B, LLAMA_70B_FP8, checkpoint, config_of, engine_of, gpu_of, read
from measuring import SHARED_DATA, print_table

from mrc.options.serving import NodeOptions
from mrc.pricing.node import Node

MOST_ERROR = 0.15
#: Model, GPU, GPUs, engine, memory share, logged tokens. These two are from vllm-project/vllm issue 21348.
FITTED = [
    ("Qwen/Qwen3-235B-A22B-FP8", "h100", 4, "vllm", None, 178_880),
    ("Qwen/Qwen3-235B-A22B-FP8", "h100", 4, "sglang", 0.93, 367_404),
]
#: Of each source, every run in tensor parallel whose model has a config here and only full attention.
HELD_OUT = {
    # config_explorer/empirical-vllm-memory-results.md at 2593348, which gives GiB for each GPU.
    "llm-d/llm-d-benchmark": [
        (LLAMA_8B, "h100", 1, "vllm", None, round(51.38 * 2**30 / 131_072)),
        (LLAMA_70B_FP8, "h100", 2, "vllm", None, round(32.0 * 2**30 / 163_840)),
        ("Qwen/Qwen3-0.6B", "h100", 1, "vllm", None, round(64.45 * 2**30 / 114_688)),
        ("Qwen/Qwen3-32B", "h100", 1, "vllm", None, round(4.45 * 2**30 / 262_144)),
    ],
    # accuracy/results/v0.19.0/logs at d3121e0. Runs that change only a dtype or the context length are left out.
    "llm-d-incubation/llm-d-planner": [
        (LLAMA_8B, "h100", 1, "vllm", 0.95, 476_016),
        (LLAMA_8B, "h100", 2, "vllm", 0.95, 1_044_688),
        (LLAMA_8B, "h100", 4, "vllm", 0.95, 2_209_792),
        (LLAMA_70B_FP8, "h100", 2, "vllm", 0.95, 244_304),
        (LLAMA_70B_FP8, "h100", 4, "vllm", 0.95, 708_992),
        ("mistralai/Mixtral-8x7B-v0.1", "h100", 2, "vllm", 0.95, 465_936),
        ("Qwen/Qwen3-8B", "h100", 1, "vllm", 0.95, 418_688),
        ("Qwen/Qwen3-30B-A3B", "h100", 1, "vllm", 0.95, 168_288),
        ("qwen2.5-72b", "h100", 2, "vllm", 0.95, 19_920),
    ],
    "A guide to DeepSeek R1 on SGLang, 2025-08": [("deepseek-ai/DeepSeek-R1", "b200", 8, "sglang", None, 980_344)],
}


@cache
def node_for(data, model, **options):
    """As `mrc cost` makes it. `model` is of the catalog, or a Hugging Face name. No source says that it used fp8 KV."""
    return Node.choose(CATALOG, NodeOptions(model=config_of(data, model), kv_dtype="bf16", **options))


def plain_runs(data):
    return [row for name in ("llmd_offload", "llmd_routing", "llmservingsim_runs") for row in read(data, name)]


def measured_capacities(data):
    return sorted(
        {
            (checkpoint(row)["model"], gpu_of(row), int(row["tp"]), engine_of(row), None, round(float(tokens)))
            for row in plain_runs(data)
            if (tokens := row.get("kv_tokens_per_replica") or row.get("kv_tokens"))
        }
    )


def print_errors(data, title, capacities):
    rows, errors = [], []
    for model, gpu, gpus, engine, share, logged in capacities:
        result = node_for(data, model, gpu=gpu, gpus=gpus, engine=engine, memory_share=share)
        errors.append(result.hbm_kv_tokens / logged - 1)
        figures = f"{logged:,}", f"{result.hbm_kv_tokens:,}", f"{errors[-1]:+.1%}"
        rows.append([model, f"{gpus} x {gpu}", engine, f"{result.room.memory_share:g}", *figures])
    print_table([title, "GPUs", "Engine", "Share", "Logged", "mrc", "Error"], rows)
    return errors


def measured_nodes(data):
    """Each row, with the GPUs and the attention ranks of each kind of replica in it."""
    tables = measured.aiconfigurator, measured.llmd_offload, measured.llmd_routing, measured.llmservingsim
    for run in (*(run for table in tables for run in table(data)), measured.deepseek_day(data, "decode", 1)):
        roles = [role for role in ("prefill_", "") if f"{role}gpus" in run.options]
        sizes = [(run.options[f"{role}gpus"], run.options.get(f"{role}attention_dp", 1)) for role in roles]
        yield from (
            ({"engine": run.options["engine"]} | row | {"precision": row["precision"].split()[0]}, sizes)
            for row in run.rows
        )


def print_fleets(data):
    """Under the row's engine, and under the default. Returns how many rows have no room."""
    counts, refused = Counter(), Counter()
    for row, sizes in measured_nodes(data):
        nodes = [checkpoint(row) | {"gpu": gpu_of(row), "gpus": gpus, "attention_dp": ranks} for gpus, ranks in sizes]
        results = [node_for(data, **node, engine=engine) for node in nodes for engine in (engine_of(row), None)]
        counts["rows"] += 1
        counts["raised"] += any(result.room.is_share_raised for result in results)
        if not all(result.hbm_kv_tokens for result in results):
            refused[row["model"], row["precision"], gpu_of(row), str(sizes)] += 1
    print(
        f"{counts['rows']:,} measured rows: {refused.total()} have no room, {counts['raised']} need a higher share.\n"
    )
    if refused:
        print_table(
            ["No room", "Precision", "GPU", "GPUs and ranks", "Rows"], [[*key, rows] for key, rows in refused.items()]
        )
    return refused.total()


def main(data):
    fitted = print_errors(data, "Fitted", [*measured_capacities(data), *FITTED])
    held_out = [error for name, rows in HELD_OUT.items() for error in print_errors(data, f"Held out: {name}", rows)]
    near = sum(abs(error) <= MOST_ERROR for error in held_out)
    median = statistics.median(map(abs, held_out))
    print(f"Held out: {near} of {len(held_out)} within {MOST_ERROR:.0%}, median absolute error {median:.1%}.")
    return int(print_fleets(data) > 0 or max(map(abs, fitted)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else SHARED_DATA))
