"""Whether a replay meets the target, the budgets and the drives' endurance, and what it costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mrc.fleet.costs import Ledger
from mrc.fleet.latency import judge_budgets
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import drive_writes_per_day
from mrc.jit.arrays import Array
from mrc.pricing.accounts import total_usd
from mrc.results import Row, ratio

_HOUR_S = 3600
_STORAGE_PARTS = ("memory", "storage", "wear")


@dataclass(frozen=True)
class Verdict:
    """All of it is apart from the target, so one replay serves every target and price."""

    figures: Row
    parts: dict[str, float]
    #: The worse of the whole trace and its busiest hour.
    p99_s: float
    is_overloaded: bool
    #: The budgets and ratings that it breaks, in words.
    broken: list[str]

    def meets(self, target_s: float) -> bool:
        return self.p99_s <= target_s and not (self.is_overloaded or self.broken)

    def usd(self, gpu_factor: float = 1, storage_factor: float = 1) -> float:
        factors = {"network": 1.0} | dict.fromkeys(_STORAGE_PARTS, storage_factor)
        return sum(amount * factors.get(part, gpu_factor) for part, amount in self.parts.items())


def busiest_hour(trial: SimulationRun) -> Array | None:
    """The scored requests of the hour with the most tokens, in a trace of two hours or more."""
    arrival_s = trial.outcome.arrivals_s[trial.scored]
    if arrival_s[-1] - arrival_s[0] < 2 * _HOUR_S:
        return None
    tokens = sum(
        trial.workload.trace.numbers(name, np.int64)[trial.scored] for name in ("input_tokens", "output_tokens")
    )
    before = np.append(0, np.cumsum(tokens))
    start_s = arrival_s[np.argmax(before[np.searchsorted(arrival_s, arrival_s + _HOUR_S)] - before[:-1])]
    return np.asarray((arrival_s >= start_s) & (arrival_s < start_s + _HOUR_S))


def judge(trial: SimulationRun) -> Verdict:
    ledger, hour, layout = Ledger(trial), busiest_hour(trial), trial.layout
    p99_s, hour_p99_s = trial.latency_s(99) or 0.0, None if hour is None else trial.latency_s(99, hour)
    budgets = [(row, "") for row in judge_budgets(trial)]
    budgets += [] if hour is None else [(row, " in the busiest hour") for row in judge_budgets(trial, hour)]
    broken = [f"the {row['measure']} budget of {row['class']}{when}" for row, when in budgets if not row["met"]]
    tiers: list[dict[str, Any]] = []
    for level, own in enumerate(layout.placed):
        daily, design = drive_writes_per_day(trial, level), layout.design.tiers[own.numbers[-1]]
        if daily is not None and daily > (own.tier.rated_drive_writes_per_day or 0):
            broken.append(f"the endurance of {own.level.name}")
        tiers.append(
            own.describe(design)
            | {"hit_ratio": ratio(int(trial.counts[:, level].sum()), trial.total), "drive_writes_per_day": daily}
        )
    parts = ledger.parts()
    figures = {
        "nodes": layout.design.nodes,
        "gpu": layout.node.gpu.name,
        "gpus": layout.node.gpu_count,
        "router": layout.system.router,
        "tiers": tiers,
        "hit_ratio": ratio(trial.hits, trial.total),
        "ttft_p50_s": trial.latency_s(50),
        "ttft_p99_s": p99_s,
        "busiest_hour_ttft_p99_s": hour_p99_s,
        "overloaded": trial.is_overloaded,
        "usd": total_usd(parts),
        "usd_per_mtok": ledger.usd_per_mtok,
        "usd_per_output_mtok": ratio(ledger.usd, int(trial.output_tokens.sum()) / 1e6),
        "usd_per_month": ledger.usd_per_month,
        "cost_parts": parts,
        "work_node_s": ledger.time.useful_s,
    }
    amounts = {part: amount or 0.0 for part, amount in parts.items()}
    return Verdict(figures, amounts, max(p99_s, hour_p99_s or 0), trial.is_overloaded, broken)
