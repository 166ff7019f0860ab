"""`mrc diagnose`."""

from typing import Any

import numpy as np

from mrc.files import PathLike
from mrc.policies.workload import PrefixWorkload
from mrc.studies import summary
from mrc.studies.command import recorded
from mrc.studies.diagnose.assumed import assume_system
from mrc.studies.diagnose.causes import find_causes
from mrc.studies.diagnose.locality import describe_locality
from mrc.studies.diagnose.text import Log
from mrc.studies.diagnose.walk import is_routed_in_time
from mrc.studies.explorer import explore
from mrc.studies.fleet import layout as layouts
from mrc.studies.fleet.describe import hardware_of
from mrc.studies.fleet.given import Given
from mrc.studies.fleet.trial import Trial
from mrc.studies.result import Result, Row, ratio
from mrc.studies.scoring import first_scored_row, scored_duration_s
from mrc.version import __version__

_PEAK_WINDOW_S = 60


@recorded
def diagnose(trace: Any, *, show_text: bool = False, html: PathLike | None = None, **options: Any) -> Result:
    """Rank why `trace` misses. It takes the options of `simulate` for the system, the counting rules and reading."""
    given = Given(options)
    given.check_output(html, trace)
    log = Log(trace, given.read, show_text=show_text)
    runner, warnings = given.prepare(log.trace)
    workload, is_assumed = runner.workload, not (options.get("system") or options.get("tier"))
    system, assumed = assume_system(given, runner) if is_assumed else (given.system, [])
    layout = given.lay_out(system, runner)
    trial, is_blind = (
        Trial(runner, layout, timed=is_routed_in_time(layout, runner)),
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
        "observed": _observed(trial),
    }
    if html is not None:
        from mrc.report.diagnosis import write_html

        document["explorer"] = explore(runner, hardware_of(layout, given.catalog))
        write_html(Result(document), html)
    return Result(document)


def _observed(trial: Trial) -> Row | None:
    """What the log's own counts say, whatever its prompts do. The cost is the elastic GPU time at those hits."""
    workload, work = trial.runner.workload, trial.layout.work
    if work is None:
        return None
    inputs, duration_s = work.input_tokens, scored_duration_s(workload)
    logged = workload.trace.numbers("cached_tokens", np.int64, -1)[trial.scored]
    hit_ratio = ratio(int(logged[logged >= 0].sum()), float(inputs[logged >= 0].sum()))
    cached = np.where(logged >= 0, np.minimum(logged, inputs), (hit_ratio or 0) * inputs)
    busy_s, peak = work.prefill_s(cached) + work.decode_s, None
    if workload.time_us is not None and (duration_s or 0) >= _PEAK_WINDOW_S:
        time_us = workload.time_us[trial.scored]
        peak = (
            int((np.searchsorted(time_us, time_us + _PEAK_WINDOW_S * 10**6) - np.arange(len(time_us))).max())
            / _PEAK_WINDOW_S
        )
    return {
        "hit_ratio": hit_ratio,
        "requests_per_s": ratio(len(inputs), duration_s),
        "peak_requests_per_s": peak,
        "input_tokens_per_s": ratio(float(inputs.sum()), duration_s),
        "output_tokens_per_s": ratio(work.output_tokens, duration_s),
        "busy_nodes": ratio(busy_s, duration_s),
        "usd": busy_s * trial.layout.node.usd_per_s,
        "usd_per_mtok": ratio(busy_s * trial.layout.node.usd_per_s, (float(inputs.sum()) + work.output_tokens) / 1e6),
    }
