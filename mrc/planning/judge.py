"""Whether a replay meets the target, the budgets and the drives' endurance, and what it costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mrc.fleet.costs import Ledger
from mrc.fleet.latency import judge_budgets
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import drive_writes_per_day
from mrc.jit.arrays import Array
from mrc.pricing.bill import Bill
from mrc.results import Row, ratio

_HOUR_S = 3600


@dataclass(frozen=True)
class Verdict:
    """All of it is apart from the target, so one replay serves every target and price."""

    figures: Row
    bill: Bill
    #: The worse of the whole trace and its busiest hour.
    p99_s: float
    is_overloaded: bool
    #: The budgets and ratings that it breaks, in words.
    broken: list[str]

    def meets(self, target_s: float) -> bool:
        return self.p99_s <= target_s and not (self.is_overloaded or self.broken)

    def usd(self, gpu_factor: float = 1, storage_factor: float = 1) -> float:
        return self.bill.usd_at(gpu_factor, storage_factor)


def busiest_hour(run: SimulationRun) -> Array | None:
    """The scored requests of the hour with the most tokens, in a trace of two hours or more."""
    arrival_s = run.outcome.arrivals_s[run.scored]
    if arrival_s[-1] - arrival_s[0] < 2 * _HOUR_S:
        return None
    tokens = sum(run.workload.trace.numbers(name, np.int64)[run.scored] for name in ("input_tokens", "output_tokens"))
    before = np.append(0, np.cumsum(tokens))
    start_s = arrival_s[np.argmax(before[np.searchsorted(arrival_s, arrival_s + _HOUR_S)] - before[:-1])]
    return np.asarray((arrival_s >= start_s) & (arrival_s < start_s + _HOUR_S))


def judge(run: SimulationRun) -> Verdict:
    bill, hour, layout = Ledger(run).bill, busiest_hour(run), run.layout
    p99_s, hour_p99_s = run.latency_s(99) or 0.0, None if hour is None else run.latency_s(99, hour)
    budgets = [(row, "") for row in judge_budgets(run)]
    budgets += [] if hour is None else [(row, " in the busiest hour") for row in judge_budgets(run, hour)]
    broken = [f"the {row['measure']} budget of {row['class']}{when}" for row, when in budgets if not row["met"]]
    tiers: list[dict[str, Any]] = []
    for level, placed in enumerate(layout.placed):
        daily, design = drive_writes_per_day(run, level), layout.design.tiers[placed.numbers[-1]]
        if daily is not None and daily > (placed.tier.rated_drive_writes_per_day or 0):
            broken.append(f"the endurance of {placed.level.name}")
        tiers.append(
            placed.describe(design)
            | {"hit_ratio": ratio(int(run.counts[:, level].sum()), run.total), "drive_writes_per_day": daily}
        )
    figures = {
        "nodes": layout.design.nodes,
        "gpu": layout.node.gpu.name,
        "gpus": layout.node.gpu_count,
        "router": layout.system.router,
        "tiers": tiers,
        "hit_ratio": run.hit_ratio,
        "ttft_p50_s": run.latency_s(50),
        "ttft_p99_s": p99_s,
        "busiest_hour_ttft_p99_s": hour_p99_s,
        "overloaded": run.is_overloaded,
        **bill.totals(),
        "usd_per_month": bill.usd_per_month,
        "cost_parts": bill.parts,
        "work_node_s": bill.time.useful_s,
    }
    return Verdict(figures, bill, max(p99_s, hour_p99_s or 0), run.is_overloaded, broken)
