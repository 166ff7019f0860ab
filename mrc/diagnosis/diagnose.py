"""`mrc diagnose`."""

from typing import Any

from mrc.analysis import summary
from mrc.analysis.explorer import explore
from mrc.analysis.simulation.result import hardware_of
from mrc.diagnosis.ablation import is_routed_in_time
from mrc.diagnosis.assumed import assume_system
from mrc.diagnosis.causes import find_causes
from mrc.diagnosis.locality import describe_locality
from mrc.diagnosis.observed import describe_observed
from mrc.diagnosis.text import Log
from mrc.files import PathLike
from mrc.fleet import layout as layouts
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.options.flags import recorded
from mrc.policies.workload import PrefixWorkload
from mrc.replay.scoring import first_scored_row
from mrc.results import Result, ratio
from mrc.version import __version__


@recorded
def diagnose(trace: Any, *, show_text: bool = False, html: PathLike | None = None, **options: Any) -> Result:
    """Rank why `trace` misses. It takes the options of `simulate` for the system, the counting rules and reading."""
    given = FleetSetup(options)
    given.check_output(html, trace)
    log = Log(trace, given.read, show_text=show_text)
    runner, warnings = given.prepare(log.trace)
    workload, is_assumed = runner.workload, not (options.get("system") or options.get("tier"))
    system, assumed = assume_system(given, runner) if is_assumed else (given.system, [])
    layout = given.lay_out(system, runner)
    trial, is_blind = (
        SimulationRun(runner, layout, timed=is_routed_in_time(layout, runner)),
        isinstance(workload, PrefixWorkload) and summary.shows_no_sharing(workload),
    )
    findings, checked = (
        ([], [])
        if is_blind
        else find_causes(given, system, runner, log, is_assumed=is_assumed and "nodes" not in given.options)
    )
    if assumed and not is_blind:
        warnings.append(
            f"No system was given, so this assumes {', '.join(assumed)}. Give --system or --tier for yours."
        )
    document = {
        "trace": summary.describe_trace(workload, layout.scale),
        "rules": given.rules.describe(workload) | {"ttl_s": system.ttl_s},
        "assumptions": layouts.describe(layout)
        | {"is_assumed": is_assumed, "seed": given.seed, "mrc_version": __version__},
        "warnings": [*log.warnings, *warnings, *layout.warnings],
        "hit_ratio": None if is_blind else ratio(trial.hits, trial.total),
        "ceiling_hit_ratio": None
        if is_blind
        else ratio(int(runner.reuse().seen_before[first_scored_row(workload) :].sum()), trial.total),
        "findings": findings,
        "checked": checked,
        "locality": None if is_blind else describe_locality(runner, layout),
        "observed": describe_observed(trial),
    }
    if html is not None:
        from mrc.report.diagnosis import write_html

        document["explorer"] = explore(runner, hardware_of(layout, given.catalog))
        write_html(Result(document), html)
    return Result(document)
