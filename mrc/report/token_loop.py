"""What reports add for traces of experts and decode-time KV."""

from typing import Any

from mrc.analysis.result import AnalysisResult
from mrc.report.formats import gigabytes, percent
from mrc.report.page import distinct, name_of
from mrc.report.tables import Column, PageTable
from mrc.results import Row
from mrc.units import format_bytes, format_number

PER_TOKEN_COLUMNS: list[Column] = [("GB/token", "miss_bytes_per_token", gigabytes)]
PER_TOKEN_COLUMNS += [("Link tokens/s", "link_tokens_per_s"), "tokens_per_s", "usd_per_mtok"]
GLOSSARY = (
    "GB/token is what crosses the link for each output token. Link tokens/s is the most that the link allows; "
    "Tokens/s adds the GPU's own time."
)


def has_tokens(trace: dict[str, Any]) -> bool:
    return bool(trace["kind"] == "object" and trace["output_tokens"] is not None)


def answers(result: AnalysisResult) -> list[str]:
    found = []
    has_lru = name_of("lru", result.rules.get("labels", {})) in distinct(result["curves"], "policy")
    if (token_bytes := result.trace.get("bytes_per_pass")) and has_lru:
        what = "token" if result.trace["decode_batch"] == 1 else f"batch of {result.trace['decode_batch']}"
        found.append(f"One {what} touches {format_bytes(token_bytes)}. Below that, LRU's hits fall off a cliff.")
    if offload := result.offload:
        found += [_budget(offload, result.assumptions), *_fastest(offload), *_target(offload)]
    return found


def _budget(offload: Row, assumptions: Row) -> str:
    gpus = f"{assumptions['gpus']} x {assumptions['gpu']}"
    taken = f"{format_bytes(offload['dense_bytes'])} of {'embeddings' if offload['streams_dense'] else 'dense weights'}"
    if offload["kv_bytes"]:
        context = f"{offload['batch']} x " * (offload["batch"] > 1) + f"{assumptions['context_tokens']:,}"
        taken += f" and {format_bytes(offload['kv_bytes'])} of KV for {context} tokens"
    usable, what = format_bytes(offload["usable_memory_bytes"]), "layers" if offload["streams_dense"] else "experts"
    budget_bytes, all_bytes = offload["expert_budget_bytes"], offload["all_experts_bytes"]
    if not budget_bytes:
        return (
            f"On {gpus}, {taken} fill the {usable} of usable memory. Lower --weight-bits or --context-tokens, or give "
            "--stream-dense."
        )
    left = f"On {gpus}, {taken} leave {format_bytes(budget_bytes)} of the usable {usable}"
    if budget_bytes >= all_bytes:
        speed = format_number(offload["unbounded_tokens_per_s"])
        return (
            f"{left}. All {format_bytes(all_bytes)} of {what} fit, so it needs no cache and decodes {speed} tokens/s."
        )
    return f"{left}, which holds {percent(budget_bytes / all_bytes)} of the {format_bytes(all_bytes)} of {what}."


def _way(row: Row) -> str:
    return f"a cache under {row['policy']}" if row["way"] == "cache" else f"{row['layers_on_gpu']} whole layers"


def _misses(row: Row) -> str:
    return "copied over the link" if row["misses"] == "link" else "computed on the CPU"


def _fastest(offload: Row) -> list[str]:
    if not offload["ways"]:
        return []
    best, speed = max(offload["ways"], key=lambda row: row["tokens_per_s"]), offload["unbounded_tokens_per_s"]
    return [
        f"Fastest there: {_way(best)} on the GPU and the rest {_misses(best)}, at "
        f"{format_number(best['tokens_per_s'])} tokens/s. With room for everything it would be {format_number(speed)}."
    ]


def _target(offload: Row) -> list[str]:
    if not (target := offload["target"]):
        return []
    wanted = f"{target['tokens_per_s']:g} tokens/s"
    if target["cache_bytes"] is None:
        most = format_number(offload["unbounded_tokens_per_s"])
        return [f"No amount of memory gives {wanted}: this GPU decodes {most} at most."]
    cache = f"a cache of {format_bytes(target['cache_bytes'])} under {target['policy']}"
    if target["policy"] is None:
        cache = "room for everything" if target["cache_bytes"] else "no cache"
    memory = format_number(target["gpu_memory_bytes"] / 1e9)
    return [f"{wanted} over the link needs {cache}, which takes {memory} GB of GPU memory in all."]


def tables(result: AnalysisResult) -> list[PageTable]:
    offload, batching, found = result.offload, result["batching"], []
    if offload and offload["ways"]:
        rows = [row | {"kept": _way(row), "rest": _misses(row)} for row in offload["ways"]]
        columns: list[Column] = [("On the GPU", "kept"), ("The rest is", "rest"), "hit_ratio"]
        columns += [("GB/token", "link_bytes_per_token", gigabytes), "tokens_per_s", ("$/Mtok", "usd_per_output_mtok")]
        title = f"Ways to decode in {format_bytes(offload['expert_budget_bytes'])}"
        found.append(PageTable.of(f"{title}, with a CPU that reads {offload['cpu_gb_s']:g} GB/s", rows, columns, 2))
    if batching:
        columns = [
            "batch",
            ("No cache, token by token", "ungrouped_uncached_bytes_per_token", gigabytes),
            ("No cache, grouped", "grouped_uncached_bytes_per_token", gigabytes),
            ("Cache, token by token", "ungrouped_bytes_per_token", gigabytes),
            ("Cache, grouped", "grouped_bytes_per_token", gigabytes),
        ]
        cache = f"{format_bytes(batching[0]['capacity_bytes'])} under {batching[0]['policy']}"
        found.append(PageTable.of(f"GB/token by batch size and grouping by expert ({cache})", batching, columns))
    return found
