"""Whether a replay meets the targets, the budgets and the drives' endurance, and what it costs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mrc.catalog.system import RECOMPUTE
from mrc.fleet.caveats import service_warnings
from mrc.fleet.costs import Ledger
from mrc.fleet.latency import describe_budgets, describe_latency, tpots_s
from mrc.fleet.layout import Layout
from mrc.fleet.prices import prices_of, token_counts
from mrc.fleet.rows import TierRow
from mrc.fleet.simulation import SimulationRun, percentile
from mrc.fleet.traffic import describe_tiers, wears_out
from mrc.planning.bounds import Bounds
from mrc.planning.result import FleetRow
from mrc.planning.serving import holds
from mrc.planning.space import Candidate
from mrc.planning.targets import TPOT, TTFT, Latencies, Service, over_floor
from mrc.pricing.bill import Bill
from mrc.replay.scoring import scored_duration_s
from mrc.results import ratio
from mrc.warnings import ResultWarning

LONGEST_REQUEST = "the room in HBM for the longest request"


@dataclass(frozen=True, kw_only=True)
class Evaluation(Service):
    """Of a fleet that can be bought, replayed to the end."""

    figures: FleetRow
    bill: Bill
    #: The budgets and ratings that it breaks, in words.
    broken: list[str]
    warnings: list[ResultWarning]

    def meets(self, limits: Latencies) -> bool:
        is_in_time = all(self.latencies_s[key] <= limit_s for key, limit_s in limits.items())
        return is_in_time and not (self.is_overloaded or self.broken)

    def usd(self, gpu_factor: float = 1, storage_factor: float = 1) -> float:
        return self.bill.usd_at(gpu_factor, storage_factor)

    @property
    def p99_s(self) -> float:
        return self.latencies_s[TTFT]

    @property
    def tpot_p99_s(self) -> float | None:
        return self.latencies_s[TPOT] or None

    @property
    def usd_per_month(self) -> float:
        return self.bill.usd_per_month or 0.0


@dataclass(frozen=True, kw_only=True)
class Plan(Evaluation):
    """A candidate that has been replayed."""

    candidate: Candidate


def service_of(run: SimulationRun, bounds: Bounds) -> Service:
    assert run.times is not None
    accepted = ~run.is_refused
    return Service(
        latencies_s=bounds.percentiles_s(run.times.latency_s[accepted], tpots_s(run)[accepted]),
        floors_s=bounds.idle(run.params).floors_s,
        is_overloaded=run.is_overloaded,
        recompute_factor=max(_recompute_factors(run, bounds), default=0.0),
        duration_s=run.duration_s or 0.0,
    )


def _recompute_factors(run: SimulationRun, bounds: Bounds) -> Iterator[float]:
    for budget in run.layout.system.budgets:
        chosen = bounds.of_class(budget.class_name) if RECOMPUTE in budget.shares else None
        if chosen is not None and (total := int(run.served.input_tokens[~run.is_refused][chosen].sum())):
            hits, most_hits = (int(part[chosen].sum()) for part in (run.cached_tokens[~run.is_refused], bounds.ceiling))
            yield over_floor(1 - hits / total, budget.shares[RECOMPUTE], 1 - most_hits / total)


def evaluate(run: SimulationRun, bounds: Bounds) -> Evaluation:
    ledger, layout, tiers, latency = Ledger(run), run.layout, describe_tiers(run), describe_latency(run)
    bill, hour, hour_tpot_s = ledger.bill, None, None
    if bounds.busiest_hour is not None:
        hour = np.zeros(len(run.is_refused), bool)
        hour[~run.is_refused] = bounds.busiest_hour
        hour_tpots_s = tpots_s(run)[hour]
        hour_tpot_s = percentile(hour_tpots_s[~np.isnan(hour_tpots_s)], 99)
    budgets = [(row, "") for row in describe_budgets(run)]
    budgets += [] if hour is None else [(row, " in the busiest hour") for row in describe_budgets(run, hour)]
    broken = [f"the {row['measure']} budget of {row['class']}{when}" for row, when in budgets if not row["met"]]
    broken += _worn_out(run, tiers) + [LONGEST_REQUEST] * lacks_room(layout, bounds)
    figures = FleetRow(
        nodes=layout.nodes,
        gpu=layout.node.gpu.name,
        gpus=layout.node.gpu_count,
        attention_dp=layout.node.attention_ranks,
        expert_parallel=layout.node.expert_groups,
        kv_bits=layout.node.model.kv_bits,
        prefill_nodes=layout.system.prefill_nodes,
        prefill_gpus=layout.prefill.node.gpu_count if layout.prefill else None,
        prefill_attention_dp=layout.prefill.node.attention_ranks if layout.prefill else None,
        total_gpus=sum(side.nodes * side.node.gpu_count for side in (layout.decode, layout.prefill) if side),
        router=layout.system.router,
        tiers=tiers,
        hit_ratio=run.hit_ratio,
        ttft_p50_s=latency["ttft_p50_s"],
        ttft_p99_s=latency["ttft_p99_s"] or 0.0,
        tpot_p50_s=latency["tpot_p50_s"],
        tpot_p99_s=latency["tpot_p99_s"],
        busiest_hour_ttft_p99_s=None if hour is None else run.latency_s(99, hour),
        busiest_hour_tpot_p99_s=hour_tpot_s,
        conversation_mean_s=latency["conversation_mean_s"],
        overloaded=run.is_overloaded,
        usd=bill.usd,
        usd_per_mtok=bill.usd_per_mtok,
        usd_per_output_mtok=bill.usd_per_output_mtok,
        usd_per_month=bill.usd_per_month,
        prices=prices_of(run, bill),
        tokens=token_counts(run),
        cost_parts=bill.parts,
        work_node_s=ledger.work.useful_s,
    )
    service = vars(service_of(run, bounds))
    return Evaluation(**service, figures=figures, bill=bill, broken=broken, warnings=service_warnings(run))


def evaluate_alone(run: SimulationRun) -> Evaluation:
    """Of a replay outside the search, whose trace has no bounds yet."""
    return evaluate(run, Bounds(run.layout.runner, run.layout.system))


def lacks_room(layout: Layout, bounds: Bounds) -> bool:
    """Where weights are offloaded, the room for KV is only assumed."""
    sides = (side for side in (layout.decode, layout.prefill) if side and not side.spill)
    return not all(holds(side.node, bounds.longest_tokens) for side in sides)


def _worn_out(run: SimulationRun, rows: list[TierRow]) -> list[str]:
    # Traffic that goes on leaves the drives no rest while the last replies end.
    sent_s, logged_s = float(np.ptp(run.outcome.arrivals_s[run.scored])), scored_duration_s(run.workload) or 0
    pace = ratio(run.duration_s, sent_s if run.layout.system.scheduler.clients else min(sent_s, logged_s)) or 1
    return [
        f"the endurance of {tier.name}"
        for tier, row in zip(run.layout.tiers, rows, strict=True)
        if wears_out(tier.hardware, row | {"drive_writes_per_day": (row["drive_writes_per_day"] or 0) * pace})
    ]
