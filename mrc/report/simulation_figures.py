"""The figures in the report of `mrc simulate`."""

from collections.abc import Iterator

from mrc.report.figures import (
    INK,
    MUTED,
    PALETTE,
    Figure,
    bars,
    drawing,
    label_axis,
    line,
    log_axis,
    percent_axis,
    time_axis,
)
from mrc.report.page import Row, count, spoken, usd
from mrc.report.simulation import part_name
from mrc.results import Result
from mrc.units import format_bytes, format_duration


def draw_all(result: Result) -> list[Figure]:
    drawers = (
        curve_with_tiers,
        cost_parts,
        paths,
        _causes,
        hits_over_time,
        latency_over_time,
        _queues,
        _fetches,
        _by_hit_ratio,
        _by_context,
    )
    return [figure for draw in drawers for figure in draw(result)]


def _series(rows: list[Row], x: str, y: str) -> tuple[list[float], list[float]]:
    known = [row for row in rows if row[y] is not None]
    return [row[x] for row in known], [row[y] for row in known]


def curve_with_tiers(result: Result) -> Iterator[Figure]:
    if not (explorer := result.to_dict().get("explorer")):
        return
    caption = (
        "One LRU cache that sees all traffic, with this fleet's summed room marked tier by tier. A dot far below the "
        "line is room lost to copies and routing."
    )
    with drawing("Hit ratio against cache size", caption) as made:
        line(made.axes, *_series(explorer["points"], "capacity_bytes", "hit_ratio"), "lru", color=PALETTE[0])
        room_bytes = hit_ratio = 0.0
        for position, tier in enumerate(tier for tier in result["tiers"] if tier["capacity_bytes"]):
            room_bytes, hit_ratio = (
                room_bytes + tier["capacity_bytes"] * tier["instances"],
                hit_ratio + tier["hit_ratio"],
            )
            made.axes.axvline(room_bytes, color=MUTED, linestyle=":")
            made.axes.plot(room_bytes, hit_ratio, "D", color=INK, label=None if position else "this fleet")
            made.axes.annotate(
                tier["name"], (room_bytes, 0.02), xycoords=("data", "axes fraction"), rotation=90, ha="right"
            )
        log_axis(made.axes.xaxis, format_bytes, base=2)
        made.axes.set(xlabel="Cache size")
        percent_axis(made.axes, "Hit ratio")
    yield made.figure


def cost_parts(result: Result) -> Iterator[Figure]:
    if rows := [row for row in result["cost_parts"] if row["provisioned_usd"] and result["usd_per_month"]]:
        caption = "Whole nodes are paid for, busy or idle. So a cache pays only if it lets a node go or meets a target."
        with drawing("Where the money goes", caption) as made:
            monthly = [row["provisioned_usd"] * result["usd_per_month"] / result["usd"] for row in rows]
            bars(made.axes, [part_name(row["part"]) for row in rows], {"": monthly}, usd, "Cost per month")
        yield made.figure


def paths(result: Result) -> Iterator[Figure]:
    if result["misses"]["bytes"]:
        recomputed = next(row["bytes"] for row in result["misses"]["path"] if row["name"] == "recompute")
        top = result["tiers"][0]
        links = [top | {"name": f"hit in {top['name']}", "written_bytes": 0}, *result["links"]]
        caption = "What was in place, crossed each link, or was computed. Writes far above reads are wasted wear."
        with drawing("Bytes along each path", caption) as made:
            series = {"to the GPU": [*(link["read_bytes"] for link in links), recomputed]}
            series |= {"from the GPU": [*(link["written_bytes"] for link in links), 0]} if result["links"] else {}
            bars(made.axes, [*(link["name"] for link in links), "computed"], series, format_bytes, "Bytes in the trace")
        yield made.figure


def _causes(result: Result) -> Iterator[Figure]:
    if result["misses"]["count"]:
        rows = result["misses"]["why"]
        caption = "No cache can save cold misses. Room saves capacity misses, and a better router those of routing."
        with drawing(f"Why {result['tiers'][0]['name']} missed", caption) as made:
            label = f"Missed {result['rules']['counts']}"
            bars(made.axes, [row["name"] for row in rows], {"": [row["count"] for row in rows]}, spoken, label)
        yield made.figure


