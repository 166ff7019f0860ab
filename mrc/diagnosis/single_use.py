"""`one-hit-wonders`: state that is never used again pushes out state that is."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mrc.diagnosis.ablation import Ablation, Remedy
from mrc.diagnosis.variant import Change, Variant, prompts_of
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, Workload
from mrc.trace import Trace
from mrc.trace.columns import with_column
from mrc.trace.entries import Entries

ONE_HIT_WONDERS = "one-hit-wonders"
#: A class or tenant is advised to bypass the caches if this share of its rows, of at least so many, are used once.
_MOSTLY_SINGLE, _LEAST_ROWS, _NAMED = 0.9, 20, 5
_SECOND_SIGHT = "lru+second-sight", "Admit an entry only at its second miss"
_POLICIES = {
    "prefix": [("segmented", "Protect entries that have hit"), _SECOND_SIGHT],
    "object": [("s3fifo", "Hold new entries on probation"), _SECOND_SIGHT],
}


def find_one_hit_wonders(ablation: Ablation) -> None:
    """An oracle that knows which rows those are says whether any remedy is worth a replay."""
    workload = ablation.now.simulator.workload
    is_single = _is_single(workload)
    oracle = _bypassing(ablation.now, is_single) if workload.kind == "object" else Change(rewrite=_without_singles)
    if (possible := ablation.now.gain(oracle)) < ablation.least_tokens(ONE_HIT_WONDERS):
        ablation.check(ONE_HIT_WONDERS, 0, max(0, possible))
        return
    rows = "accesses" if isinstance(workload, ObjectWorkload) else "requests"
    message = f"{is_single.mean():.0%} of {rows} bring state that is never used again, and it pushes out state that is."
    ablation.follow(ONE_HIT_WONDERS, message, _remedies(ablation.now, is_single), oracle)


def _is_single(workload: Workload) -> Array:
    """Keys with one use, or requests of which nothing new is ever used again."""
    if isinstance(workload, ObjectWorkload):
        return np.asarray(np.bincount(workload.steps.keys)[workload.steps.keys] == 1)
    runs, known = workload.runs, workload.lineage.known_blocks
    is_single = np.asarray(workload.lineage.turns == 0)
    is_single[runs.previous_step[runs.depth + runs.length > known[runs.previous_step]]] = False
    return is_single


def _without_singles(variant: Variant) -> Trace:
    """Such a request ends where its known blocks do."""
    workload = prompts_of(variant)
    trace, known_tokens = workload.trace, workload.lineage.known_blocks.astype(np.int64) * workload.steps.block_tokens
    kept_tokens = np.where(_is_single(workload), known_tokens, 2**62)
    table = with_column(trace.table, "path", Entries.of(trace).head(kept_tokens).column(len(trace)))
    return replace(
        trace, table=with_column(table, "input_tokens", np.minimum(workload.steps.input_tokens, kept_tokens))
    )


def _bypassing(variant: Variant, is_marked: Array) -> Change:
    def marked(changed: Variant) -> Trace:
        trace = changed.simulator.workload.trace
        is_cacheable = trace.numbers("cacheable", np.bool_, True) & ~is_marked
        return replace(trace, table=with_column(trace.table, "cacheable", is_cacheable))

    policies = {tier.name: tier.policy or variant.system.policy for tier in variant.system.tiers}
    return Change({"tier": [f"{name},policy={policy}+bypass" for name, policy in policies.items()]}, marked)


def _remedies(variant: Variant, is_single: Array) -> Iterator[Remedy]:
    """None of them knows the future."""
    trace = variant.simulator.workload.trace
    for column in filter(trace.has, ("class", "tenant")):
        codes, names = trace.labels(column)
        counts = np.bincount(codes)
        is_chosen = (counts >= _LEAST_ROWS) & (np.bincount(codes, is_single) >= _MOSTLY_SINGLE * counts)
        if 0 < np.count_nonzero(is_chosen) <= min(_NAMED, len(names) - 1):
            chosen = ", ".join(names[code] or "(none)" for code in np.flatnonzero(is_chosen))
            text = f"Cache nothing for the {column} {chosen} (cacheable = false, with +bypass in the policy)."
            yield Remedy(text, _bypassing(variant, is_chosen[codes]))
    if len([tier for tier in variant.run.layout.tiers if tier.capacity]) > 1:
        yield Remedy("Offload only what has hit before (--write selective).", Change({"write": "selective"}))
    for policy, action in _POLICIES[trace.kind]:
        yield Remedy(f"{action} (--policy {policy}).", Change({"policy": policy}))
