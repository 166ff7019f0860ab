"""The remedies of causes that lie in the prompts."""

from functools import partial

import numpy as np

from mrc.diagnosis.ablation import Ablation, Gain, Remedy
from mrc.diagnosis.breaks import suspect_fork
from mrc.diagnosis.prompts import ROLLOUT, VOLATILE, Fault, broken_prefix, volatile_text
from mrc.diagnosis.result import Evidence
from mrc.diagnosis.text import Log
from mrc.diagnosis.variant import Change, Variant, prompts_of
from mrc.fleet.work import prefill_weight
from mrc.trace import PrefixTrace, Trace
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.transform import group_codes, with_paths

#: Sharing the system prompt alone is advised if it gains this much of what sharing all does.
_NEARLY_ALL = 0.8


def find_in_log(ablation: Ablation, log: Log) -> None:
    if fault := volatile_text(log):
        mended = fault.mended
        _follow(ablation, fault, Change(rewrite=lambda _: mended))
    if log.is_isolated:
        _isolation(ablation, log)


def find_in_paths(ablation: Ablation) -> None:
    for kind in VOLATILE, ROLLOUT:
        ablation.check(kind)
        if kind not in ablation.findings and (fault := broken_prefix(prompts_of(ablation.now), kind)):
            _follow(ablation, fault, Change(rewrite=partial(_without_break, ablation.now, fault)))
    if VOLATILE not in ablation.findings:
        _suspected_fork(ablation)


def _follow(ablation: Ablation, fault: Fault, change: Change) -> None:
    message, remedy = fault.advice
    ablation.follow(fault.kind, message, [Remedy(remedy, change)], **fault.evidence)


def _without_break(found_in: Variant, fault: Fault, variant: Variant) -> Trace | None:
    own = fault if variant.simulator is found_in.simulator else broken_prefix(prompts_of(variant), fault.kind)
    return own.mended if own else None


def _isolation(ablation: Ablation, log: Log) -> None:
    def shared(variant: Variant) -> Trace:
        return log.without_isolation(fixes_spans=VOLATILE in variant.mended)

    def with_public_system_prompt(variant: Variant) -> Trace:
        apart, together = variant.simulator.workload.trace, shared(variant)
        assert isinstance(apart, PrefixTrace) and isinstance(together, PrefixTrace)
        # Salts are no column, but rows of different salts start in different chains.
        paths, owners = Entries.of(apart), np.zeros(len(apart), np.int64)
        owners[paths.rows[::-1]] = paths.chains[::-1]
        if column := variant.options.isolate:
            owners = first_seen_ids(owners, group_codes(apart, column))
        return with_paths(
            together, Entries.of(together).privatised(together.numbers("system_tokens", np.int64), owners)
        )

    now, is_in_options = ablation.now, not log.is_salted
    whole = Change({"isolate": None, "public_prefix": None}, shared, is_in_options)
    remedy = Remedy("Drop the isolation, where they may see each other's prompts.", whole)
    if now.simulator.workload.trace.has("system_tokens"):
        options = {"public_prefix": "system"} if now.options.isolate else {}
        partly = Change(options, with_public_system_prompt, is_in_options)
        if now.gain(partly) >= max(_NEARLY_ALL * now.gain(whole), ablation.least_tokens("isolation")):
            remedy = Remedy("Share the system prompt, and isolate only what follows it.", partly)
    message = "Tenants cannot share cache entries, so each computes the prefixes that they have in common."
    ablation.follow("isolation", message, [remedy], whole)


def _suspected_fork(ablation: Ablation) -> None:
    if not (fork := suspect_fork(prompts_of(ablation.now))):
        return
    depth, fan_out, behind_tokens = fork
    advice = (
        f"Nothing is shared beyond depth {depth:,}, where the prompts fan out {fan_out:,} ways. If a timestamp "
        "or nonce stands there, up to all that follows is lost; unrelated prompts would look the same.",
        "Diagnose the text log to find out.",
    )
    layout = ablation.first.run.layout
    saved_s = float(layout.params.timing.marginal_s(behind_tokens, 0, 0)) * prefill_weight(layout)
    evidence = Evidence(depth_tokens=depth, fan_out=fan_out, requests=fan_out, is_upper_bound=True)
    ablation.note(VOLATILE, Gain(behind_tokens, saved_s), advice, **evidence)
