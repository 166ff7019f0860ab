"""What must be known to trust a plan, and why there is none."""

from collections.abc import Iterator

import numpy as np

from mrc.analysis import summary
from mrc.analysis.caveats import length_warnings
from mrc.analysis.over_time import Windows
from mrc.options.commands import PlanOptions
from mrc.planning.evaluation import LONGEST_REQUEST, Plan
from mrc.planning.result import Bottleneck, Margin
from mrc.planning.search import Search
from mrc.planning.targets import TTFT, Latencies, out_of_reach
from mrc.results import Row
from mrc.units import format_bytes, format_duration
from mrc.warnings import ResultWarning

_LEAST_FILLS = 4
BASELINE_MISSES = ResultWarning(
    "baseline-misses-target", "The baseline does not meet the target, so no saving is claimed against it."
)


def trace_warnings(search: Search) -> Iterator[ResultWarning]:
    simulator, workload = search.simulator, search.bounds.workload
    yield from simulator.warnings
    windows = Windows(workload, workload.steps.input_tokens).with_unbounded(simulator.runner.reuse().seen_before)
    yield from length_warnings(len(workload.steps) - workload.first_scored, windows)
    if summary.shows_no_sharing(workload) and all(warning.code != "lengths-only" for warning in simulator.warnings):
        text = "The log shows no sharing, so the plan counts on no hits. `mrc synth --like` can model some."
        yield ResultWarning("lengths-only", text)


def option_warnings(options: PlanOptions, *, is_recorded: bool) -> Iterator[ResultWarning]:
    if options.system is not None:
        yield ResultWarning("system-ignored", "A plan ignores `system`. To start from yours, give it as `current`.")
    if is_recorded:
        text = "The recorded router places only the logged requests on the logged nodes, so the plan has no margin."
        yield ResultWarning("no-margin", text)


def search_warning(search: Search, gap_share: float | None, margin: Margin | None) -> Iterator[ResultWarning]:
    if not search.was_cut_short:
        return
    doubt = "a fleet that meets the targets may exist"
    if gap_share is not None:
        doubt = f"a fleet that it did not try could cost up to {gap_share:.1%} less than the cheapest found"
        doubt = doubt if gap_share else "the fleets beside the cheapest may not be the best of their kind"
    if margin and margin["gap_share"]:
        doubt += f", and one with the margin up to {margin['gap_share']:.1%} less than the recommended"
    text = (
        f"The search was cut short, after {search.replays.count:,} replays in all, so {doubt}. Plan on the busiest "
        "hour (mrc convert --start, --end), narrow the choice with --nodes, --gpus, --tier or --router, or give "
        "--exhaustive."
    )
    yield ResultWarning("search-cut-short", text)


def margin_warning(margin: Margin | None, spare: int) -> Iterator[ResultWarning]:
    if margin is None:
        yield ResultWarning("no-margin", f"No fleet was found that meets the targets with {spare:,} of its nodes lost.")
    elif not margin["holds"]:
        text = (
            f"No fleet was found that holds with {margin['confidence']:.0%} confidence: the recommended one meets "
            f"the targets on {margin['meeting_target']} of {margin['samples']} resamplings. Loosen them, or let "
            "more vary."
        )
        yield ResultWarning("no-margin", text)


def model_error_warning(plan: Plan, limits: Latencies, error: Row) -> Iterator[ResultWarning]:
    """Of the limit that is nearest, as a share of the median error on measured fleets."""
    measured = error["nearest"] or {}
    errors = {key: measured[f"{key.measure}_median_error"] for key in limits if measured and plan.latencies_s[key]}
    slack = {key: limits[key] / plan.latencies_s[key] - 1 for key in errors}
    if near := [key for key in errors if slack[key] < errors[key]]:
        key = min(near, key=lambda key: slack[key] / errors[key])
        text = (
            f"The {key} misses its target if it is {slack[key]:.0%} above the modelled one, and on real GPUs the "
            f"model's {key.measure.upper()} was {errors[key]:.0%} off at the median. Tighten the target, or calibrate."
        )
        yield ResultWarning("within-model-error", text)


