"""How far a plan holds: at the margin, at other prices and traffic, through faults, and when resampled."""

from dataclasses import replace
from itertools import product

import numpy as np

from mrc.catalog.system import System
from mrc.catalog.systems import with_every_tier, with_tier
from mrc.fleet.layout import Layout
from mrc.fleet.routing import parse_router
from mrc.fleet.setup import FleetSetup, Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.planning.bounds import Bounds
from mrc.planning.branch_and_bound import find
from mrc.planning.evaluation import Evaluation, Plan, evaluate
from mrc.planning.preparation import with_larger_blocks
from mrc.planning.result import NextTib, Opportunity, OtherGpu, PriceCase, StressCase
from mrc.planning.search import Search
from mrc.planning.space import NONE, PARTS
from mrc.planning.targets import TTFT, Latencies
from mrc.planning.trials import Conditions
from mrc.pricing.bill import Bill, NodeTime, per_month
from mrc.pricing.node import GB
from mrc.results import Row, ratio
from mrc.trace import transform
from mrc.trace.rollout import roll_out
from mrc.units import format_duration

_TIB = 2**40
_GROWTHS, _LEAST_SAMPLES = (2, 10), 8
_PRICE_SWINGS = {"30% cheaper": 0.7, "30% dearer": 1.3}
#: A grown trace is replayed only up to this many requests, and at so many fleet sizes.
_MOST_GROWN_REQUESTS, _GROWTH_TRIES = 160_000, 4
_AFTER_ROLLOUT_S = 300
_UNSHIPPED_POLICY = "hazard"


