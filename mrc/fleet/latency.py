"""How well a replay served: percentiles, classes, budgets, and the course of it all over time."""

from collections.abc import Iterable

import numpy as np

from mrc.catalog.system import RECOMPUTE, System
from mrc.errors import MrcError, unknown_name
from mrc.fleet.rows import BudgetRow, ClassRow, GroupRow, WindowRow
from mrc.fleet.simulation import SimulationRun, percentile
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.results import ratio

_WINDOWS, _STEPS_PER_WINDOW = 48, 20
_PERCENTS = 50, 90, 99


def tpots_s(run: SimulationRun) -> Array:
    """Per scored step, the mean time of a reply's tokens after the first. NaN where there are none, or no times."""
    if run.outcome.requests is None:
        return np.full(len(run.is_refused), np.nan)
    requests, gaps = run.outcome.requests, run.output_tokens - 1
    decoding_s = requests["finished_s"][run.scored] - requests["first_token_s"][run.scored]
    return np.asarray(decoding_s / np.where(gaps > 0, gaps, np.nan))


def _known(values: Array) -> Array:
    return np.asarray(values[~np.isnan(values)])


def describe_latency(run: SimulationRun) -> dict[str, float | None]:
    """`token` is an older name for TPOT."""
    times, found = run.times, {}
    times_s = dict.fromkeys(("ttft", "tpot", "e2e", "conversation", "step"), np.zeros(0))
    if times is not None:
        times_s["step" if run.outcome.prompts is None else "ttft"] = times.latency_s[~run.is_refused]
    if times is not None and run.outcome.requests is not None:
        times_s["tpot"] = _known(tpots_s(run))
        times_s["e2e"] = (times.end_s - times.arrival_s)[run.is_served]
        spans_s, is_whole = conversation_spans_s(run)
        times_s["conversation"] = spans_s[is_whole]
    for name, values in times_s.items():
        found[f"{name}_mean_s"] = ratio(float(values.sum()), len(values))
        found |= {f"{name}_p{percent}_s": percentile(values, percent) for percent in _PERCENTS}
    return found | {f"token_p{percent}_s": found[f"tpot_p{percent}_s"] for percent in _PERCENTS}


def conversation_spans_s(run: SimulationRun) -> tuple[Array, Array]:
    """From each conversation's first send to the end of its last reply, and whether all of it was scored and served."""
    assert isinstance(run.workload, PrefixWorkload) and run.outcome.requests is not None
    clients, requests = run.workload.clients_of, run.outcome.requests
    count, is_counted = int(clients.max()) + 1, np.zeros(len(clients), bool)
    starts_s, ends_s, is_counted[run.scored] = np.full(count, np.inf), np.zeros(count), run.is_served
    np.minimum.at(starts_s, clients, requests["sent_s"])
    np.maximum.at(ends_s, clients, requests["finished_s"])
    return (ends_s - starts_s).clip(0), np.bincount(clients[~is_counted], minlength=count) == 0


def _describe_group(run: SimulationRun, steps: Array, by_tier: Array) -> GroupRow:
    hit_ratio, p50_s = ratio(int(by_tier[:-1].sum()), int(by_tier.sum())), run.latency_s(50, steps)
    return GroupRow(steps=int(steps.sum()), hit_ratio=hit_ratio, p50_s=p50_s, p99_s=run.latency_s(99, steps))


def describe_classes(run: SimulationRun) -> list[ClassRow]:
    rows: list[ClassRow] = []
    per_token_s = tpots_s(run)
    for code, (name, by_tier) in enumerate(zip(run.classes[1], run.counts.sum(axis=2), strict=True)):
        group = _describe_group(run, run.step_classes == code, by_tier)
        hits, tpot_p99_s = int(by_tier[:-1].sum()), percentile(_known(per_token_s[run.step_classes == code]), 99)
        rows.append({"name": name, "hits": hits, "total": int(by_tier.sum()), **group, "tpot_p99_s": tpot_p99_s})
    return rows


