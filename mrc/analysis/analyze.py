"""`mrc analyze`: hits, bytes and dollars for each policy and size."""

from collections.abc import Callable
from typing import Any

from mrc.analysis import summary
from mrc.analysis.comparison import GROUPED_BY, Groups
from mrc.analysis.costs import PrefixPricing
from mrc.analysis.explorer import explore, priced_point
from mrc.analysis.large.route import analyze_past_memory
from mrc.analysis.over_time import Windows, describe_lifetimes
from mrc.analysis.result import AnalysisResult, Findings, Measured, make_result
from mrc.analysis.setup import AnalysisSetup, PreparedTrace
from mrc.analysis.token_loop.analysis import with_weights
from mrc.ingest.paths import as_inputs
from mrc.jit.arrays import Array
from mrc.options.analysis import AnalysisOptions
from mrc.policies.workload import PrefixWorkload
from mrc.progress import counting
from mrc.replay.capacities import Capacity, in_first_unit
from mrc.results import Row

Progress = Callable[[int, int], None]


def analyze_cache(
    trace: Any, options: AnalysisOptions, progress: Progress | None = None, *, with_explorer: bool = False
) -> AnalysisResult:
    """`progress` is called with the number of finished and of all (policy, size) pairs, or past memory, rows."""
    inputs, setup = as_inputs(trace), AnalysisSetup(options)
    if (result := analyze_past_memory(inputs, setup, progress)) is not None:
        return result
    prepared = PreparedTrace(setup, setup.load(inputs))
    capacities = prepared.capacities(options.sizes)
    explorer = explore(prepared.runner, prepared.hardware) if with_explorer and prepared.hardware.nodes == 1 else None
    found = _measure(prepared, capacities, progress, explorer)
    return with_weights(make_result(setup, capacities, found), prepared).changed(explorer=explorer)


def _measure(
    prepared: PreparedTrace, capacities: list[Capacity], progress: Progress | None, explorer: Row | None
) -> Findings:
    """The `explorer` gains a point for each size of each online policy."""
    setup, workload, pricing = prepared.setup, prepared.workload, prepared.pricing
    trace, demand, is_prefix = workload.trace, pricing.demand, isinstance(workload, PrefixWorkload)

    def in_phase(hits: Array) -> Array:
        return hits if demand is None or is_prefix else hits & demand

    windows, reuse = Windows(workload, demand), prepared.runner.reuse(capacities[0].in_bytes)
    groups = [Groups(trace, column, workload.first_scored_row, demand) for column in GROUPED_BY if trace.has(column)]
    pairs = [(policy, capacity) for policy in setup.with_baselines for capacity in capacities]
    measured: dict[str, list[Measured]] = {policy.text: [] for policy in setup.with_baselines}
    with counting("Policies and sizes", len(pairs), progress) as advance:
        for (policy, capacity), outcome in zip(pairs, prepared.run_all(pairs), strict=True):
            row = prepared.row(policy, capacity, outcome)
            if policy in setup.policies:
                hits = in_phase(outcome.hits)
                by_label = [group for column in groups for group in column.rows(hits)]
                measured[policy.text].append(Measured(row, windows.sums(hits), by_label))
                if explorer and isinstance(pricing, PrefixPricing) and not policy.is_offline:
                    # An engine's own blocks may not fill the size.
                    rented = capacity._replace(amount=row["capacity"], size_bytes=row["capacity_bytes"])
                    explorer["curves"].append({"policy": policy.text} | priced_point(pricing, rented, outcome))
            else:
                measured[policy.text].append(Measured(row))
            advance(1)
    return Findings(
        pricing,
        pricing.without_cache(),
        measured,
        reuse,
        trace=summary.describe_trace(workload, pricing.scale),
        rules=setup.rules.describe(workload) | prepared.routing,
        method={"name": "in-memory", "sample_rate": None, "left_out": []},
        windows=windows.with_unbounded(in_phase(reuse.seen_before)),
        lifetimes=describe_lifetimes(workload, reuse, pricing.scale, in_first_unit(capacities), pricing.total),
        engine_reported=summary.compare_with_engine(workload, reuse.seen_before),
        shows_no_sharing=summary.shows_no_sharing(workload),
        is_token_loop=prepared.loop is not None,
        trace_warnings=prepared.warnings,
    )