class SensitivityChecks:
    """Of the cheapest fleet, since that is what a search under other conditions can be compared with."""

    def __init__(self, search: Search, best: Plan, limits: Latencies) -> None:
        self._search, self._best, self._limits = search, best, limits
        self._space, self._layout = best.candidate.space, search.layout(best.candidate)
        self._system, self._seed, self._catalog = self._layout.system, search.setup.rules.seed, search.setup.catalog
        self._simulator, bounds = search.replayer.traffic(self._system)
        self._workload, self._clients = bounds.workload, self._system.scheduler.clients
        self._is_recorded = parse_router(self._system.router).name == "recorded"
        self._duration_s = (best.bill.duration_s or 0.0) if self._clients else bounds.duration_s

    def _run(self, system: System, simulator: Simulator | None = None) -> SimulationRun:
        self._search.replays.on_replay()
        return (simulator or self._simulator).run(system)

    def _evaluate(self, system: System, simulator: Simulator | None = None) -> Evaluation:
        return _evaluate(self._run(system, simulator))

    def _row(self, case: str, evaluation: Evaluation) -> StressCase:
        return StressCase(
            case=case,
            ttft_p99_s=evaluation.p99_s,
            tpot_p99_s=evaluation.tpot_p99_s,
            meets_target=evaluation.meets(self._limits),
            nodes=evaluation.figures["nodes"],
            hit_ratio=evaluation.figures["hit_ratio"],
            usd_per_mtok=evaluation.bill.usd_per_mtok,
            overloaded=evaluation.is_overloaded,
        )

    def next_tib(self) -> list[NextTib]:
        sizes = {tier.name: tier.capacity and tier.rented_bytes for tier in self._layout.tiers}
        outer = (tier.name for tier in self._layout.tiers if not tier.hardware.is_in_gpu)
        rows = []
        for name in dict.fromkeys([*PARTS, *outer]):
            if (size_bytes := sizes.get(name, 0)) is not None:
                size = f"{round(size_bytes) + _TIB}B"
                system = with_tier(self._system, self._catalog, name, size, write="write-through")
                # Nothing can stand behind a backing store.
                if not (system.tiers[-1].name == name and self._layout.has_backing_store):
                    rows.append(self._next_tib(name, system))
        return rows

    def _next_tib(self, name: str, system: System) -> NextTib:
        """One more TiB in each instance of a tier. Its worth is the GPU time that it saves, if that could be sold."""
        run = self._run(system)
        before, after = self._best.figures, _evaluate(run).figures
        tier = next(tier for tier in run.layout.tiers if tier.name == name)
        saved = Bill(self._layout.node, NodeTime(before["work_node_s"] - after["work_node_s"]), ownership=None)
        saved_usd, wear_usd = (
            (per_month(usd, self._duration_s) or 0.0) / tier.instances
            for usd in (saved.usd, (after["cost_parts"]["wear"] or 0.0) - (before["cost_parts"]["wear"] or 0.0))
        )
        # Wear is further drives, so it goes with the price.
        paid_gb = _TIB / GB + max(0.0, ratio(wear_usd, tier.hardware.usd_per_gb_month) or 0)
        return NextTib(
            tier=name,
            hit_ratio_gain=(after["hit_ratio"] or 0.0) - (before["hit_ratio"] or 0.0),
            ttft_p99_s=after["ttft_p99_s"],
            worth_usd_per_month=saved_usd,
            wear_usd_per_month=wear_usd,
            break_even_usd_per_gb_month=max(0.0, saved_usd) / paid_gb,
            usd_per_gb_month=self._space.prices.get(name, tier.hardware.usd_per_gb_month),
        )

    def prices(self) -> list[PriceCase]:
        best, rows = self._best, []
        for part, (way, factor) in product(("GPUs", "storage"), _PRICE_SWINGS.items()):
            factors = (factor, 1.0) if part == "GPUs" else (1.0, factor)
            other = find(self._search, self._space, self._limits, factors=factors, known=best).plan or best
            price = ratio((best.bill.usd_per_mtok or 0.0) * best.usd(*factors), best.usd())
            regret = (ratio(best.usd(*factors), other.usd(*factors)) or 1.0) - 1
            rows.append(PriceCase(case=f"{part} {way}", usd_per_mtok=price, regret=regret, best_then=other.figures))
        return rows

    def growth(self, rival: Plan | None) -> list[StressCase]:
        """Conversations are copied. Clients, shared tiers and prefill nodes grow with them, and nodes as needed."""
        workload, layouts, rows = self._workload, {"plan": self._layout}, []
        if rival and rival.figures is not self._best.figures:
            layouts["HBM only, KV router"] = self._search.layout(rival.candidate)
        for factor in _GROWTHS:
            if len(workload.steps) * factor <= _MOST_GROWN_REQUESTS:
                trace = transform.scale(workload.trace, workload.lineage.conversations, factor, self._seed)
                for name, layout in layouts.items():
                    grown = self._search.replayer.traffic(layout.system).simulator.with_trace(trace)
                    rows.append(self._row(f"{factor} times the traffic: {name}", self._grown(layout, factor, grown)))
        return rows

    def _grown(self, layout: Layout, factor: int, simulator: Simulator) -> Evaluation:
        system = layout.system if layout.params.ranks > 1 else layout.system.changed(router="kv-aware")
        scheduler = system.scheduler.changed(clients=self._clients and self._clients * factor)
        system = system.changed(scheduler=scheduler, prefill_nodes=system.prefill_nodes * factor)
        for tier in layout.tiers:
            if tier.hardware.scope == "fleet" and tier.capacity:
                system = with_tier(system, self._catalog, tier.name, tier.capacity.amount * factor)
        failing, meeting, nodes, found = 0, 0, layout.nodes * factor, []
        for _ in range(_GROWTH_TRIES):
            found.append(self._evaluate(system.changed(nodes=nodes), simulator))
            failing, meeting = (failing, nodes) if found[-1].meets(self._limits) else (nodes, meeting)
            if meeting == failing + 1:
                break
            fewer, more = max((failing + meeting) // 2, int(0.8 * meeting), 1), max(nodes + 1, round(1.2 * nodes))
            nodes = fewer if meeting else more
        return min((fleet for fleet in found if fleet.meets(self._limits)), key=Evaluation.usd, default=found[0])

    def faults(self, recommended: Plan) -> list[StressCase]:
        workload, nodes, rows = self._workload, self._layout.nodes, []
        fleets = {"One node lost": self._best.candidate}
        fleets |= {"One node lost: recommended": recommended.candidate} if recommended is not self._best else {}
        for case, fleet in fleets.items():
            if 1 in (fleet.nodes, fleet.prefill_nodes):
                rows.append(StressCase(case=case, nodes=fleet.nodes - 1, ttft_p99_s=None, meets_target=False))
            elif not self._is_recorded:
                rows.append(self._row(case, *self._search.under(fleet, [Conditions(lost_nodes=1)])))
        if not workload.trace.has("time_s") or self._clients or self._is_recorded:
            return rows
        at_s = float(np.median(workload.trace.numbers("time_s", np.float64)[workload.scored_steps]))
        for name, copies in (("No rollout", None), ("Prompt rollout", 0), ("Prompt rollout, warmed", nodes)):
            trace = workload.trace
            trace = trace if copies is None else roll_out(trace, workload.lineage.conversations, at_s, copies)
            run = self._run(self._system, self._simulator.with_trace(trace))
            after_s = trace.numbers("time_s", np.float64)[run.scored] - at_s
            chosen = (after_s >= 0) & (after_s < _AFTER_ROLLOUT_S)
            hit_ratio = ratio(int(run.cached_tokens[chosen].sum()), int(run.request_tokens[chosen].sum(dtype=np.int64)))
            case, p99_s = f"{name}: the next {format_duration(_AFTER_ROLLOUT_S)}", run.latency_s(99, chosen)
            is_met = (p99_s or 0) <= self._limits.get(TTFT, np.inf)
            rows.append(StressCase(case=case, nodes=nodes, ttft_p99_s=p99_s, hit_ratio=hit_ratio, meets_target=is_met))
        return rows

    def resampled(self, count: int) -> Row | None:
        if self._is_recorded:
            return None
        drawn = [Conditions(sample) for sample in range(max(count, _LEAST_SAMPLES))]
        samples = self._search.under(self._best.candidate, drawn)
        values = {
            "ttft_p99_s": [sample.p99_s for sample in samples],
            "tpot_p99_s": [sample.tpot_p99_s or 0 for sample in samples],
            "usd_per_mtok": [sample.bill.usd_per_mtok or 0 for sample in samples],
            "hit_ratio": [sample.figures["hit_ratio"] or 0 for sample in samples],
        }
        counts = {"samples": len(samples), "meeting_target": sum(sample.meets(self._limits) for sample in samples)}
        return counts | {field: {"low": min(found), "high": max(found)} for field, found in values.items()}

    def opportunity(self) -> Opportunity:
        """The plan's hardware under a policy that no engine ships, with as few nodes as then meet the target."""
        system = with_every_tier(self._system, policy=_UNSHIPPED_POLICY)
        simulator = with_larger_blocks(FleetSetup(self._search.setup.options, system).prepare(self._workload.trace))
        found, can_shrink = self._evaluate(system, simulator), not self._is_recorded and self._space.nodes is None
        while can_shrink and (nodes := found.figures["nodes"]) > 1:
            fewer = self._evaluate(system.changed(nodes=min(nodes - 1, round(0.97 * nodes))), simulator)
            if not fewer.meets(self._limits):
                break
            found = fewer
        saved_usd = self._best.usd_per_month - found.usd_per_month
        return {**self._row(_UNSHIPPED_POLICY, found), "policy": _UNSHIPPED_POLICY, "saving_usd_per_month": saved_usd}

    def other_gpus(self) -> list[OtherGpu]:
        """The cheapest fleet on each other GPU, with the plan's replicas and settings, and its storage or none."""
        search, fleet = self._search, self._best.candidate
        holds_for_one_gpu = self._system.gpu_price or self._system.ownership or self._system.kv_tokens
        if len({serving.gpu for serving in self._space.servings}) > 1 or self._space.nodes or holds_for_one_gpu:
            return []
        space, plans = fleet.with_any_nodes(), {}
        space = replace(space, sizes={name: tuple(dict.fromkeys((NONE, size))) for name, size in fleet.storage})
        for gpu in self._catalog.gpus:
            serving = fleet.serving._replace(gpu=gpu)
            if gpu != self._layout.node.gpu.name and search.fits(space, serving):
                plans[gpu] = find(search, replace(space, servings=(serving,)), self._limits).plan
        return [{**self._row(gpu, plan), "gpu": gpu, "plan": plan.figures} for gpu, plan in plans.items() if plan]


def _evaluate(run: SimulationRun) -> Evaluation:
    return evaluate(run, Bounds(run.layout.runner, run.layout.system))
