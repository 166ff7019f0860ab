"""The whole result of one replay."""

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
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.latency import effective_latency
from mrc.replay.scoring import Rules
from mrc.results import Row, ratio
from mrc.units import format_duration
from mrc.version import __version__


def hardware_of(layout: layouts.Layout, catalog: Catalog) -> Hardware:
    """The node with its first cache outside the GPUs, or with DRAM, for pricing one cache of any size."""
    outer = [own.tier for own in layout.placed if own.capacity and not own.tier.is_in_gpu]
    return Hardware(layout.node, outer[0] if outer else layout.node.attach(catalog.tier("dram")), None)


def describe_trial(trial: SimulationRun, rules: Rules, *, tipping: bool) -> dict[str, Any]:
    layout, ledger = trial.layout, Ledger(trial)
    tiers, links, budgets = paths.describe_tiers(trial), paths.describe_links(trial), service.judge_budgets(trial)
    shares = [ratio(tier["hits"], trial.hits) or 0.0 for tier in tiers]
    latency = effective_latency([own.tier for own in layout.placed], shares)
    prompts = trial.outcome.prompts
    return (
        {
            "trace": summary.describe_trace(trial.runner.workload, layout.scale),
            "rules": rules.describe(trial.workload) | {"timed": trial.is_timed, "ttl_s": layout.system.ttl_s},
            "assumptions": layouts.describe(layout)
            | {"load_factor": trial.load, "seed": layout.design.seed, "mrc_version": __version__},
            "warnings": [*layout.warnings, *trial_warnings(trial, tiers, links)],
            "nodes": layout.design.nodes,
            "hits": trial.hits,
            "total": trial.total,
            "hit_ratio": ratio(trial.hits, trial.total),
            "unserved": trial.total - int(trial.counts.sum()),
            "quicker_to_recompute": 0
            if prompts is None
            else int(prompts.prompts["declined_tokens"][trial.scored].sum()),
            "tiers": tiers,
            "links": links,
            "misses": paths.describe_misses(trial),
            "miss_bytes_per_token": paths.miss_bytes_per_token(trial),
            "duration_s": trial.duration_s,
            "overloaded": trial.is_overloaded,
            "tipping_load": what_if.tipping_load(trial, ledger) if tipping else None,
            "misses_added_by_queueing": what_if.misses_added_by_queueing(trial),
        }
        | service.describe_latency(trial)
        | (latency if trial.hits else dict.fromkeys(latency) | {"latency_parts": []})
        | ledger.describe()
        | {
            "classes": service.describe_classes(trial),
            "budgets": budgets,
            "budgets_met": all(row["met"] for row in budgets),
            "over_time": service.describe_course(trial),
            "by_hit_ratio": what_if.by_hit_ratio(trial, ledger),
            "by_context": what_if.by_context(trial),
        }
    )


def trial_warnings(trial: SimulationRun, tiers: list[Row], links: list[Row]) -> list[str]:
    found, times, scheduler, workload = [], trial.times, trial.outcome.scheduler, trial.runner.workload
    if times is not None and trial.is_overloaded:
        found.append(
            f"The system is overloaded: work comes faster than it is done, and waits up to "
            f"{format_duration(times.wait_s.max())}. Its latencies depend on the trace's length, and it is billed "
            "until the backlog is gone."
        )
    if times is not None and (failed := int(times.has_failed.sum())):
        found.append(f"{failed:,} requests timed out for good. Percentiles count each until it was given up.")
    if scheduler is not None:
        room_blocks = scheduler.engine[0]["capacity_blocks"]
        if oversized := int((scheduler.requests["held_blocks"] > room_blocks).sum()):
            found.append(
                f"{oversized:,} requests are larger than HBM. An engine would refuse them; here each runs alone."
            )
        if not workload.trace.has("output_tokens"):
            found.append("The trace has no output lengths, so no time or memory goes to decoding.")
    if isinstance(workload, PrefixWorkload) and summary.shows_no_sharing(workload):
        found.append(
            "The log has lengths but shows no sharing, so nothing hits. Model the sharing with `mrc synth --like`."
        )
    if trial.outcome.accesses is not None and not trial.layout.design.tiers[-1].is_complete:
        found.append(
            "No tier holds every object, so a miss of all tiers is read over the host link in tokens/s and dollars, "
            "and takes no time in a step. Add one, as --tier dram=all."
            if workload.has_modelled_times
            else "No tier holds every object, so a miss of all tiers takes no time here. Add one, as --tier nvme=all."
        )
    if not trial.has_bytes:
        found.append(
            "The objects have no sizes, so bytes and dollars are null, and times are latencies alone. "
            "Give --object-size."
        )
    for tier, own in zip(tiers, trial.layout.placed, strict=True):
        if (tier["drive_writes_per_day"] or 0) > (own.tier.rated_drive_writes_per_day or 0):
            found.append(
                f"{tier['name']} takes {tier['drive_writes_per_day']:,.1f} drive writes a day and is rated for "
                f"{own.tier.rated_drive_writes_per_day:g}, so it wears out in "
                f"{format_duration(tier['lifetime_years'] * 365 * 86400)}."
            )
        if tier["steps_not_written"]:
            found.append(
                f"{tier['name']} took nothing from {tier['steps_not_written']:,} steps, as its writes were over "
                f"{WRITE_BACKLOG_LIMIT_S:g} s behind."
            )
    found += [
        f"The link of {link['name']} is asked for {link['mean_use']:.0%} of what it can carry."
        for link in links
        if (link["mean_use"] or 0) > 1
    ]
    return found
