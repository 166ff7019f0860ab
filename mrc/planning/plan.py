"""`mrc plan`."""

from contextlib import closing
from dataclasses import replace
from itertools import count

from mrc.analysis import summary
from mrc.analysis.simulation.describe import assumptions_of, rules_of
from mrc.fleet.caveats import expected_error
from mrc.fleet.prices import split_bill
from mrc.fleet.routing import parse_router
from mrc.fleet.simulation import SimulationRun
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.commands import PlanOptions
from mrc.planning import caveats, frontier, savings
from mrc.planning.autoscaling import Autoscaling, autoscale
from mrc.planning.branch_and_bound import find
from mrc.planning.engines import settings_for
from mrc.planning.evaluation import Plan
from mrc.planning.margin import Recommender, sample_count
from mrc.planning.preparation import complete_space, prepare, set_up
from mrc.planning.replays import Replays
from mrc.planning.result import Comparison, Limit, PlannedFleet, PlanResult
from mrc.planning.search import Search
from mrc.planning.sensitivity import SensitivityChecks
from mrc.planning.serving import Serving
from mrc.planning.space import Candidate, Space, varied_dimensions
from mrc.planning.targets import TPOT, TTFT, limits_of
from mrc.planning.trials import Replayer
from mrc.progress import task
from mrc.results import Row, ratio
from mrc.warnings import ResultWarning

#: The last is named for a fleet that needs no router.
_CACHE_AWARE_ROUTERS = ("sticky", "cache-aware", "kv-aware")


def plan_fleet(options: PlanOptions) -> tuple[PlanResult, "Planner"]:
    (setup, space, bought), numbers = set_up(options), count(1)
    replayer = Replayer(prepare(setup, load_if_it_fits(options.trace, setup.read), options))
    with task("Replaying fleets") as advance:
        progress = options.progress or advance
        replays = Replays(replayer, options.threads, options.scheduler, lambda: progress(next(numbers), None))
        with closing(replays):
            search = Search(replays, exhaustive=options.exhaustive)
            planner = Planner(search, complete_space(search, space, options), options)
            return planner.describe(bought), planner


