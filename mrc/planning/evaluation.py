"""Whether a replay meets the target, the budgets and the drives' endurance, and what it costs."""

from dataclasses import dataclass

import numpy as np

from mrc.fleet.caveats import service_warnings
from mrc.fleet.costs import Ledger
from mrc.fleet.latency import describe_budgets, describe_latency
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import describe_tiers, wears_out
from mrc.jit.arrays import Array
from mrc.planning.result import FleetRow
from mrc.planning.space import Candidate
from mrc.pricing.bill import Bill
from mrc.replay.scoring import scored_duration_s
from mrc.results import ratio
from mrc.warnings import ResultWarning

_HOUR_S = 3600


@dataclass(frozen=True)
class Evaluation:
    """All of it is apart from the target, so one replay serves every target and price."""

    figures: FleetRow
    bill: Bill
    #: The worse of the whole trace and its busiest hour.
    p99_s: float
    is_overloaded: bool
    #: The budgets and ratings that it breaks, in words.
    broken: list[str]
    warnings: list[ResultWarning]

    def meets(self, target_s: float) -> bool:
        return self.p99_s <= target_s and not (self.is_overloaded or self.broken)

    def usd(self, gpu_factor: float = 1, storage_factor: float = 1) -> float:
        return self.bill.usd_at(gpu_factor, storage_factor)

    @property
    def usd_per_month(self) -> float:
        return self.bill.usd_per_month or 0.0


@dataclass(frozen=True)
class Plan(Evaluation):
    """A candidate that has been replayed."""

    candidate: Candidate


def busiest_hour(run: SimulationRun) -> Array | None:
    """The scored requests of the hour with the most tokens, in a trace of two hours or more."""
    arrival_s = run.outcome.arrivals_s[run.scored]
    if np.ptp(arrival_s) < 2 * _HOUR_S:
        return None
    tokens = sum(run.workload.trace.numbers(name, np.int64)[run.scored] for name in ("input_tokens", "output_tokens"))
    order = np.argsort(arrival_s, kind="stable")
    sent_s, before = arrival_s[order], np.append(0, np.cumsum((tokens * ~run.is_refused)[order]))
    start_s = sent_s[np.argmax(before[np.searchsorted(sent_s, sent_s + _HOUR_S)] - before[:-1])]
    return np.asarray((arrival_s >= start_s) & (arrival_s < start_s + _HOUR_S))


def evaluate(run: SimulationRun) -> Evaluation:
    ledger, hour, layout, tiers = Ledger(run), busiest_hour(run), run.layout, describe_tiers(run)
    bill = ledger.bill
    p99_s, hour_p99_s = run.latency_s(99) or 0.0, None if hour is None else run.latency_s(99, hour)
    budgets = [(row, "") for row in describe_budgets(run)]
    budgets += [] if hour is None else [(row, " in the busiest hour") for row in describe_budgets(run, hour)]
    broken = [f"the {row['measure']} budget of {row['class']}{when}" for row, when in budgets if not row["met"]]
    # Traffic that goes on leaves the drives no rest while the last replies end.
    sent_s, logged_s = float(np.ptp(run.outcome.arrivals_s[run.scored])), scored_duration_s(run.workload) or 0
    pace = ratio(run.duration_s, sent_s if layout.system.scheduler.clients else min(sent_s, logged_s)) or 1
    for tier, row in zip(layout.tiers, tiers, strict=True):
        if wears_out(tier.hardware, row | {"drive_writes_per_day": (row["drive_writes_per_day"] or 0) * pace}):
            broken.append(f"the endurance of {tier.name}")
    figures = FleetRow(
        nodes=layout.nodes,
        gpu=layout.node.gpu.name,
        gpus=layout.node.gpu_count,
        prefill_nodes=layout.system.prefill_nodes,
        prefill_gpus=layout.prefill.node.gpu_count if layout.prefill else None,
        router=layout.system.router,
        tiers=tiers,
        hit_ratio=run.hit_ratio,
        ttft_p50_s=run.latency_s(50),
        ttft_p99_s=p99_s,
        busiest_hour_ttft_p99_s=hour_p99_s,
        conversation_mean_s=describe_latency(run)["conversation_mean_s"],
        overloaded=run.is_overloaded,
        usd=bill.usd,
        usd_per_mtok=bill.usd_per_mtok,
        usd_per_output_mtok=bill.usd_per_output_mtok,
        usd_per_month=bill.usd_per_month,
        cost_parts=bill.parts,
        work_node_s=ledger.work.useful_s,
    )
    return Evaluation(figures, bill, max(p99_s, hour_p99_s or 0), run.is_overloaded, broken, service_warnings(run))
