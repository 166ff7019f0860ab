"""One system under one trace, across tiers, links, nodes and time."""

from mrc.analysis import summary
from mrc.analysis.explorer import explore
from mrc.analysis.simulation import what_if
from mrc.analysis.simulation.result import describe_run, hardware_of
from mrc.fleet import latency as service
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun, can_be_timed
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.commands import SimulateOptions
from mrc.results import Result
from mrc.warnings import ResultWarning


def simulate_fleet(options: SimulateOptions) -> Result:
    given, observed = FleetSetup(options), options.observed_hit_rate
    runner, warnings = given.prepare(load_if_it_fits(options.trace, given.read))
    workload, layout = runner.workload, given.lay_out(given.system, runner)
    timed = not options.untimed and can_be_timed(workload)
    if not (timed or options.untimed):
        text = "Without times, requests are served one at a time, as with --untimed."
        warnings.append(ResultWarning("untimed", text))
    service.check_budgets(layout, timed=timed)
    trial = SimulationRun(runner, layout, timed=timed, load=options.load_factor)

    document = describe_run(trial, given.rules, tipping=options.tipping)
    document["assumptions"] |= given.loop.describe() if given.loop else {}
    if observed is None and workload.trace.has("cached_tokens"):
        observed = (summary.compare_with_engine(workload, runner.reuse().seen_before) or {}).get("hit_ratio")
    document["observed"] = None if observed is None else what_if.explain_observed(trial, given, observed)
    document["warnings"][:0] = [text for text in warnings if not (trial.duration_s and "duration is unknown" in text)]
    if options.html is not None:
        document["explorer"] = explore(runner, hardware_of(layout, given.catalog))
    return Result(**document)
