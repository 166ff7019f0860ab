"""How the cheapest fleet would change with more storage, other prices, another policy or other GPUs."""

from dataclasses import replace
from itertools import product

from mrc.catalog.system import System
from mrc.catalog.systems import with_every_tier, with_tier
from mrc.fleet.routing import parse_router
from mrc.fleet.setup import FleetSetup
from mrc.planning.branch_and_bound import find
from mrc.planning.evaluation import Plan, evaluate_alone
from mrc.planning.preparation import with_larger_blocks
from mrc.planning.result import NextTib, Opportunity, OtherGpu, PriceCase
from mrc.planning.search import Search
from mrc.planning.space import NONE, PARTS
from mrc.planning.stress import case_row
from mrc.planning.targets import Latencies
from mrc.planning.trials import Conditions
from mrc.pricing.bill import Bill, NodeTime, per_month
from mrc.pricing.node import GB
from mrc.results import Row, ratio

_TIB = 2**40
_LEAST_SAMPLES = 8
_PRICE_SWINGS = {"30% cheaper": 0.7, "30% dearer": 1.3}
_UNSHIPPED_POLICY = "hazard"


class SensitivityChecks:
    def __init__(self, search: Search, best: Plan, limits: Latencies) -> None:
        self._search, self._best, self._limits = search, best, limits
        self._space, self._layout = best.candidate.space, search.layout(best.candidate)
        self._system, self._catalog = self._layout.system, search.setup.catalog
        self._simulator, bounds = search.replayer.traffic(self._system)
        self._is_recorded = parse_router(self._system.router).name == "recorded"
        self._duration_s = (best.bill.duration_s or 0.0) if self._system.scheduler.clients else bounds.duration_s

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
        run = self._search.run(system, self._simulator)
        before, after = self._best.figures, evaluate_alone(run).figures
        tier = next(tier for tier in run.layout.tiers if tier.name == name)
        saved_time = NodeTime(before["work_node_s"] - after["work_node_s"])
        saved = Bill(self._layout.node, saved_time, ownership=system.ownership)
        saved_usd, wear_usd = (
            (per_month(usd, self._duration_s) or 0.0) / tier.instances
            for usd in (saved.usd, (after["cost_parts"]["wear"] or 0.0) - (before["cost_parts"]["wear"] or 0.0))
        )
        # Wear is further drives, so it goes with the price.
        paid_gb = _TIB / GB + max(0.0, ratio(wear_usd, tier.hardware.usd_per_gb_month) or 0)
        price = self._space.prices.get(name, tier.hardware.usd_per_gb_month)
        rent_usd = (price or 0.0) * _TIB / GB
        return NextTib(
            tier=name,
            hit_ratio_gain=(after["hit_ratio"] or 0.0) - (before["hit_ratio"] or 0.0),
            ttft_p99_s=after["ttft_p99_s"],
            worth_usd_per_month=saved_usd,
            wear_usd_per_month=wear_usd,
            rent_usd_per_month=rent_usd,
            net_usd_per_month=saved_usd - rent_usd - wear_usd,
            break_even_usd_per_gb_month=max(0.0, saved_usd) / paid_gb,
            usd_per_gb_month=price,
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
        """The plan's hardware with `hazard` in every tier, as in no engine, on as few nodes as then suffice."""
        system = with_every_tier(self._system, policy=_UNSHIPPED_POLICY)
        simulator = with_larger_blocks(
            FleetSetup(self._search.setup.options, system).prepare(self._simulator.workload.trace)
        )
        found, can_shrink = (
            evaluate_alone(self._search.run(system, simulator)),
            not self._is_recorded and self._space.nodes is None,
        )
        while can_shrink and (nodes := found.figures["nodes"]) > 1:
            fewer = evaluate_alone(
                self._search.run(system.changed(nodes=min(nodes - 1, round(0.97 * nodes))), simulator)
            )
            if not fewer.meets(self._limits):
                break
            found = fewer
        saved_usd = self._best.usd_per_month - found.usd_per_month
        return {
            **case_row(_UNSHIPPED_POLICY, found, self._limits),
            "policy": _UNSHIPPED_POLICY,
            "saving_usd_per_month": saved_usd,
        }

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
        return [
            {**case_row(gpu, plan, self._limits), "gpu": gpu, "plan": plan.figures}
            for gpu, plan in plans.items()
            if plan
        ]
