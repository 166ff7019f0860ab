"""The parts of a change in words, with what `mrc diagnose` can add on their causes."""

import numpy as np

from mrc.comparison.result import CACHE, MIX, REPORTED, SHARING, UNEXPLAINED, Finding
from mrc.comparison.sides import LogSide, Side
from mrc.comparison.split import Parts
from mrc.diagnosis.prompts import ROLLOUT, VOLATILE, Fault, broken_prefix, volatile_text
from mrc.diagnosis.reported import Reports
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload

#: In the hit ratio.
_NOTICED = 0.005


def describe_parts(parts: Parts, before: Side, after: Side, basis: str) -> list[Finding]:
    """The largest first. Their tokens and dollars are left to the caller."""
    has_prompts = before.has_prompts and after.has_prompts
    changes = {MIX: parts.mix, SHARING: parts.sharing, CACHE if has_prompts else UNEXPLAINED: parts.cache}
    found = []
    for kind, by_group in changes.items():
        if abs(change := float(by_group.sum())) < _NOTICED:
            continue
        finding = Finding(kind=kind, message="", remedy=None, change=change, tokens_lost=None, usd=None, since_s=None)
        finding["message"] = _message(kind, parts, by_group * np.sign(change), after.kind)
        if change < 0 and kind == UNEXPLAINED:
            finding["remedy"] = "Record the traffic with `mrc record`, and compare that."
        elif change < 0 and isinstance(before, LogSide) and isinstance(after, LogSide):
            _add_cause(finding, before, after, basis, _mean(parts.kept[0], parts.weights[0] * parts.shared[0]))
        found.append(finding)
    return sorted(found, key=lambda row: -abs(row["change"]))


def _mean(values: Array, weights: Array) -> float:
    return float(values @ weights / (weights.sum() or 1))


def _message(kind: str, parts: Parts, effects: Array, trace_kind: str) -> str:
    if kind == MIX:
        # A group moves the mean by how far it is from it.
        ratios = (parts.shared * parts.kept).mean(axis=0)
        moved = np.diff(parts.weights, axis=0)[0]
        effects = moved * (ratios - _mean(ratios, parts.weights.mean(axis=0))) * np.sign(parts.mix.sum())
        effects = np.where(moved > 0, effects, -np.inf)
    top = int(effects.argmax())
    name = " / ".join(label or "(none)" for label in parts.groups[top])
    where = f" Most of all in {name}: " if parts.groups[1:] else " "
    if kind == MIX:
        was, now = parts.weights[:, top]
        return f"The mix changed. {name} went from {was:.1%} of the traffic to {now:.1%}, and hits {ratios[top]:.1%}."
    was, now = (parts.shared if kind == SHARING else parts.kept)[:, top]
    direction = "less" if now < was else "more"
    sayings = {
        SHARING: (f"Prompts share {direction}.", f"they repeat {now:.1%} of their tokens, against {was:.1%}."),
        CACHE: (f"The cache hits {direction} of what is shared.", f"it hits {now:.1%} of that, against {was:.1%}."),
        UNEXPLAINED: ("The prompts or the cache changed.", f"hits went from {was:.1%} to {now:.1%}."),
    }
    if trace_kind == "object":
        sayings[SHARING] = f"Keys repeat {direction}.", f"{now:.1%} of accesses are repeats, against {was:.1%}."
    first, second = sayings[kind]
    return first + where + (second if parts.groups[1:] else second.capitalize())


def _add_cause(finding: Finding, before: LogSide, after: LogSide, basis: str, kept_before: float) -> None:
    if finding["kind"] == SHARING and after.kind == "prefix":
        finding["remedy"] = "Put what changes last in the prompt, and only append to earlier turns."
        if (fault := _fault_in(after)) and (fault.kind == ROLLOUT or not _fault_in(before)):
            finding["message"] += f" {fault.advice[0]}"
            finding["remedy"] = fault.advice[1]
    elif finding["kind"] == CACHE:
        finding["remedy"] = f"`mrc diagnose` on {after.name} says what would help."
        reports = Reports.of(after.simulator) if basis == REPORTED else None
        if reports and (gap := reports.gap(after.ceiling * kept_before, is_assumed=True)):
            finding["message"] += f" {gap.what_fits}"
            finding["remedy"], finding["since_s"] = gap.remedy, gap.since_s


def _fault_in(side: LogSide) -> Fault | None:
    if not isinstance(workload := side.workload, PrefixWorkload):
        return None
    return volatile_text(side.log) or broken_prefix(workload, VOLATILE) or broken_prefix(workload, ROLLOUT)
