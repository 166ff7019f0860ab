"""How well a replay served: percentiles, classes, budgets, and the course of it all over time."""

from collections.abc import Iterable

import numpy as np

from mrc.catalog.system import RECOMPUTE, System
from mrc.errors import MrcError, unknown_name
from mrc.fleet.rows import BudgetRow, ClassRow, GroupRow, WindowRow
from mrc.fleet.simulation import SimulationRun, percentile
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload
from mrc.results import ratio
from mrc.units import format_duration
from mrc.warnings import ResultWarning

_WINDOWS, _STEPS_PER_WINDOW = 48, 20


def describe_latency(run: SimulationRun) -> dict[str, float | None]:
    """A request's TPOT is the mean over its reply."""
    times_s = dict.fromkeys(("ttft", "token", "step"), np.zeros(0))
    if run.times is not None:
        times_s["step" if run.outcome.prompts is None else "ttft"] = run.times.latency_s
    if run.outcome.requests is not None:
        has_reply = run.output_tokens > 1
        requests = run.outcome.requests[run.scored][has_reply]
        times_s["token"] = (requests["finished_s"] - requests["first_token_s"]) / (run.output_tokens[has_reply] - 1)
    return {f"{name}_p{percent}_s": percentile(times_s[name], percent) for name in times_s for percent in (50, 90, 99)}


def service_warnings(run: SimulationRun) -> list[ResultWarning]:
    """What must be known to trust a replay's latencies and cost."""
    times, found = run.times, {}
    if run.is_overloaded:
        waits = "" if times is None else f" The longest wait is {format_duration(times.wait_s.max())}."
        found["overloaded"] = (
            "The system is overloaded: work comes faster than it is done, so queues or batches grow for as long as the "
            f"trace lasts. It is billed until the backlog is gone.{waits}"
        )
    if times is not None and run.outcome.prompts is not None and not times.is_steady:
        found["no-steady-state"] = (
            f"The trace is too short to reach a steady state: its requests are sent within "
            f"{format_duration(float(np.ptp(times.arrival_s)))}, and each runs for {format_duration(times.running_s)}. "
            "Longer traffic would have larger batches, and less of its bill would go to finishing the last replies."
        )
    if failed := run.failed_requests:
        found["timed-out"] = f"{failed:,} requests timed out for good. Percentiles count each until it was given up."
    return [ResultWarning(code, text) for code, text in found.items()]


def _describe_group(run: SimulationRun, steps: Array, by_tier: Array) -> GroupRow:
    hit_ratio, p50_s = ratio(int(by_tier[:-1].sum()), int(by_tier.sum())), run.latency_s(50, steps)
    return GroupRow(steps=int(steps.sum()), hit_ratio=hit_ratio, p50_s=p50_s, p99_s=run.latency_s(99, steps))


def describe_classes(run: SimulationRun) -> list[ClassRow]:
    rows: list[ClassRow] = []
    for code, (name, by_tier) in enumerate(zip(run.classes[1], run.counts.sum(axis=2), strict=True)):
        group = _describe_group(run, run.step_classes == code, by_tier)
        rows.append({"name": name, "hits": int(by_tier[:-1].sum()), "total": int(by_tier.sum()), **group})
    return rows


def check_budgets(system: System, *, timed: bool, other_tiers: Iterable[str] = ()) -> None:
    """Refuse a budget that could never be measured."""
    sources = dict.fromkeys([*(tier.name for tier in system.tiers), *other_tiers, RECOMPUTE])
    for budget in system.budgets:
        for name in budget.shares:
            if name not in sources:
                raise unknown_name("tier in a budget:", name, [*sources, "p50", "p99"])
        if (budget.p50_s or budget.p99_s) and not timed:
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
