"""`mrc diagnose`."""

from mrc.analysis import summary
from mrc.analysis.simulation.describe import assumptions_of, explore_sizes, rules_of
from mrc.diagnosis.ablation import Ablation
from mrc.diagnosis.assumed import assume_system
from mrc.diagnosis.causes import find_causes
from mrc.diagnosis.locality import describe_locality
from mrc.diagnosis.observed import describe_observed
from mrc.diagnosis.result import DiagnosisResult
from mrc.diagnosis.text import Log
from mrc.fleet.caveats import service_warnings
from mrc.fleet.latency import check_budgets
from mrc.fleet.setup import FleetSetup
from mrc.options.commands import DiagnoseOptions
from mrc.results import ratio
from mrc.warnings import ResultWarning


def diagnose_misses(options: DiagnoseOptions) -> DiagnosisResult:
    setup = FleetSetup(options)
    check_budgets(setup.system, setup.catalog.tiers, timed=True)
    log = Log(options.trace, setup.read, show_text=options.show_text)
    simulator, is_assumed = setup.prepare(log.trace), not (options.system or options.tier)
    system, assumed = assume_system(simulator) if is_assumed else (setup.system, [])
    ablation = Ablation(simulator, system, is_assumed=is_assumed and options.nodes is None)
    run, layout, workload = ablation.first, ablation.first.layout, simulator.workload
    shows_reuse = not summary.shows_no_sharing(workload)
    findings, checked = find_causes(ablation, log) if shows_reuse else ([], [])
    warnings = [*log.warnings, *simulator.warnings]
    if assumed and shows_reuse:
        text = f"No system was given, so this assumes {', '.join(assumed)}. Give --system or --tier for yours."
        warnings.append(ResultWarning("assumed-system", text))
    seen_before = simulator.runner.reuse().seen_before[workload.first_scored_row :]
    ceiling = int((seen_before[~run.is_refused] if run.is_refused.any() else seen_before).sum())
    return DiagnosisResult(
        trace=summary.describe_trace(workload, layout.scale),
        rules=rules_of(simulator, layout, timed=run.is_timed),
        assumptions=assumptions_of(layout, is_assumed=is_assumed),
        warnings=warnings + layout.warnings + [found for found in service_warnings(run) if found.code == "refused"],
        hit_ratio=run.hit_ratio if shows_reuse else None,
        ceiling_hit_ratio=ratio(ceiling, run.total) if shows_reuse else None,
        findings=findings,
        checked=checked,
        locality=describe_locality(layout) if shows_reuse else None,
        observed=describe_observed(run),
        explorer=None if options.html is None else explore_sizes(layout, setup.catalog),
    )