def hits_over_time(result: Result) -> Iterator[Figure]:
    if len(rows := result["over_time"]) > 1:
        caption = (
            "If it still climbs at the end, the trace is too short to fill the caches. Dips are bursts of new data."
        )
        with drawing("Hit ratio over time", caption) as made:
            line(made.axes, *_series(rows, "start_s", "hit_ratio"), "all tiers", color=PALETTE[0])
            if len(result["tiers"]) > 1:
                top = result["tiers"][0]["name"]
                line(made.axes, *_series(rows, "start_s", "top_hit_ratio"), top, color=MUTED, linestyle="--")
            time_axis(made.axes)
            percent_axis(made.axes, "Hit ratio")
        yield made.figure


def latency_over_time(result: Result) -> Iterator[Figure]:
    if len(rows := result["over_time"]) > 1 and result["rules"]["timed"]:
        name = "Time to first token" if result["trace"]["kind"] == "prefix" else "Time per step"
        caption = "By time of arrival. Spikes are bursts or long cold prompts; a steady climb is overload."
        with drawing(f"{name} over time", caption) as made:
            line(made.axes, *_series(rows, "start_s", "p99_s"), "p99", color=INK)
            line(made.axes, *_series(rows, "start_s", "p50_s"), "p50", color=MUTED, linestyle="--")
            time_axis(made.axes)
            label_axis(made.axes, name, format_duration)
        yield made.figure


def _queues(result: Result) -> Iterator[Figure]:
    if len(rows := result["over_time"]) > 1 and any(row["queue_depth"] for row in rows):
        with drawing(
            "Queue depth over time", "The mean number waiting in the whole fleet. It should keep falling back."
        ) as made:
            line(made.axes, *_series(rows, "start_s", "queue_depth"), color=PALETTE[0])
            time_axis(made.axes)
            made.axes.set(ylabel="Waiting", ylim=(0, None))
        yield made.figure


def _fetches(result: Result) -> Iterator[Figure]:
    if len(rows := result["over_time"]) > 1 and any(row["remote_fetches"] for row in rows):
        caption = "Fetches over the fabric or from storage. A rise along with the queue is load feeding on itself."
        with drawing("Remote fetches over time", caption) as made:
            line(made.axes, *_series(rows, "start_s", "remote_fetches"), color=PALETTE[0])
            time_axis(made.axes)
            label_axis(made.axes, f"Fetches per {format_duration(rows[1]['start_s'] - rows[0]['start_s'])}", count)
        yield made.figure


def _by_hit_ratio(result: Result) -> Iterator[Figure]:
    if not (rows := result["by_hit_ratio"]) or not rows[0]["output_tokens_per_node_s"]:
        return
    top = result["tiers"][0]
    views = [
        (
            "Throughput",
            "output_tokens_per_node_s",
            "What a node at full batches could make. The last points of hit ratio count most.",
        ),
        (
            "Stalled share",
            "stalled_share",
            "The share of GPU time that goes to refilling missed state and not to output.",
        ),
    ]
    for title, field, caption in views:
        with drawing(f"{title} against hit ratio", caption) as made:
            line(made.axes, *_series(rows, "hit_ratio", field), color=PALETTE[0])
            made.axes.axvline(top["hit_ratio"], color=MUTED, linestyle=":", label="this system")
            made.axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0%}")
            made.axes.set(xlabel=f"Hit ratio of {top['name']}")
            if field == "stalled_share":
                percent_axis(made.axes, "Share of GPU time")
            else:
                label_axis(made.axes, "Output tokens/s per node", count)
        yield made.figure


def _by_context(result: Result) -> Iterator[Figure]:
    if rows := result["by_context"]:
        caption = "For the trace's mean reply. Where prefill is most of the work, the cache decides the cost."
        with drawing("Prefill's share of the work", caption) as made:
            line(
                made.axes,
                *_series(rows, "context_tokens", "cold_prefill_share"),
                "no cache",
                color=MUTED,
                linestyle=":",
            )
            line(made.axes, *_series(rows, "context_tokens", "prefill_share"), "at this hit ratio", color=PALETTE[0])
            log_axis(made.axes.xaxis, count, base=2)
            made.axes.set(xlabel="Context length (tokens)")
            percent_axis(made.axes, "Share of GPU time")
        yield made.figure
