"""`mrc.plan`."""

from typing import Any

from mrc.analysis.analyze import analyze_cache
from mrc.analysis.explorer import explore
from mrc.analysis.simulation.result import describe_run, hardware_of
from mrc.api.commands import command, command_line
from mrc.api.reports import check_report, write_report
from mrc.diagnosis.causes import find_causes
from mrc.fleet.simulation import SimulationRun
from mrc.options.analysis import AnalysisOptions
from mrc.options.commands import PlanOptions
from mrc.options.counting import CountingOptions
from mrc.options.serving import NodeOptions
from mrc.planning.plan import Plan, plan_fleet
from mrc.results import Result


@command(PlanOptions)
def plan(options: PlanOptions) -> Result:
    """Find the cheapest fleet that meets a target."""
    check_report(options)
    found = plan_fleet(options)
    if options.html is None:
        return found.result
    from mrc.report.plan_html import as_html

    result = found.result.changed(**_background(found))
    write_report(options.html, as_html(result, command_line("plan", options)))
    return result


def _background(found: Plan) -> dict[str, Any]:
    """What the report shows beside the plan: its simulation, the trace's curves, and why the baseline misses."""
    _, search, best, baseline = found
    given, runner, layout = search.given, search.runner, search.layout(best.space, best.candidate)
    node, counting = layout.system.part(NodeOptions), given.options.part(CountingOptions).changed(retain=None)
    one_cache = AnalysisOptions(**node.given, **counting.given, catalog=given.options.catalog)
    findings, _ = find_causes(given, search.layout(baseline.space, baseline.candidate).system, runner)
    return {
        "simulation": describe_run(SimulationRun(runner, layout, timed=True), given.rules, tipping=True),
        "analysis": analyze_cache(runner.workload.trace, one_cache).to_dict(),
        "explorer": explore(runner, hardware_of(layout, given.catalog)),
        "findings": findings,
    }
