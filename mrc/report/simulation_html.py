"""The HTML report of `mrc simulate`."""

from collections.abc import Callable
from itertools import accumulate

from matplotlib.axes import Axes

from mrc.analysis.simulation.result import SimulationResult
from mrc.report import explorer
from mrc.report import figures as plot
from mrc.report.figures import DASHED, DOTTED, INK, MAIN, Charts, Draw
from mrc.report.formats import count, percent, spoken, usd
from mrc.report.html import Report
from mrc.report.page import distinct
from mrc.report.simulation import GPUS, describe, part_name
from mrc.results import Row
from mrc.units import format_bytes, format_duration, format_number


def report(result: SimulationResult) -> Report:
    _uses(charts := Charts(), result)
    _cost_parts(charts, result)
    curve_with_tiers(charts, result.explorer, result["tiers"])
    for draw in (paths, _causes, over_time, _backlog, _by_hit_ratio, _by_context):
        draw(charts, result)
    return Report.of(result, describe(result), charts, explorer.of_fleet(result.explorer, result["tiers"]))


def _uses(charts: Charts, result: SimulationResult) -> None:
    if found := result.bottleneck:
        uses = {GPUS[found["gpu_role"]]: found["gpu_use"]}
        uses |= {f"{link['name']} link": link["mean_use"] for link in result["links"]}
        caption = "Means over nodes and time. For GPUs it is computing in full batches, which takes room for KV."

        @charts.add("How busy each part is", caption)
        def _(axes: Axes) -> None:
            plot.bars(axes, list(uses), {"": list(uses.values())}, percent, "Share of the time")
            axes.set(xlim=(0, 1.2), xticks=[0, 0.5, 1])
            plot.share_axis(axes.xaxis)


def curve_with_tiers(charts: Charts, explored: Row | None, tiers: list[Row]) -> None:
    if not explored:
        return
    caption = (
        "The line is one LRU cache that sees all traffic. Each mark is this fleet's tiers up to one, with their room "
        "summed over the nodes. A mark far below the line is room lost to routing, or to holding a token twice."
    )
    # By blocks, since a tier's own bytes may be compressed, or be a copy for each GPU.
    sized = [tier for tier in tiers if tier["capacity"]]
    rooms_bytes = list(accumulate(tier["capacity"] * tier["instances"] * explored["block_bytes"] for tier in sized))
    hit_ratios = dict(zip(distinct(tiers, "name"), accumulate(tier["hit_ratio"] or 0 for tier in tiers), strict=True))

    @charts.add("Hit ratio against cache size", caption)
    def _(axes: Axes) -> None:
        plot.line(axes, explored["points"], "capacity_bytes", "hit_ratio", "one shared cache", **MAIN)
        for tier, room_bytes, marker in zip(sized, rooms_bytes, plot.MARKERS, strict=False):
            axes.plot(room_bytes, hit_ratios[tier["name"]], marker, color=INK, label=f"up to {tier['name']}")
        plot.size_axis(axes.xaxis, in_bytes=True)
        axes.set(xlabel="Cache size")
        plot.percent_axis(axes, "Hit ratio")


def money_chart(charts: Charts, parts: list[str], usd_per_month: dict[str, list[float]]) -> None:
    caption = "Whole nodes are paid for, busy or idle. So a cache pays only if it lets a node go or meets a target."
    names = list(map(part_name, parts))
    charts.add_bars("Where the money goes", caption, names, usd_per_month, usd, "Provisioned cost per month")


def _cost_parts(charts: Charts, result: SimulationResult) -> None:
    if rows := [row for row in result["cost_parts"] if row["provisioned_usd"] and result.usd_per_month]:
        monthly = [row["provisioned_usd"] * result.usd_per_month / result.usd for row in rows]
        money_chart(charts, distinct(rows, "part"), {"": monthly})


def paths(charts: Charts, result: SimulationResult | Row) -> None:
    if result["misses"]["bytes"]:
        recomputed = next(row["bytes"] for row in result["misses"]["path"] if row["name"] == "recompute")
        top, links = result["tiers"][0], result["links"]
        names = [f"hit in {top['name']}", *(f"{link['name']} link" for link in links), "computed"]
        series = {"to the GPU": [top["hit_bytes"], *(link["read_bytes"] for link in links), recomputed]}
        series |= {"from the GPU": [0, *(link["written_bytes"] for link in links), 0]} if links else {}
        caption = "What was in place, crossed each link, or was computed. Writes far above reads are wasted wear."
        caption += " Only links count the copies of KV." * any(tier["kv_copies"] > 1 for tier in result["tiers"])
        charts.add_bars("Bytes along each path", caption, names, series, format_bytes, "Bytes in the trace")


