"""`mrc.plan`."""

from mrc.analysis.analyze import analyze_cache
from mrc.analysis.simulation.describe import describe_run, explore_sizes
from mrc.api.commands import command
from mrc.api.reports import check_report, write_report
from mrc.diagnosis.ablation import Ablation
from mrc.diagnosis.causes import find_causes
from mrc.diagnosis.variant import Variant
from mrc.fleet.simulation import SimulationRun
from mrc.options.analysis import AnalysisOptions
from mrc.options.commands import PlanOptions
from mrc.options.counting import CountingOptions
from mrc.options.serving import NodeOptions
from mrc.planning.models import FLEETS_SHOWN, ModelsReport, ModelsResult, plan_models
from mrc.planning.planner import Planner
from mrc.planning.result import PlanReport, PlanResult


@command(PlanOptions)
def plan(options: PlanOptions) -> PlanResult:
    """Find the cheapest fleet that meets a target, or one for each model of the log."""
    check_report(options)
    result, plans = plan_models(options)
    if options.html is None:
        return result
    reports = [_with_background(*planned) for planned in plans[:FLEETS_SHOWN]]
    if not isinstance(result, ModelsResult):
        write_report("plan", options, reports[0])
        return reports[0]
    from mrc.report.plan_html import of_models

    write_report("plan", options, result, of_models(result, reports))
    background = {name: value for name, value in reports[0].to_dict().items() if name not in result.to_dict()}
    return ModelsReport.of(result, **background)


def _with_background(result: PlanResult, planner: Planner) -> PlanReport:
    search, setup = planner.search, planner.search.setup
    best, baseline = (search.layout(plan.candidate) for plan in (planner.chosen, planner.baseline))
    simulator, of_baseline = (search.replayer.traffic(layout.system).simulator for layout in (best, baseline))
    node, counting = best.system.part(NodeOptions), setup.options.part(CountingOptions).changed(retain=None)
    one_cache = AnalysisOptions(**node.given, **counting.given, catalog=setup.options.catalog)
    one_cache = one_cache.changed(engine=best.node.engine)
    find_causes(ablation := Ablation(Variant(of_baseline, search.options(planner.baseline.candidate))))
    shown = [*result["frontier"], result.best, result.baseline, result.hbm_recommended, result.hbm_kv_router]
    return PlanReport.of(
        result,
        simulation=describe_run(simulator, SimulationRun(best, timed=True), tipping=True).to_dict(),
        analysis=analyze_cache(simulator.workload.trace, one_cache).to_dict(),
        explorer=explore_sizes(best, setup.catalog, (tier for fleet in shown if fleet for tier in fleet["tiers"])),
        findings=ablation.ranked_findings(),
    )
