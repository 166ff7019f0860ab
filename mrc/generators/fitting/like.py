"""`mrc synth --like`: checking the real trace, and saying how far the fitted recipe can be trusted."""

from dataclasses import replace
from pathlib import PurePath

import numpy as np

from mrc.errors import MrcError
from mrc.generators.fitting.fit import Fit, fit
from mrc.generators.overlay import overlay
from mrc.generators.recipe import Recipe
from mrc.options.tables import in_range
from mrc.trace import PrefixTrace, Provenance, Trace
from mrc.units import format_duration
from mrc.warnings import ResultWarning

_FEWEST_REQUESTS, _FEW_REQUESTS = 10, 1000
_POOR_MEAN_POINTS, _POOR_WORST_POINTS = 3, 5


def fittable(trace: Trace, rate: float | None) -> PrefixTrace:
    """The trace, with even times at `rate` if it has none of its own."""
    if not isinstance(trace, PrefixTrace):
        raise MrcError(f"{trace.origin}: --like needs LLM requests, and this trace holds accesses to objects.")
    if len(trace) < _FEWEST_REQUESTS:
        raise MrcError(
            f"{trace.origin}: {len(trace)} requests are too few to fit a recipe to. It takes {_FEWEST_REQUESTS}, and "
            f"{_FEW_REQUESTS:,} or more for a good fit."
        )
    if has_times(trace):
        return trace
    if rate is None:
        raise MrcError(f"{trace.origin}: the trace has no times, or only one. Give its requests a second with --rate.")
    table = trace.table.drop_columns(["time_s"] if trace.has("time_s") else [])
    time_s = np.arange(len(trace)) / in_range(rate, 1e-3, 10**6, "rate")
    return replace(trace, table=table.add_column(0, "time_s", [time_s]))


def has_times(trace: Trace) -> bool:
    return bool(np.ptp(trace.numbers("time_s", np.float64)) >= 0.001)


def has_paths(trace: PrefixTrace) -> bool:
    return bool(trace.paths()[2].any())


def with_sharing(trace: PrefixTrace, donor: Recipe, donor_origin: str) -> PrefixTrace:
    source = f"the first workload of {donor_origin}" if len(donor.workloads) > 1 else donor_origin
    assumed = (
        f"Times and lengths are those of {trace.origin}, but the sharing is assumed: it comes from {source}. "
        "Hit rates follow from that assumption, not from the log."
    )
    assumed += " The log's own sharing is set aside; to fit a recipe to it, name no recipe." * has_paths(trace)
    provenance = Provenance(format="synth", estimated=True, warnings=(ResultWarning("assumed-sharing", assumed),))
    return PrefixTrace(overlay(trace, donor), provenance, trace.origin)


def fit_with_warnings(trace: PrefixTrace) -> tuple[Fit, list[ResultWarning]]:
    fitted = fit(trace)
    name = PurePath(trace.origin).name.encode(errors="replace").decode()
    duration = format_duration(float(np.ptp(trace.numbers("time_s", np.float64))))
    fitted.document["summary"] = f"Fitted to {name}: {len(trace):,} requests over {duration}"
    fitted.document["summary"] += ", whose sharing was estimated or assumed" * trace.provenance.estimated
    warnings = [
        ResultWarning("source-trace", f"In the trace that the recipe is fitted to: {warning}")
        for warning in trace.provenance.coded_warnings
    ]
    if len(trace) < _FEW_REQUESTS:
        text = f"The recipe is fitted to only {len(trace):,} requests, so its numbers are rough."
        warnings.append(ResultWarning("few-requests-to-fit", text))
    errors = fitted.errors
    if errors["lru_mean_points"] > _POOR_MEAN_POINTS or errors["ttl_worst_points"] > _POOR_WORST_POINTS:
        text = (
            f"The recipe is a poor fit: its hit ratio is off by {errors['lru_mean_points']:.1f} points on average "
            f"over sizes, and by up to {errors['ttl_worst_points']:.1f} over TTLs. If the trace mixes unlike "
            "traffic, fit each part alone and put their workloads in one recipe."
        )
        warnings.append(ResultWarning("poor-fit", text))
    return fitted, warnings