class Planner:
    def __init__(self, search: Search, space: Space, options: PlanOptions) -> None:
        self.search, self._options, base = search, options, space.base
        targets_s = ((targets or {}).get("*") for targets in (options.ttft_p99_s, options.tpot_p99_s))
        self._limits = self._promised = limits_of(base, *targets_s)
        self._is_knee = not (options.ttft_p99_s or options.tpot_p99_s)
        reference = self._reference(space)
        if space.nodes is None and "nodes" not in varied_dimensions(options):
            space = replace(space, nodes=(self._cheapest_or_nearest(reference).candidate.nodes,))
        self._space = space
        knee = self._knee() if self._is_knee else None
        self._limits = {**self._limits, TTFT: knee.p99_s} if knee else self._limits
        found, self._untried_usd = find(search, space, self._limits, known=knee)
        self.best = found or frontier.nearest(search, space, self._limits)
        if options.current is not None and (base.nodes or base.nodes_by_hour):
            # A count of 0 keeps the system's own, which may go by the hour.
            current = Candidate(reference, reference.servings[0], 0 if base.nodes_by_hour else base.nodes or 0)
            (self.baseline,) = search.plan_all([current])
        else:
            self.baseline = self._cheapest_or_nearest(reference)
        # A logged placement holds only for the logged requests and nodes.
        self._is_recorded = "recorded" in (
            parse_router(name).name for name in space.settings.get("router", [base.router])
        )
        margins = (0.0, 0) if self._is_recorded else (options.confidence, options.spare)
        self._recommender = Recommender(search, space, self._limits, self._promised, *margins)
        self._recommended = self._recommender.recommend(self.best) if self.best.meets(self._limits) else None
        #: The fleet that the plan leads with.
        self.chosen = self._recommended.plan if self._recommended else self.best

    def _reference(self, space: Space) -> Space:
        """The current system, or else HBM-only nodes behind a round-robin router."""
        if self._options.current is None:
            return space.hbm_only(["round-robin"], [_plainest(space)])
        own = Serving(is_disaggregated=bool(space.base.prefill_nodes))
        return Space(space.base, None, (space.base.prefill_nodes,), (own,), prices=space.prices)

    def _cheapest_or_nearest(self, space: Space) -> Plan:
        return find(self.search, space, self._limits).plan or frontier.nearest(self.search, space, self._limits)

    def _knee(self) -> Plan | None:
        """Among the plainest replicas on each GPU. The search then finds the cheapest fleet that is as quick."""
        space, knee, plans = self._space, None, []
        for gpu in dict.fromkeys(serving.gpu for serving in space.servings):
            on_gpu = replace(space, servings=tuple(serving for serving in space.servings if serving.gpu == gpu))
            plans += frontier.survey(self.search, space, _plainest(on_gpu))
        # The survey is coarse, and the knee may lie between its fleets.
        while (sound := frontier.undominated(plans, self._limits)) and knee is not frontier.knee(sound):
            knee = frontier.knee(sound)
            plans += self._neighbours(knee, (-1, 1, 2))
        return knee

    def _neighbours(self, plan: Plan, steps: tuple[int, ...]) -> list[Plan]:
        """The same on a few other numbers of nodes."""
        fleet = plan.candidate
        counts = self.search.counts(self._space, fleet.serving)["nodes"]
        others = [fleet.nodes + step for step in steps if fleet.nodes + step in counts]
        return self.search.plan_all([fleet._replace(nodes=nodes) for nodes in others])

    def describe(self, purchase: dict[str, float]) -> PlanResult:
        search, best, chosen, limits, found = self.search, self.best, self.chosen, self._limits, self._recommended
        layout, is_met, trust = search.layout(chosen.candidate), best.meets(limits), self._options.trust
        rival = self._without_offload()
        self._neighbours(best, (1, 2))
        in_space = [plan for plan in search.plans.values() if plan.candidate.space is self._space]
        checks, is_checked = SensitivityChecks(search, best, limits), trust and is_met
        run, samples = SimulationRun(layout, timed=True), sample_count(self._options.confidence)
        return PlanResult(
            trace=summary.describe_trace(layout.workload, layout.scale),
            rules=rules_of(search.replayer.traffic(layout.system).simulator, layout, timed=True),
            assumptions=assumptions_of(layout),
            target={"ttft_p99_s": limits.get(TTFT), "tpot_p99_s": limits.get(TPOT), "is_knee": self._is_knee},
            meets_target=is_met,
            binds=None if is_met else caveats.bottleneck(search, best, limits),
            recommended=found and self._row(chosen),
            margin=found and self._recommender.describe(best, found),
            comparison=self._comparison(rival, purchase),
            best=self._row(best),
            baseline=self._row(self.baseline),
            hbm_kv_router=self._row(rival) if rival else None,
            frontier=[self._row(plan) for plan in frontier.undominated([best, *in_space], limits)],
            saving=self._saving(rival, purchase) if is_met else None,
            limits=[
                Limit(
                    measure=key.measure,
                    percent=key.percent,
                    class_name=key.class_name,
                    limit_s=limit_s,
                    value_s=chosen.latencies_s[key],
                )
                for key, limit_s in limits.items()
            ],
            by_tenant=split_bill(run, "tenant", chosen.bill),
            by_class=split_bill(run, "class", chosen.bill),
            autoscaling=self._autoscaling() if found else None,
            settings=settings_for(layout),
            expected_error=expected_error(layout),
            if_slower=list(self._recommender.if_slower(chosen, resizes=trust and not self._is_recorded))
            if found
            else [],
            next_tib=checks.next_tib() if is_checked else [],
            stress=checks.growth(rival) + checks.faults(chosen) if is_checked else [],
            prices=checks.prices() if is_checked else [],
            resampled=checks.resampled(samples) if is_checked else None,
            opportunity=checks.opportunity() if is_checked else None,
            other_gpus=checks.other_gpus() if is_checked else [],
            # Last, since the checks too replay, and may cut a search short.
            search=self._describe_search(),
            warnings=[
                *caveats.trace_warnings(search),
                *layout.warnings,
                *chosen.warnings,
                *caveats.slow_tier_warning(search, best),
                *self._warnings(),
            ],
        )

    def _without_offload(self) -> Plan | None:
        """The cheapest HBM-only fleet behind a cache-aware router. It has prefill nodes only where the plan does."""
        may_split = self.best.candidate.serving.is_disaggregated or self.chosen.candidate.serving.is_disaggregated
        space = self._space.hbm_only(_CACHE_AWARE_ROUTERS, self._space.servings)
        servings = (one for one in space.servings if may_split or not one.is_disaggregated)
        usable = tuple(serving for serving in servings if self.search.fits(space, serving))
        return find(self.search, replace(space, servings=usable), self._limits).plan

    def _autoscaling(self) -> Autoscaling | None:
        search, fleet, best = self.search, self.chosen.candidate, self.best.candidate
        system, is_alike = search.layout(fleet).system, fleet.serving == best.serving
        day = autoscale(
            search.replayer.traffic(system).simulator,
            system,
            self._limits.get(TTFT),
            self._limits.get(TPOT),
            spare=self._options.spare,
            headroom=max(1, self.chosen.figures["total_gpus"] / self.best.figures["total_gpus"]) if is_alike else 1,
            on_replay=search.replays.on_replay,
        )
        return day and day | {"simulate_args": search.arguments(fleet, **day["changes"])}

    def _row(self, plan: Plan) -> PlannedFleet:
        is_met, arguments = plan.meets(self._limits), self.search.arguments(plan.candidate)
        return {**plan.figures, "meets_target": is_met, "broken": plan.broken, "simulate_args": arguments}

    def _comparison(self, rival: Plan | None, purchase: dict[str, float]) -> Comparison | None:
        if not self._recommended:
            return None
        if self._options.current is not None and self.baseline.meets(self._limits):
            return savings.compare("baseline", self.baseline, self.best, self.chosen, purchase)
        return savings.compare("hbm_kv_router", rival, self.best, self.chosen, purchase) if rival else None

    def _saving(self, rival: Plan | None, purchase: dict[str, float]) -> dict[str, float | None]:
        """Of `best` against `baseline`."""
        best, baseline, rival_usd = self.best, self.baseline, rival.usd_per_month if rival else 0.0
        saving = savings.split_saving(self.search, baseline, best, self._limits) | savings.pay_back(
            baseline, best, purchase
        )
        saving |= {} if baseline.meets(self._limits) else {"payback_months": None}
        return saving | {"share_over_hbm_kv_router": ratio(rival_usd - best.usd_per_month, rival_usd)}

    def _describe_search(self) -> Row:
        space, search = self._space, self.search
        return {
            "replays": search.replays.count,
            "sizes": space.sizes,
            "settings": space.settings,
            "layouts": len(space.servings),
            "has_current": self._options.current is not None,
            "exhaustive": search.exhaustive,
            "cut_short": search.was_cut_short,
            "gap_share": self._gap_share,
        }

    @property
    def _gap_share(self) -> float | None:
        """How much less than `best` a fleet that was not tried could cost. None if none was found to compare with."""
        if self._untried_usd is None:
            return 0.0
        return 1 - self._untried_usd / self.best.usd() if self.best.meets(self._limits) else None

    def _warnings(self) -> list[ResultWarning]:
        options, found = self._options, self._recommended
        margin = found and self._recommender.describe(self.best, found)
        return [
            *caveats.option_warnings(options, is_recorded=self._is_recorded),
            *caveats.search_warning(self.search, self._gap_share),
            *(caveats.margin_warning(margin, options.spare) if self.best.meets(self._limits) else []),
            *[caveats.BASELINE_MISSES] * (not self.baseline.meets(self._limits)),
        ]


def _plainest(space: Space) -> Serving:
    """The system's own if that can run."""
    return min(space.servings, key=lambda one: (one.is_disaggregated, len(one._replace(gpu=None).changes())))
