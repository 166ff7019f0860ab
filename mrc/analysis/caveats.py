"""What an analysis must say of its policies, and of a trace that shows too little."""

from mrc.analysis.over_time import WindowSums
from mrc.policies.spec import OPT, PolicySpec, describe_labels
from mrc.replay.capacities import Capacity, Scale
from mrc.replay.scoring import Rules, without_engine_checkpoints
from mrc.results import Row, ratio
from mrc.units import format_duration
from mrc.warnings import ResultWarning

_FEW_STEPS = 500
_WARMING_RISE = 0.02
_LONG_REUSE_SHARE = 0.25
_NO_SHARING = ResultWarning(
    "lengths-only",
    "The log has lengths but shows no sharing, so no hit rate can be known. Log prompts or block hashes, or model the "
    "sharing with `mrc synth --like`.",
)


def policy_rules(policies: list[PolicySpec]) -> Row:
    described: Row = {"labels": labels} if (labels := describe_labels(policies)) else {}
    for policy in policies:
        if policy.is_bound:
            described[OPT] = "offline; may bypass the newcomer; bounds the hits, not the dollars"
        elif policy.layers[0].name == "belady":
            described["belady"] = "offline; always admits"
        elif policy.is_engine:
            described["engines"] = "their own rules: the last prompt token is always computed"
    return described


def bound_warnings(
    policies: list[PolicySpec], rules: Rules, scale: Scale, sizes: list[Capacity]
) -> list[ResultWarning]:
    if not any(policy.is_bound for policy in policies):
        return []
    if rules.partial_block:
        text = "With --partial-block, opt is approximate: it counts a short block like a full one when choosing."
        return [ResultWarning("opt-is-approximate", text)]
    if scale.entry_bytes is None and any(size.in_bytes for size in sizes):
        text = "Sizes differ, so opt in bytes is a proven bound on hits (PFOO-L or tighter), not a schedule."
        return [ResultWarning("opt-is-a-bound", text)]
    return []


def checkpoint_warnings(policies: list[PolicySpec], rules: Row, sizes: list[Capacity]) -> list[ResultWarning]:
    """`rules` are the result's."""
    if "checkpoints" not in rules:
        return []
    found = []
    if any(policy.is_bound for policy in policies):
        text = "opt gives checkpoints no room, so it overstates what a better policy could gain."
        found.append(ResultWarning("opt-is-approximate", text))
    pooled = [policy.text for policy in policies if policy.has_pool and not rules["ttl_s"]]
    if pooled and any(size.is_count for size in sizes):
        text = (
            f"A count is of the engine's own blocks for {', '.join(pooled)}, so policies do not have the same bytes. "
            "To compare them, give sizes in bytes."
        )
        found.append(ResultWarning("counts-differ-in-bytes", text))
    inexact = [policy.text for policy in policies if policy.is_engine and policy.text not in pooled]
    return found + without_engine_checkpoints(inexact)


def ceiling_warnings(curves: list[Row], ceiling_hits: int, rules: Row) -> list[ResultWarning]:
    pooled = (row for row in curves if "engine_block_tokens" in row)
    above = {row["policy"]: None for row in pooled if row["hits"] > ceiling_hits or (row["gap_closed"] or 0) > 1}
    text = (
        f"The ceiling and opt are for mrc's checkpoints, in blocks of {rules.get('block_size', 1):,} tokens. "
        f"{', '.join(above)} keeps others, and hits more."
    )
    return [ResultWarning("engine-above-ceiling", text)] if above else []


def model_warnings(model: str | None, *, is_used: bool) -> list[ResultWarning]:
    text = "--model has no effect on an object trace, whose entries have their own sizes."
    return [] if model is None or is_used else [ResultWarning("model-unused", text)]


def with_no_sharing(warnings: list[ResultWarning]) -> list[ResultWarning]:
    """The log's reader may have said it already."""
    return warnings if any(warning.code == _NO_SHARING.code for warning in warnings) else [*warnings, _NO_SHARING]


def length_warnings(
    scored_steps: int, windows: WindowSums | None, duration_s: float | None = None, ttl_for_95_s: float | None = None
) -> list[ResultWarning]:
    found = []
    if scored_steps < _FEW_STEPS:
        text = f"The trace is too short to plan on: only {scored_steps:,} of its steps can be scored."
        found.append(ResultWarning("few-steps", text))
    elif duration_s and ttl_for_95_s is not None and ttl_for_95_s > _LONG_REUSE_SHARE * duration_s:
        text = (
            f"The trace is too short for its reuse times: it lasts {format_duration(duration_s)}, and 5% of reuses "
            f"take over {format_duration(ttl_for_95_s)}. It cuts off slower ones, so large caches are undervalued."
        )
        found.append(ResultWarning("short-for-reuse-times", text))
    if windows is not None:
        hits, totals, half = windows.unbounded, windows.totals, len(windows.totals) // 2
        overall, later = ratio(hits.sum(), totals.sum()), ratio(hits[half:].sum(), totals[half:].sum())
        if overall is not None and later is not None and later - overall > _WARMING_RISE:
            text = (
                f"The cache is still warming up: unbounded, it hits {later:.1%} in the second half and {overall:.1%} "
                "overall. Give a longer trace, or leave the start unscored with --warmup."
            )
            found.append(ResultWarning("still-warming", text))
    return found
