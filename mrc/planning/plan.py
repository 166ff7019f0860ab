"""`mrc plan`."""

from contextlib import closing
from itertools import count
from typing import Literal

from mrc.analysis import summary
from mrc.analysis.simulation.describe import assumptions_of, rules_of
from mrc.fleet.caveats import expected_error
from mrc.fleet.prices import split_bill
from mrc.fleet.simulation import SimulationRun
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.commands import PlanOptions
from mrc.planning import caveats, frontier, savings
from mrc.planning.autoscaling import Autoscaling, autoscale
from mrc.planning.branch_and_bound import Found
from mrc.planning.engines import settings_for
from mrc.planning.evaluation import Plan
from mrc.planning.margin import sample_count
from mrc.planning.planner import Planner
from mrc.planning.plugin import with_plugin
from mrc.planning.preparation import complete_space, prepare, set_up
from mrc.planning.replays import Replays
from mrc.planning.result import Comparison, Limit, PlannedFleet, PlanResult
from mrc.planning.search import Search
from mrc.planning.sensitivity import SensitivityChecks
from mrc.planning.stress import stress
from mrc.planning.targets import TPOT, TTFT, Percentile
from mrc.planning.trials import Replayer
from mrc.progress import task
from mrc.results import Row, ratio


def plan_fleet(options: PlanOptions) -> tuple[PlanResult, Planner]:
    (setup, space, bought), numbers = set_up(options), count(1)
    replayer = Replayer(prepare(setup, load_if_it_fits(options.trace, setup.read), options))
    with task("Replaying fleets") as advance:
        progress = options.progress or advance
        replays = Replays(replayer, options.threads, options.scheduler, lambda: progress(next(numbers), None))
        with closing(replays):
            search = Search(replays, exhaustive=options.exhaustive)
            planner = Planner(search, complete_space(search, space, options), options)
            return _describe(planner, bought), planner


def _describe(planner: Planner, purchase: dict[str, float]) -> PlanResult:
    search, best, chosen, limits = planner.search, planner.best, planner.chosen, planner.limits
    options, found, rival = planner.options, planner.recommended, planner.without_offload
    layout, is_met = search.layout(chosen.candidate), best.meets(limits)
    run, margin = SimulationRun(layout, timed=True), planner.recommender.describe(best, found) if found else None
    checks, is_checked = SensitivityChecks(search, best, limits), options.trust and is_met
    error = expected_error(layout)
    slower = (
        planner.recommender.if_slower(chosen, resizes=options.trust and not planner.space.is_recorded) if found else ()
    )

    def row(plan: Plan) -> PlannedFleet:
        return search.describe(plan, limits)

    return PlanResult(
        trace=summary.describe_trace(layout.workload, layout.scale),
        rules=rules_of(search.replayer.traffic(layout.system).simulator, layout, timed=True),
        assumptions=assumptions_of(layout),
        target={"ttft_p99_s": limits.get(TTFT), "tpot_p99_s": limits.get(TPOT), "is_knee": planner.is_knee},
        meets_target=is_met,
        binds=None if is_met else caveats.bottleneck(search, best, limits),
        recommended=row(chosen) if found else None,
        margin=margin,
        comparison=_comparison(planner, purchase) if found else None,
        best=row(best),
        baseline=row(planner.baseline),
        hbm_kv_router=row(rival) if rival else None,
        hbm_recommended=row(plan) if (plan := planner.recommended_without_offload) else None,
        frontier=list(map(row, frontier.undominated([best, *planner.tried], limits))),
        saving=_saving(planner, purchase) if is_met else None,
        limits=[_limit(key, limit_s, chosen) for key, limit_s in limits.items()],
        by_tenant=split_bill(run, "tenant", chosen.bill),
        by_class=split_bill(run, "class", chosen.bill),
        autoscaling=_autoscaling(planner) if found else None,
        settings=settings_for(layout),
        expected_error=error,
        if_slower=list(slower),
        next_tib=checks.next_tib() if is_checked else [],
        stress=list(stress(search, chosen, rival, limits)) if is_checked else [],
        prices=checks.prices() if is_checked else [],
        resampled=checks.resampled(sample_count(options.confidence)) if is_checked else None,
        opportunity=checks.opportunity() if is_checked else None,
        plugin=with_plugin(planner) if is_checked and found else None,
        other_gpus=checks.other_gpus() if is_checked else [],
        # Last, since the checks too replay, and may cut a search short.
        search=_describe_search(planner),
        warnings=[
            *caveats.trace_warnings(search),
            *layout.warnings,
            *chosen.warnings,
            *caveats.slow_tier_warning(search, best),
            *caveats.option_warnings(options, is_recorded=planner.space.is_recorded),
            *caveats.search_warning(search, _gap_share(planner), margin),
            *(caveats.margin_warning(margin, options.spare) if is_met else []),
            *(caveats.model_error_warning(chosen, planner.promised, error) if found else []),
            *[caveats.BASELINE_MISSES] * (not planner.baseline.meets(limits)),
        ],
    )


