"""The whole result of one replay."""

from collections.abc import Iterator
from typing import Any

from mrc.analysis import summary
from mrc.analysis.costs import Hardware
from mrc.analysis.simulation import what_if
from mrc.catalog import Catalog
from mrc.fleet import latency as service
from mrc.fleet import layout as layouts
from mrc.fleet import traffic as paths
from mrc.fleet.costs import Ledger
from mrc.fleet.loop.hierarchy import WRITE_BACKLOG_LIMIT_S
from mrc.fleet.simulation import SimulationRun
from mrc.pricing.latency import effective_latency
from mrc.replay.scoring import Rules
from mrc.results import Row, ratio
from mrc.units import format_duration
from mrc.version import __version__
from mrc.warnings import ResultWarning


def hardware_of(layout: layouts.Layout, catalog: Catalog) -> Hardware:
    """The node with its first cache outside the GPUs, or with DRAM, for pricing one cache of any size."""
    outer = [placed.tier for placed in layout.placed if placed.capacity and not placed.tier.is_in_gpu]
    return Hardware(layout.node, outer[0] if outer else layout.node.attach(catalog.tier("dram")), None)


def describe_run(run: SimulationRun, rules: Rules, *, tipping: bool) -> dict[str, Any]:
    layout, ledger = run.layout, Ledger(run)
    tiers, links, budgets = paths.describe_tiers(run), paths.describe_links(run), service.judge_budgets(run)
    shares = [ratio(tier["hits"], run.hits) or 0.0 for tier in tiers]
    latency = effective_latency([placed.tier for placed in layout.placed], shares)
    prompts = run.outcome.prompts
    declined_tokens = 0 if prompts is None else int(prompts.prompts["declined_tokens"][run.scored].sum())
    return (
        {
            "trace": summary.describe_trace(run.runner.workload, layout.scale),
            "rules": rules.describe(run.workload) | {"timed": run.is_timed, "ttl_s": layout.system.ttl_s},
            "assumptions": layouts.describe(layout)
            | {"load_factor": run.load, "seed": layout.design.seed, "mrc_version": __version__},
            "warnings": [*layout.warnings, *run_warnings(run, tiers, links)],
            "nodes": layout.design.nodes,
            "hits": run.hits,
            "total": run.total,
            "hit_ratio": run.hit_ratio,
            "unserved": run.total - int(run.counts.sum()),
            "quicker_to_recompute": declined_tokens,
            "tiers": tiers,
            "links": links,
            "misses": paths.describe_misses(run),
            "miss_bytes_per_token": paths.miss_bytes_per_token(run),
            "duration_s": run.duration_s,
            "overloaded": run.is_overloaded,
            "tipping_load": what_if.tipping_load(run, ledger) if tipping else None,
            "misses_added_by_queueing": what_if.misses_added_by_queueing(run),
        }
        | service.describe_latency(run)
        | (latency if run.hits else dict.fromkeys(latency) | {"latency_parts": []})
        | ledger.describe()
        | {
            "classes": service.describe_classes(run),
            "budgets": budgets,
            "budgets_met": all(row["met"] for row in budgets),
            "over_time": service.describe_course(run),
            "by_hit_ratio": what_if.by_hit_ratio(run, ledger),
            "by_context": what_if.by_context(run),
        }
    )


def run_warnings(run: SimulationRun, tiers: list[Row], links: list[Row]) -> list[str]:
    return [ResultWarning(code, text) for code, text in _concerns(run, tiers, links)]


def _concerns(run: SimulationRun, tiers: list[Row], links: list[Row]) -> Iterator[tuple[str, str]]:
    times, scheduler, workload = run.times, run.outcome.scheduler, run.runner.workload
    if times is not None and run.is_overloaded:
        text = (
            f"The system is overloaded: work comes faster than it is done, and waits up to "
            f"{format_duration(times.wait_s.max())}. Its latencies depend on the trace's length, and it is billed "
            "until the backlog is gone."
        )
        yield "overloaded", text
    if times is not None and (failed := int(times.has_failed.sum())):
        yield "timed-out", f"{failed:,} requests timed out for good. Percentiles count each until it was given up."
    if scheduler is not None:
        room_blocks = scheduler.engine[0]["capacity_blocks"]
        if oversized := int((scheduler.requests["held_blocks"] > room_blocks).sum()):
            text = f"{oversized:,} requests are larger than HBM. An engine would refuse them; here each runs alone."
            yield "requests-exceed-hbm", text
        if not workload.trace.has("output_tokens"):
            yield "no-output-lengths", "The trace has no output lengths, so no time or memory goes to decoding."
    if summary.shows_no_sharing(workload):
        text = "The log has lengths but shows no sharing, so nothing hits. Model the sharing with `mrc synth --like`."
        yield "no-sharing", text
    if run.outcome.accesses is not None and not run.layout.design.tiers[-1].is_complete:
        text = (
            "No tier holds every object, so a miss of all tiers is read over the host link in tokens/s and dollars, "
            "and takes no time in a step. Add one, as --tier dram=all."
            if workload.has_modelled_times
            else "No tier holds every object, so a miss of all tiers takes no time here. Add one, as --tier nvme=all."
        )
        yield "no-backing-tier", text
    if not run.has_bytes:
        text = "The objects have no sizes, so bytes and dollars are null, and times are latencies alone."
        yield "no-object-sizes", f"{text} Give --object-size."
    for tier, placed in zip(tiers, run.layout.placed, strict=True):
        if (tier["drive_writes_per_day"] or 0) > (placed.tier.rated_drive_writes_per_day or 0):
            text = (
                f"{tier['name']} takes {tier['drive_writes_per_day']:,.1f} drive writes a day and is rated for "
                f"{placed.tier.rated_drive_writes_per_day:g}, so it wears out in "
                f"{format_duration(tier['lifetime_years'] * 365 * 86400)}."
            )
            yield "drive-wears-out", text
        if skipped := tier["steps_not_written"]:
            reason = f"its writes were over {WRITE_BACKLOG_LIMIT_S:g} s behind"
            yield "writes-skipped", f"{tier['name']} took nothing from {skipped:,} steps, as {reason}."
    for link in links:
        if (use := link["mean_use"] or 0) > 1:
            yield "link-saturated", f"The link of {link['name']} is asked for {use:.0%} of what it can carry."
