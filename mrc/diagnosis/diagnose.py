"""`mrc diagnose`."""

from mrc.analysis import summary
from mrc.analysis.explorer import explore
from mrc.analysis.simulation.result import hardware_of
from mrc.diagnosis.ablation import is_routed_in_time
from mrc.diagnosis.assumed import assume_system
from mrc.diagnosis.causes import find_causes
from mrc.diagnosis.locality import describe_locality
from mrc.diagnosis.observed import describe_observed
from mrc.diagnosis.text import Log
from mrc.fleet import layout as layouts
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.options.commands import DiagnoseOptions
from mrc.results import Result, ratio
from mrc.version import __version__
from mrc.warnings import ResultWarning


def diagnose_misses(options: DiagnoseOptions) -> Result:
    given = FleetSetup(options)
    log = Log(options.trace, given.read, show_text=options.show_text)
    runner, warnings = given.prepare(log.trace)
    workload, is_assumed = runner.workload, not (options.system or options.tier)
    system, assumed = assume_system(given, runner) if is_assumed else (given.system, [])
    layout = given.lay_out(system, runner)
    trial, is_blind = (
        SimulationRun(runner, layout, timed=is_routed_in_time(layout, runner)),
        summary.shows_no_sharing(workload),
    )
    findings, checked = (
        ([], [])
        if is_blind
        else find_causes(given, system, runner, log, is_assumed=is_assumed and options.nodes is None)
    )
    if assumed and not is_blind:
        text = f"No system was given, so this assumes {', '.join(assumed)}. Give --system or --tier for yours."
        warnings.append(ResultWarning("assumed-system", text))
    document = {
        "trace": summary.describe_trace(workload, layout.scale),
        "rules": given.rules.describe(workload) | {"ttl_s": system.ttl_s},
        "assumptions": layouts.describe(layout)
        | {"is_assumed": is_assumed, "seed": given.seed, "mrc_version": __version__},
        "warnings": [*log.warnings, *warnings, *layout.warnings],
        "hit_ratio": None if is_blind else ratio(trial.hits, trial.total),
        "ceiling_hit_ratio": None
        if is_blind
        else ratio(int(runner.reuse().seen_before[workload.first_scored_row :].sum()), trial.total),
        "findings": findings,
        "checked": checked,
        "locality": None if is_blind else describe_locality(runner, layout),
        "observed": describe_observed(trial),
    }
    if options.html is not None:
        document["explorer"] = explore(runner, hardware_of(layout, given.catalog))
    return Result(**document)
