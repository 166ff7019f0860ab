"""The whole result of one replay."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import msgspec

from mrc.analysis import summary
from mrc.analysis.costs import Hardware
from mrc.analysis.explorer import explore
from mrc.analysis.simulation import what_if
from mrc.analysis.simulation.result import SimulationResult
from mrc.catalog import Catalog
from mrc.fleet.caveats import expected_error, service_warnings
from mrc.fleet.costs import Ledger
from mrc.fleet.latency import describe_budgets, describe_classes, describe_latency, describe_windows
from mrc.fleet.layout import Layout
from mrc.fleet.loop.stack import WRITE_BACKLOG_LIMIT_S
from mrc.fleet.prices import prices_of, split_bill, token_counts
from mrc.fleet.requests import request_table
from mrc.fleet.rows import TierRow, TierSize
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import describe_links, describe_misses, describe_tiers, miss_bytes_per_token, wears_out
from mrc.fleet.work import gpu_blocks
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import usd_per_gpu_hour
from mrc.pricing.latency import effective_latency
from mrc.replay.scoring import scored_duration_s
from mrc.results import Row, ratio
from mrc.units import format_duration
from mrc.version import __version__
from mrc.warnings import ResultWarning


def explore_sizes(layout: Layout, catalog: Catalog, others: Iterable[TierSize] = ()) -> Row | None:
    """One cache of any size, priced as the node's first outside the GPUs, or else as DRAM.

    Among its sizes are those of the fleet's tiers, and of `others`.
    """
    outer = [tier.hardware for tier in layout.tiers if tier.capacity and not tier.hardware.is_in_gpu]
    price = usd_per_gpu_hour(layout.node.gpu, layout.system.ownership)
    node = replace(layout.node, gpu=msgspec.structs.replace(layout.node.gpu, usd_per_hour=price))
    hardware = Hardware(node, outer[0] if outer else node.attach(catalog.tier("dram")), None)
    tiers = [*(tier.describe() for tier in layout.tiers), *others]
    sizes = [(tier["size"], tier["capacity_bytes"]) for tier in tiers if tier["capacity"]]
    return explore(layout.runner, hardware, [(label, size) for label, size in sizes if label and size])


def assumptions_of(layout: Layout, **others: object) -> Row:
    return layout.describe() | others | {"seed": layout.params.seed, "mrc_version": __version__}


def rules_of(simulator: Simulator, layout: Layout, *, timed: bool) -> Row:
    rules = simulator.setup.rules.describe(layout.workload) | {"timed": timed, "ttl_s": layout.system.ttl_s}
    if not isinstance(layout.workload, PrefixWorkload):
        return rules
    options = layout.system.scheduler
    waits = timed and (options.arrival_rule != "think" or layout.workload.trace.has("think_s"))
    return rules | {
        "arrivals": options.arrival_rule if waits else "logged",
        "clients": options.clients if timed else None,
    }


def describe_run(
    simulator: Simulator,
    run: SimulationRun,
    *,
    tipping: bool,
    queueing: bool = True,
    warnings: Iterable[ResultWarning] = (),
) -> SimulationResult:
    """`tipping` and `queueing` ask for the figures that take further replays."""
    layout, ledger, prompts = run.layout, Ledger(run), run.outcome.prompts
    tiers, links, budgets, throughput = (
        describe_tiers(run),
        describe_links(run),
        describe_budgets(run),
        ledger.throughput(),
    )
    shares = [ratio(hits, run.hits) or 0.0 for hits in run.tier_hits]
    latency = effective_latency([tier.hardware for tier in layout.tiers], shares)
    bottleneck = ledger.bottleneck(links)
    token_loop = simulator.loop.describe() if simulator.loop else {}
    return SimulationResult(
        trace=summary.describe_trace(layout.workload, layout.scale),
        rules=rules_of(simulator, layout, timed=run.is_timed),
        assumptions=assumptions_of(layout, load_factor=run.load) | token_loop,
        warnings=run_warnings(run, tiers, warnings),
        nodes=layout.nodes,
        hits=run.hits,
        total=run.total,
        hit_ratio=run.hit_ratio,
        unserved=run.total - int(run.counts.sum()),
        refused_requests=int(run.is_refused.sum()),
        preempted_requests=int((run.preemptions > 0).sum()),
        preemptions=int(run.preemptions.sum()),
        recomputed_node_s=ledger.recomputed_s,
        quicker_to_recompute=0 if prompts is None else int(prompts.prompts["declined_tokens"][run.scored].sum()),
        tiers=tiers,
        links=links,
        node_groups=ledger.node_groups(),
        misses=describe_misses(run),
        miss_bytes_per_token=miss_bytes_per_token(run),
        duration_s=run.duration_s,
        overloaded=run.is_overloaded,
        bottleneck=what_if.with_binding_limit(bottleneck, simulator, run) if queueing else bottleneck,
        tipping_load=what_if.tipping_load(run, ledger) if tipping else None,
        misses_added_by_queueing=what_if.misses_added_by_queueing(run) if queueing else None,
        effective_latency_ns=latency["effective_latency_ns"] if run.hits else None,
        loaded_latency_ns=latency["loaded_latency_ns"] if run.hits else None,
        latency_parts=latency["latency_parts"] if run.hits else [],
        **(describe_latency(run) | ledger.totals()),
        output_tokens_per_s=throughput.get("decode_tokens_per_s"),
        expected_error=expected_error(layout),
        gpu_hours=ledger.bill.gpu_hours,
        cost_parts=ledger.cost_parts(),
        prices=prices_of(run, ledger.bill),
        tokens=token_counts(run),
        by_tenant=split_bill(run, "tenant", ledger.bill),
        by_class=split_bill(run, "class", ledger.bill),
        accounts=ledger.accounts(),
        node_time_s=ledger.time._asdict(),
        throughput=throughput,
        classes=describe_classes(run),
        budgets=budgets,
        budgets_met=all(row["met"] for row in budgets),
        over_time=describe_windows(run),
        by_hit_ratio=what_if.by_hit_ratio(run, ledger),
        by_context=what_if.by_context(run),
        observed=None,
        calibration=None,
        explorer=None,
        requests=request_table(run),
    )


def run_warnings(run: SimulationRun, tiers: list[TierRow], earlier: Iterable[ResultWarning]) -> list[ResultWarning]:
    """Behind the `earlier` ones of the trace. Steps that run back to back give a duration to a trace without any."""
    kept = [warning for warning in earlier if not (run.duration_s and warning.code == "unknown-duration")]
    said = {warning.code for warning in kept}
    concerns = (ResultWarning(code, text) for code, text in _concerns(run, tiers) if code not in said)
    return [*kept, *run.layout.warnings, *service_warnings(run), *concerns]


def _concerns(run: SimulationRun, tiers: list[TierRow]) -> Iterator[tuple[str, str]]:
    requests, workload = run.outcome.requests, run.layout.workload
    if requests is not None:
        room_blocks = gpu_blocks(run.layout.decode.params)
        if oversized := int(((requests["kv_blocks"] > room_blocks) & ~run.outcome.is_refused).sum()):
            text = f"{oversized:,} requests are larger than HBM. An engine would refuse them; here each runs alone."
            yield "requests-exceed-hbm", text
        if not workload.trace.has("output_tokens"):
            yield "no-output-lengths", "The trace has no output lengths, so no time or memory goes to decoding."
    if summary.shows_no_sharing(workload):
        text = "The log has lengths but shows no sharing, so nothing hits. Model the sharing with `mrc synth --like`."
        yield "lengths-only", text
    if run.outcome.accesses is not None and not run.layout.has_backing_store:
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
    for row, tier in zip(tiers, run.layout.tiers, strict=True):
        if wears_out(tier.hardware, row):
            text = (
                f"{tier.name} takes {row['drive_writes_per_day']:,.1f} drive writes a day and is rated for "
                f"{tier.hardware.rated_drive_writes_per_day:g}, so it wears out in "
                f"{format_duration((row['lifetime_years'] or 0) * 365 * 86400)}."
            )
            yield "drive-wears-out", text
        if skipped := row["steps_not_written"]:
            reason = f"its writes were over {WRITE_BACKLOG_LIMIT_S:g} s behind"
            yield "writes-skipped", f"{tier.name} took nothing from {skipped:,} steps, as {reason}."
    for number, link in enumerate(run.links):
        if run.link_busy_s(number) == run.duration_s and scored_duration_s(workload):
            yield "link-saturated", f"The link of {link.name} cannot keep up, and the fleet is billed until it is done."