def _limit(key: Percentile, limit_s: float, plan: Plan) -> Limit:
    measure, percent, class_name = key
    return Limit(
        measure=measure, percent=percent, class_name=class_name, limit_s=limit_s, value_s=plan.latencies_s[key]
    )


def _autoscaling(planner: Planner) -> Autoscaling | None:
    search, chosen, best = planner.search, planner.chosen, planner.best
    system, is_alike = search.layout(chosen.candidate).system, chosen.candidate.serving == best.candidate.serving
    day = autoscale(
        search.replayer.traffic(system).simulator,
        system,
        planner.limits.get(TTFT),
        planner.limits.get(TPOT),
        spare=planner.options.spare,
        headroom=max(1, chosen.figures["total_gpus"] / best.figures["total_gpus"]) if is_alike else 1,
        on_replay=search.replays.on_replay,
    )
    return day and day | {"simulate_args": search.arguments(chosen.candidate, **day["changes"])}


def _comparison(planner: Planner, purchase: dict[str, float]) -> Comparison | None:
    against: Literal["baseline", "hbm_recommended", "hbm_kv_router"]
    meeting = None
    if planner.has_sound_current:
        against, other = "baseline", planner.baseline
        meeting = planner.recommender.count_meeting(other) if planner.options.trust else None
    elif planner.is_knee:
        # Nobody would buy nodes only to match a p99 that they did not ask for.
        return None
    elif planner.recommended_without_offload:
        against, other = "hbm_recommended", planner.recommended_without_offload
    elif planner.without_offload:
        against, other = "hbm_kv_router", planner.without_offload
    else:
        return None
    saved_usd, bought = (
        other.usd_per_month - planner.chosen.usd_per_month,
        savings.pay_back(other, planner.chosen, purchase),
    )
    return Comparison(
        against=against,
        other_meeting_target=meeting,
        usd_per_month=saved_usd,
        share=ratio(saved_usd, other.usd_per_month),
        purchase_usd=bought["purchase_usd"],
        payback_months=bought["payback_months"],
    )


def _saving(planner: Planner, purchase: dict[str, float]) -> dict[str, float | None]:
    """Of `best` against `baseline`."""
    best, baseline, rival = planner.best, planner.baseline, planner.without_offload
    saving = savings.split_saving(planner.search, baseline, best, planner.limits)
    saving |= savings.pay_back(baseline, best, purchase) | (
        {} if baseline.meets(planner.limits) else {"payback_months": None}
    )
    rival_usd = rival.usd_per_month if rival else 0.0
    return saving | {"share_over_hbm_kv_router": ratio(rival_usd - best.usd_per_month, rival_usd)}


def _describe_search(planner: Planner) -> Row:
    space, search = planner.space, planner.search
    return {
        "replays": search.replays.count,
        "sizes": space.sizes,
        "settings": {"ttl": ("none",), **space.settings} if planner.options.vary is None else space.settings,
        "layouts": len(space.servings),
        "has_current": planner.options.current is not None,
        "exhaustive": search.exhaustive,
        "cut_short": search.was_cut_short,
        "gap_share": _gap_share(planner),
    }


def _gap_share(planner: Planner) -> float | None:
    return Found(planner.best if planner.best.meets(planner.limits) else None, planner.untried_usd).gap_share
