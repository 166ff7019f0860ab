"""What the report of `mrc plan` says of nodes by hour."""

from mrc.planning.autoscaling import Autoscaling
from mrc.report.formats import count, percent, spoken, usd
from mrc.report.page import counted
from mrc.report.tables import Column, PageTable
from mrc.units import format_duration


def sentences(day: Autoscaling | None, goal: str = "the targets") -> list[str]:
    if day is None:
        return []
    hours, fixed = day["hours"], day["fixed"]
    missed, fixed_missed = (sum(not hour[key] for hour in hours) for key in ("meets_targets", "fixed_meets_targets"))
    misses = f" It misses {goal} in {missed:,} of {len(hours):,} hours"
    if not day["changes"]:
        text = "No schedule of nodes by hour was found that beats this fixed fleet."
        return [text + f"{misses}." * bool(missed)]
    saving_usd, lost = day["saving_usd_per_month"], day["lost_hit_tokens"]
    change = f"saves {usd(saving_usd)} a month" if saving_usd >= 0 else f"costs {usd(-saving_usd)} a month more"
    nodes = _range([hour["nodes"] for hour in hours])
    prefill = f" and {_range([hour['prefill_nodes'] for hour in hours])} to prefill" * bool(fixed["prefill_nodes"])
    text = (
        f"Autoscaling by the hour, on {nodes}{prefill}, {change} ({percent(abs(day['saving_share'] or 0))}): "
        f"{count(day['node_hours'])} node-hours in place of {count(fixed['node_hours'])}. It hits "
        f"{percent(day['hit_ratio'])} in place of {percent(fixed['hit_ratio'])}"
    )
    text += f", as {spoken(lost)} tokens are lost to cold and fewer caches." if lost > 0 else "."
    text += f"{misses}, and the fixed fleet in {fixed_missed:,}." * bool(missed or fixed_missed)
    caveat = (
        "That schedule knows the traffic in advance, so a real autoscaler saves less. It rents nodes for as long as "
        f"they run, at the same price, and {format_duration(day['startup_s'])} before that for each start."
    )
    return [text, caveat]


def _range(nodes: list[int]) -> str:
    return f"{min(nodes):,} to " * (min(nodes) < max(nodes)) + counted(max(nodes), "node")


def table(day: Autoscaling | None) -> PageTable:
    hours = day["hours"] if day and day["changes"] else []
    rows = [
        {"hour": number, **hour, "prefill_nodes": hour["prefill_nodes"] or None} for number, hour in enumerate(hours)
    ]
    columns: list[Column] = ["hour", "requests", "nodes", ("Prefill", "prefill_nodes")]
    for heading, field in (("Hits", "hit_ratio"), ("TTFT p99", "ttft_p99_s"), ("TPOT p99", "tpot_p99_s")):
        columns += [(heading, field), (f"{heading}, fixed", f"fixed_{field}")]
    return PageTable.of("By hour, beside the fixed fleet", rows, [*columns, ("Meets", "meets_targets")], text_columns=0)
