"""How well a replay served: percentiles, classes, budgets, and the course of it all over time."""

from typing import Any

import numpy as np

from mrc.catalog.system import RECOMPUTE, Budget
from mrc.errors import MrcError, unknown_name
from mrc.fleet.layout import Layout
from mrc.fleet.simulation import SimulationRun
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload
from mrc.results import Row, ratio

_PERCENTS = (50, 90, 99)
_WINDOWS, _STEPS_PER_WINDOW = 48, 20


def describe_latency(trial: SimulationRun) -> Row:
    """A request's time per token is the mean over its reply."""
    is_prefix, scheduler = trial.outcome.prompts is not None, trial.outcome.scheduler
    per_token_s = np.zeros(0)
    if scheduler is not None:
        requests, has_reply = scheduler.requests[trial.scored], trial.output_tokens > 1
        per_token_s = (requests["finished_s"] - requests["first_token_s"])[has_reply] / (
            trial.output_tokens[has_reply] - 1
        )
    found: Row = {}
    for percent in _PERCENTS:
        found[f"ttft_p{percent}_s"] = trial.latency_s(percent) if is_prefix else None
        found[f"token_p{percent}_s"] = float(np.percentile(per_token_s, percent)) if len(per_token_s) else None
        found[f"step_p{percent}_s"] = None if is_prefix else trial.latency_s(percent)
    return dict(sorted(found.items(), key=lambda item: item[0][:2], reverse=True))


def describe_classes(trial: SimulationRun) -> list[Row]:
    rows = []
    for code, name in enumerate(trial.classes[1]):
        counts, chosen = trial.counts[code].sum(axis=1), trial.step_classes == code
        hits, total = int(counts[:-1].sum()), int(counts.sum())
        times = {f"p{percent}_s": trial.latency_s(percent, chosen) for percent in (50, 99)}
        rows.append(
            {"name": name, "steps": int(chosen.sum()), "hits": hits, "total": total, "hit_ratio": ratio(hits, total)}
            | times
        )
    return rows


def check_budgets(layout: Layout, *, timed: bool, other_tiers: tuple[str, ...] = ()) -> None:
    """Refuse a budget that could never be judged."""
    sources = [*(own.level.name for own in layout.placed), *other_tiers, RECOMPUTE]
    for budget in layout.system.budgets:
        for name in budget.shares:
            if name not in sources:
                raise unknown_name("tier in a budget:", name, [*dict.fromkeys(sources), "p50", "p99"])
        if (budget.p50_s or budget.p99_s) and not timed:
            raise MrcError("a budget on latency cannot be judged without times. Leave out --untimed, or give --rate.")


def judge_budgets(trial: SimulationRun, requests: Array | None = None) -> list[Row]:
    """Over all scored steps, or over the chosen `requests` of a prefix trace."""
    return [row for budget in trial.layout.system.budgets for row in _judge(trial, budget, requests)]


def _judge(trial: SimulationRun, budget: Budget, requests: Array | None) -> list[Row]:
    codes = [code for code, name in enumerate(trial.classes[1]) if budget.class_name in (name, "*")]
    chosen = np.isin(trial.step_classes, codes) & (True if requests is None else requests)
    tally = trial.counts[codes] if requests is None else trial.request_tokens[chosen]
    sources = [*(own.level.name for own in trial.layout.placed), RECOMPUTE]
    counts = dict(zip(sources, tally.sum(axis=(0, 2), dtype=np.int64).tolist(), strict=True))
    measured = [
        (name, "share", limit, ratio(counts.get(name, 0), sum(counts.values())))
        for name, limit in budget.shares.items()
    ]
    for percent, limit_s in ((50, budget.p50_s), (99, budget.p99_s)):
        if limit_s is not None:
            measured.append((f"p{percent}", "s", limit_s, trial.latency_s(percent, chosen)))
    return [
        {
            "class": budget.class_name,
            "measure": name,
            "unit": unit,
            "limit": limit,
            "value": value,
            "met": (value or 0) <= limit,
        }
        for name, unit, limit, value in measured
    ]


def describe_course(trial: SimulationRun) -> list[Row]:
    """Equal stretches of time, each with the steps that arrived in it."""
    times, workload = trial.times, trial.workload
    if times is None and workload.time_us is None:
        return []
    arrival_s = trial.outcome.arrivals_s[trial.scored] if times is None else times.arrival_s
    count = int(np.clip(len(arrival_s) // _STEPS_PER_WINDOW, 1, _WINDOWS))
    edges_s = np.linspace(arrival_s.min(), arrival_s.max(), count + 1)
    windows = row_windows = np.clip(np.searchsorted(edges_s, arrival_s, side="right") - 1, 0, count - 1)
    if isinstance(workload, ObjectWorkload):
        step_windows = np.zeros(len(workload.steps), int)
        step_windows[trial.scored] = windows
        row_windows = workload.steps.per_access(step_windows)[trial.scored_rows]
    counts, sizes_bytes = (trial.tally(row_windows, count, in_bytes=flag).sum(axis=2) for flag in (False, True))
    is_remote = np.array([own.tier.path != "next-tier" for own in trial.layout.placed] + [False])
    fetches = counts[:, is_remote].sum(axis=1)
    if trial.outcome.prompts is not None:
        fetches = np.bincount(windows, trial.request_tokens[:, is_remote].any(axis=(1, 2)), count)
    depths = [None] * count if times is None else _mean_queue_depths(times.arrival_s, times.wait_s, edges_s)
    rows: list[dict[str, Any]] = []
    for window, start_s in enumerate(edges_s[:-1].tolist()):
        chosen = windows == window
        rows.append(
            {
                "start_s": start_s,
                "steps": int(chosen.sum()),
                "hit_ratio": ratio(int(counts[window, :-1].sum()), int(counts[window].sum())),
                "top_hit_ratio": ratio(int(counts[window, 0]), int(counts[window].sum())),
                "remote_fetches": int(fetches[window]),
                "remote_bytes": int(sizes_bytes[window, is_remote].sum()) if trial.has_bytes else None,
                "queue_depth": depths[window],
            }
            | {f"p{percent}_s": trial.latency_s(percent, chosen) for percent in (50, 99)}
        )
    return rows


def _mean_queue_depths(arrival_s: Array, wait_s: Array, edges_s: Array) -> list[float | None]:
    waited_s = [float(np.clip(edge_s - arrival_s, 0, wait_s).sum()) for edge_s in edges_s]
    return [
        ratio(part, length_s)
        for part, length_s in zip(np.diff(waited_s).tolist(), np.diff(edges_s).tolist(), strict=True)
    ]
