"""The parts of an analysis that only a trace of weights has."""

from mrc.analysis.result import AnalysisResult
from mrc.analysis.setup import PreparedTrace
from mrc.analysis.token_loop.batching import describe_batching
from mrc.analysis.token_loop.offload import describe_offload
from mrc.errors import MrcError
from mrc.options.analysis import OffloadOptions
from mrc.policies.spec import PolicySpec
from mrc.results import Row
from mrc.units import format_bytes
from mrc.warnings import ResultWarning


def with_weights(result: AnalysisResult, prepared: PreparedTrace) -> AnalysisResult:
    offload, warnings, used_bytes = describe_offload(prepared), result.warnings, result.trace["working_set_bytes"]
    if offload is None and prepared.setup.options.part(OffloadOptions).given:
        raise MrcError(
            "--target-tokens-per-s and --cpu-gb-s need the expert routing of decode tokens through all layers of a "
            "model, and that model: give --model."
        )
    if offload and offload["ways"] and used_bytes <= offload["expert_budget_bytes"]:
        text = (
            f"The trace uses only {format_bytes(used_bytes)} of experts, which all fit on the GPU, so every miss there "
            "is a first use. Give a longer trace, with more topics."
        )
        warnings = [*prepared.warnings, ResultWarning("all-experts-fit", text), *warnings[len(prepared.warnings) :]]
    return result.changed(offload=offload, batching=_batching(prepared, result["curves"], offload), warnings=warnings)


def _batching(prepared: PreparedTrace, curves: list[Row], offload: Row | None) -> list[Row]:
    """Batches are compared on the GPU's own cache, or else at the middle one of the sizes shown."""
    setup, loop = prepared.setup, prepared.loop
    by_text = {policy.text: policy for policy in setup.policies if _needs_only_steps(policy)}
    sized = [row for row in curves if row["capacity_bytes"] and row["policy"] in by_text]
    if not (loop and loop.is_expert.any() and sized):
        return []
    capacities = sorted({row["capacity_bytes"] for row in sized})
    capacity_bytes = capacities[len(capacities) // 2]
    middle_rows = [row for row in sized if row["capacity_bytes"] == capacity_bytes]
    policy = max(middle_rows, key=lambda row: row["hits"])["policy"]
    if offload and offload["ways"] and offload["ways"][0]["policy"] in by_text:
        capacity_bytes, policy = offload["expert_budget_bytes"], offload["ways"][0]["policy"]
    trace = setup.rules.with_object_sizes(loop.trace)
    return describe_batching(trace, by_text[policy], capacity_bytes, setup.options.seed)


def _needs_only_steps(spec: PolicySpec) -> bool:
    """Whether it runs online on a trace with no times and no warm-up."""
    return not spec.is_offline and not any(cls.traits.preload or cls.traits.needs_times for _, cls, _ in spec.layers)