def _causes(charts: Charts, result: SimulationResult) -> None:
    if result.misses["count"]:
        rows = [row for row in result.misses["why"] if row["count"] or row["name"] != "checkpoint"]
        caption = "No cache can save cold misses. Room saves capacity misses, and a better router those of routing."
        title, label = f"Why {result['tiers'][0]['name']} missed", f"Missed {result.rules['counts']}"
        charts.add_bars(title, caption, distinct(rows, "name"), {"": [row["count"] for row in rows]}, spoken, label)


def _against_time(charts: Charts, what: str, caption: str) -> Callable[[Draw], None]:
    def add(draw: Draw) -> None:
        @charts.add(f"{what} over time", caption)
        def _(axes: Axes) -> None:
            draw(axes)
            plot.time_axis(axes)

    return add


def over_time(charts: Charts, result: SimulationResult | Row) -> None:
    if len(rows := result["over_time"]) < 2:
        return
    caption = "If it still climbs at the end, the trace is too short to fill the caches. Dips are bursts of new data."

    @_against_time(charts, "Hit ratio", caption)
    def _(axes: Axes) -> None:
        plot.line(axes, rows, "start_s", "hit_ratio", "all tiers", **MAIN)
        if len(result["tiers"]) > 1:
            plot.line(axes, rows, "start_s", "top_hit_ratio", result["tiers"][0]["name"], **DASHED)
        plot.percent_axis(axes, "Hit ratio")

    if any(row["p99_s"] is not None for row in rows):
        name = "Time to first token" if result["trace"]["kind"] == "prefix" else "Time per step"
        caption = "By time of arrival. Spikes are bursts or long cold prompts; a steady climb is overload."

        @_against_time(charts, name, caption)
        def _(axes: Axes) -> None:
            plot.line(axes, rows, "start_s", "p99_s", "p99", color=INK)
            plot.line(axes, rows, "start_s", "p50_s", "p50", **DASHED)
            plot.label_axis(axes, name, format_duration)


def _backlog(charts: Charts, result: SimulationResult) -> None:
    if len(rows := result["over_time"]) > 1 and any(row["queue_depth"] for row in rows):
        caption = "The mean number waiting in the whole fleet. It should keep falling back."

        @_against_time(charts, "Queue depth", caption)
        def _(axes: Axes) -> None:
            plot.line(axes, rows, "start_s", "queue_depth", **MAIN)
            plot.label_axis(axes, "Requests waiting", format_number)

    if len(rows) > 1 and any(row["remote_fetches"] for row in rows):
        caption = "Fetches over the fabric or from storage. A rise along with the queue is load feeding on itself."

        @_against_time(charts, "Remote fetches", caption)
        def _(axes: Axes) -> None:
            plot.line(axes, rows, "start_s", "remote_fetches", **MAIN)
            plot.label_axis(axes, f"Fetches per {format_duration(rows[1]['start_s'] - rows[0]['start_s'])}", count)


def _by_hit_ratio(charts: Charts, result: SimulationResult) -> None:
    if not (rows := result["by_hit_ratio"]) or not rows[0]["output_tokens_per_node_s"]:
        return
    top = result["tiers"][0]

    def draw(axes: Axes, field: str) -> None:
        plot.line(axes, rows, "hit_ratio", field, **MAIN)
        axes.axvline(top["hit_ratio"] or 0, label="this system", **DOTTED)
        plot.share_axis(axes.xaxis)
        axes.set(xlabel=f"Hit ratio of {top['name']}")

    caption = "What a node at full batches could make. The last points of hit ratio count most."

    @charts.add("Throughput against hit ratio", caption)
    def _(axes: Axes) -> None:
        draw(axes, "output_tokens_per_node_s")
        plot.label_axis(axes, "Output tokens/s per node", count)

    caption = "The share of GPU time that goes to refilling missed state and not to output."

    @charts.add("Stalled share against hit ratio", caption)
    def _(axes: Axes) -> None:
        draw(axes, "stalled_share")
        plot.percent_axis(axes, "Share of GPU time")


def _by_context(charts: Charts, result: SimulationResult) -> None:
    if rows := result["by_context"]:
        caption = "For the trace's mean reply. Where prefill is most of the work, the cache decides the cost."

        @charts.add("Prefill's share of the work", caption)
        def _(axes: Axes) -> None:
            plot.line(axes, rows, "context_tokens", "cold_prefill_share", "no cache", **DOTTED)
            plot.line(axes, rows, "context_tokens", "prefill_share", "at this hit ratio", **MAIN)
            plot.log_axis(axes.xaxis, count, base=2)
            axes.set(xlabel="Context length (tokens)")
            plot.percent_axis(axes, "Share of GPU time")