def slow_tier_warning(search: Search, best: Plan) -> Iterator[ResultWarning]:
    """A tier is worth its rent only through reuses that come later than the tiers above can hold out."""
    fleet, catalog = best.candidate, search.setup.catalog
    whole_bytes = search.layout(fleet).scale.working_set_bytes or 0

    def room_bytes(name: str) -> float:
        layouts = (
            search.layout(fleet._replace(storage=((name, size),)))
            for size in fleet.space.sizes_for(fleet.serving, name)[:2]
        )
        # In the working set's bytes, which have no copies and are not compressed.
        return max(sum(tier.total_bytes / tier.params.bytes_factor for tier in layout.tiers) for layout in layouts)

    rooms_bytes = {name: room_bytes(name) for name in fleet.space.sizes if catalog.tier(name).path != "next-tier"}
    if large := {name: room for name, room in rooms_bytes.items() if whole_bytes < _LEAST_FILLS * room}:
        rooms = " and ".join(f"{format_bytes(room)} with the least {name} tried" for name, room in large.items())
        text = (
            f"The trace is too short to value {' or '.join(large)}. It makes {format_bytes(whole_bytes)} of "
            f"KV, and all the caches of the cheapest fleet would hold {rooms}. A trace must fill them {_LEAST_FILLS} "
            "times over to show slow reuse, so slow tiers are undervalued."
        )
        yield ResultWarning("too-short-for-slow-tiers", text)


def bottleneck(search: Search, nearest: Plan, limits: Latencies) -> Bottleneck:
    layout = search.layout(nearest.candidate)
    bounds = search.bounds_of(layout)
    idle, beyond = bounds.idle(layout.params), out_of_reach(nearest.floors_s, limits)
    remedy = "Neither nodes nor cache can help; faster GPUs, more of them per node, or a looser target can."
    if LONGEST_REQUEST in nearest.broken:
        kind = "room"
        message = (
            f"The longest request has {bounds.longest_tokens:,} tokens, which is more KV than a replica holds, so the "
            "engine would refuse it. Allow more GPUs per node or fp8 KV, or refuse such requests with --max-context."
        )
    elif beyond and beyond[0].measure == "ttft":
        key, floor_s, rows = beyond[0], idle.floors_s[beyond[0]], bounds.groups[beyond[0]][0]
        kind, cold_tokens = "cold-prompt", bounds.cold_tokens[rows][np.argmin(np.abs(idle.ttfts_s[rows] - floor_s))]
        of_class = f" of {key.class_name}" * (key.class_name != "*")
        message = (
            f"Long cold prompts: {np.count_nonzero(idle.ttfts_s[rows] > limits[key]):,} requests{of_class} take over "
            f"{format_duration(limits[key])} alone on an idle node with an unbounded cache. The one at p{key.percent} "
            f"has {cold_tokens:,} new tokens and takes {format_duration(floor_s)}. {remedy}"
        )
    elif beyond:
        kind, floor = "step-time", format_duration(idle.floors_s[beyond[0]])
        message = f"Even with each request alone on a node, the {beyond[0]} is {floor}. {remedy}"
    elif nearest.broken:
        kind = "budget"
        message = f"Every fleet tried breaks a limit; the nearest breaks {' and '.join(nearest.broken)}."
    elif nearest.is_overloaded and (timeout_s := layout.system.scheduler.timeout_s):
        kind, message = (
            "load",
            f"Over 1% of requests pass the timeout of {format_duration(timeout_s)} in every fleet tried.",
        )
    elif nearest.is_overloaded:
        kind, message = "load", "The nodes allowed cannot keep up with the work. Let their number vary."
    elif nearest.latencies_s[TTFT] <= limits.get(TTFT, np.inf):
        kind = "batching"
        message = (
            "Prompts and other replies slow decoding down in every fleet tried. Nodes that only prefill, or a smaller "
            "--chunk-tokens or --max-batch, may help."
        )
    else:
        kind = "queueing"
        message = "Requests wait behind others or miss the cache in every fleet tried, the largest too."
    return {"kind": kind, "message": message, "floor_ttft_p99_s": idle.floors_s[TTFT]}
