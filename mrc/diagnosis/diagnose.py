"""`mrc diagnose`."""

import numpy as np

from mrc.analysis import summary
from mrc.analysis.simulation.describe import assumptions_of, explore_sizes, rules_of
from mrc.diagnosis.ablation import Ablation, Gain
from mrc.diagnosis.assumed import assume_system
from mrc.diagnosis.causes import KINDS, find_causes
from mrc.diagnosis.locality import describe_locality
from mrc.diagnosis.observed import describe_observed, reported_over_time, with_omitted_zeros
from mrc.diagnosis.reported import Reports
from mrc.diagnosis.result import REPORTED_GAP, ColdMisses, DiagnosisResult
from mrc.diagnosis.text import Log
from mrc.diagnosis.variant import Variant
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
    trace, of_reports = with_omitted_zeros(log.trace)
    simulator, is_assumed = setup.prepare(trace), not (options.system or options.tier)
    first, reports, workload = Variant(simulator, setup.options), Reports.of(simulator), simulator.workload
    first, assumed = assume_system(first, reports) if is_assumed else (first, [])
    ablation = Ablation(first, is_assumed=is_assumed and options.nodes is None)
    run, layout, shows_reuse = first.run, first.run.layout, not summary.shows_no_sharing(workload)
    if shows_reuse:
        find_causes(ablation, log)
    if reports:
        _note_gap(ablation, reports)
    warnings = [*log.warnings, *simulator.warnings, *of_reports]
    if assumed and shows_reuse:
        text = f"No system was given, so this assumes {', '.join(assumed)}. Give --system or --tier for yours."
        warnings.append(ResultWarning("assumed-system", text))
    return DiagnosisResult(
        trace=summary.describe_trace(workload, layout.scale),
        rules=rules_of(simulator, layout, timed=run.is_timed),
        assumptions=assumptions_of(layout, is_assumed=is_assumed) | {"simulate_args": first.simulate_args},
        warnings=warnings + layout.warnings + [found for found in service_warnings(run) if found.code == "refused"],
        hit_ratio=first.hit_ratio if shows_reuse else None,
        ceiling_hit_ratio=ratio(int(first.seen_before.sum()), run.total) if shows_reuse else None,
        mended_hit_ratio=ablation.now.hit_ratio if shows_reuse else None,
        findings=ablation.ranked_findings(),
        cold_misses=_cold_misses(ablation) if shows_reuse else None,
        checked=ablation.checked(KINDS if shows_reuse else ()),
        locality=describe_locality(layout) if shows_reuse else None,
        observed=describe_observed(run),
        over_time=reported_over_time(run, first.seen_before if shows_reuse else None),
        explorer=None if options.html is None else explore_sizes(layout, setup.catalog),
    )


def _note_gap(ablation: Ablation, reports: Reports) -> None:
    first = ablation.first
    if not (gap := reports.gap(first.run.cached_tokens, is_assumed=ablation.is_assumed)):
        ablation.check(REPORTED_GAP)
        return
    got, expected = np.zeros((2, len(first.run.cached_tokens)))
    rows = gap.rows - gap.workload.first_scored
    got[rows], expected[rows] = gap.got, gap.expected
    gain = Gain(gap.lost, first.prefill_saved_s(got, expected), gap.since_s)
    ablation.note(REPORTED_GAP, gain, (gap.message, gap.remedy), True, **gap.evidence)


def _cold_misses(ablation: Ablation) -> ColdMisses:
    """What no earlier request had, even with the remedies."""
    now = ablation.now
    if now.run.outcome.prompts is None:
        return ablation.worth(now.run.total - int(now.seen_before.sum()), 0) | {"usd": None, "usd_per_month": None}
    inputs = now.run.served.input_tokens
    return ablation.worth(int((inputs - now.seen_before).clip(0).sum()), now.prefill_saved_s(now.seen_before, inputs))