def check_budgets(system: System, other_tiers: Iterable[str], *, timed: bool) -> None:
    """Refuse a budget that could never be measured. One on `other_tiers`, which the system lacks, is simply kept."""
    sources = dict.fromkeys([*(tier.name for tier in system.tiers), *other_tiers, RECOMPUTE])
    for budget in system.budgets:
        for name in budget.shares:
            if name not in sources:
                raise unknown_name("tier in a budget:", name, [*sources, "p50", "p99", "tpot_p50", "tpot_p99"])
        if (budget.p50_s or budget.p99_s or budget.tpot_p50_s or budget.tpot_p99_s) and not timed:
            raise MrcError("a budget on latency cannot be judged without times. Leave out --untimed, or give --rate.")


def describe_budgets(run: SimulationRun, requests: Array | None = None) -> list[BudgetRow]:
    """Over all scored steps, or over the chosen `requests` of a prefix trace."""
    rows: list[BudgetRow] = []
    sources = [*(tier.name for tier in run.layout.tiers), RECOMPUTE]
    for budget in run.layout.system.budgets:
        codes = [code for code, name in enumerate(run.classes[1]) if budget.class_name in (name, "*")]
        chosen = np.isin(run.step_classes, codes) & (True if requests is None else requests)
        tally = run.counts[codes] if requests is None else run.request_tokens[chosen]
        counts = dict(zip(sources, tally.sum(axis=(0, 2), dtype=np.int64).tolist(), strict=True))
        total = sum(counts.values())
        measured = [(name, "share", limit, ratio(counts.get(name, 0), total)) for name, limit in budget.shares.items()]
        for percent, limit_s in ((50, budget.p50_s), (99, budget.p99_s)):
            if limit_s is not None:
                measured.append((f"p{percent}", "s", limit_s, run.latency_s(percent, chosen)))
        for percent, limit_s in ((50, budget.tpot_p50_s), (99, budget.tpot_p99_s)):
            if limit_s is not None:
                measured.append((f"tpot_p{percent}", "s", limit_s, percentile(_known(tpots_s(run)[chosen]), percent)))
        for name, unit, limit, value in measured:
            scope, is_met = budget.class_name, (value or 0) <= limit
            rows.append({"class": scope, "measure": name, "unit": unit, "limit": limit, "value": value, "met": is_met})
    return rows


def describe_windows(run: SimulationRun) -> list[WindowRow]:
    """Equal stretches of time, each with the steps that arrived in it."""
    times, workload = run.times, run.workload
    if times is None and workload.time_us is None:
        return []
    arrival_s = run.outcome.arrivals_s[run.scored] if times is None else times.arrival_s
    count = int(np.clip(len(arrival_s) // _STEPS_PER_WINDOW, 1, _WINDOWS))
    edges_s = np.linspace(arrival_s.min(), arrival_s.max(), count + 1)
    windows = row_windows = np.clip(np.searchsorted(edges_s, arrival_s, side="right") - 1, 0, count - 1)
    if isinstance(workload, ObjectWorkload):
        step_windows = np.zeros(len(workload.steps), int)
        step_windows[run.scored] = windows
        row_windows = workload.steps.per_access(step_windows)[run.scored_rows]
    counts, sizes_bytes = (run.tally(row_windows, count, in_bytes=flag).sum(axis=2) for flag in (False, True))
    is_remote = np.array([tier.hardware.path != "next-tier" for tier in run.layout.tiers] + [False])
    fetches = counts[:, is_remote].sum(axis=1)
    if run.outcome.prompts is not None:
        fetches = np.bincount(windows, run.request_tokens[:, is_remote].any(axis=(1, 2)), count)
    waited_s = [None] * count
    if times is not None:
        waited_s = np.diff([np.clip(edge_s - arrival_s, 0, times.wait_s).sum() for edge_s in edges_s]).tolist()
    return [
        {
            "start_s": start_s,
            **_describe_group(run, windows == window, counts[window]),
            "top_hit_ratio": ratio(int(counts[window, 0]), int(counts[window].sum())),
            "remote_fetches": int(fetches[window]),
            "remote_bytes": int(sizes_bytes[window, is_remote].sum()) if run.has_bytes else None,
            "queue_depth": ratio(waited_s[window], float(edges_s[window + 1]) - start_s),
        }
        for window, start_s in enumerate(edges_s[:-1].tolist())
    ]
