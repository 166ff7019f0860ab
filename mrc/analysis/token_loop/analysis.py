"""The parts of an analysis that only a trace of weights has."""

from typing import Any

from mrc.analysis.token_loop.batching import describe_batching
from mrc.analysis.token_loop.offload import describe_offload
from mrc.catalog import Tier
from mrc.errors import MrcError
from mrc.options.analysis import OffloadOptions
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Runner
from mrc.replay.scoring import Rules
from mrc.replay.token_loop import TokenLoop
from mrc.results import Row
from mrc.units import format_bytes
from mrc.warnings import ResultWarning


def describe_weights(
    runner: Runner,
    loop: TokenLoop | None,
    rules: Rules,
    specs: list[PolicySpec],
    curves: list[Row],
    backing: Tier | None,
    options: OffloadOptions,
) -> dict[str, Any]:
    offload = None
    if loop and backing:
        offload = describe_offload(runner, loop, specs, backing, options.cpu_gb_s, options.target_tokens_per_s)
    if offload is None and options.part(OffloadOptions).given:
        raise MrcError(
            "--target-tokens-per-s and --cpu-gb-s need the expert routing of decode tokens through all layers of a "
            "model, and that model: give --model."
        )
    if loop is None:
        return {}
    # Batches are compared on the GPU's own cache, or else at the middle one of the sizes shown.
    by_text = {spec.text: spec for spec in specs if _needs_only_steps(spec)}
    sized = [row for row in curves if row["capacity_bytes"] and row["policy"] in by_text]
    if not (loop.is_expert.any() and sized):
        return {"offload": offload, "batching": []}
    capacities = sorted({row["capacity_bytes"] for row in sized})
    capacity_bytes = capacities[len(capacities) // 2]
    middle_rows = [row for row in sized if row["capacity_bytes"] == capacity_bytes]
    policy = max(middle_rows, key=lambda row: row["hits"])["policy"]
    if offload and offload["ways"] and offload["ways"][0]["policy"] in by_text:
        capacity_bytes, policy = offload["expert_budget_bytes"], offload["ways"][0]["policy"]
    trace = rules.with_object_sizes(loop.trace)
    return {"offload": offload, "batching": describe_batching(trace, by_text[policy], capacity_bytes, runner.seed)}


def offload_warnings(document: dict[str, Any]) -> list[str]:
    offload, used_bytes = document.get("offload"), document["trace"]["working_set_bytes"]
    if not (offload and offload["ways"] and used_bytes <= offload["expert_budget_bytes"]):
        return []
    text = (
        f"The trace uses only {format_bytes(used_bytes)} of experts, which all fit on the GPU, so every miss there is "
        "a first use. Give a longer trace, with more topics."
    )
    return [ResultWarning("all-experts-fit", text)]


def _needs_only_steps(spec: PolicySpec) -> bool:
    """Whether it runs online on a trace with no times and no warm-up."""
    return not spec.is_offline and not any(cls.traits.preload or cls.traits.needs_times for _, cls, _ in spec.layers)
