"""The HTML report of `mrc analyze`."""

import math
from dataclasses import replace

import seaborn as sns
from matplotlib.axes import Axes

from mrc.analysis.result import AnalysisResult
from mrc.report import explorer
from mrc.report import figures as plot
from mrc.report.analysis import baselines, describe, focus_size
from mrc.report.figures import DOTTED, MAIN, Charts
from mrc.report.formats import format_of, format_ttl, percent, spoken, usd
from mrc.report.html import Report
from mrc.report.page import distinct
from mrc.report.tables import Column, PageTable
from mrc.results import Row
from mrc.units import format_bytes, format_duration

_SURFACE_COLUMNS = 8


def report(result: AnalysisResult) -> Report:
    page, charts = describe(result), Charts()
    winners, curves, *others = page.tables
    page = replace(page, tables=[curves, winners, *others, *_over_time_tables(result)])
    if result.summary["ceiling_hit_ratio"] is not None:
        for draw in (_curve, _dollars, _reuse_times, ttl_surface, _windows, _working_sets):
            draw(charts, result)
    return Report.of(result, page, charts, explorer.of_analysis(result.explorer, baselines(result)[0]))


def _over_time_tables(result: AnalysisResult) -> list[PageTable]:
    over_time = result.over_time
    ttls: list[Column] = [
        "size",
        ("TTL for 95%", "ttl_for_95_s", format_ttl),
        ("TTL for 99%", "ttl_for_99_s", format_ttl),
    ]
    spread = [(name.capitalize(), name, percent) for name in ("lowest", "highest", "deviation")]
    size, has_windows = focus_size(result), len(over_time["window_totals"]) > 1
    at_size = [row for row in over_time["windows"] if row["size"] == size and has_windows]
    return [
        PageTable.of(f"Hit ratio between windows at {size}", at_size, ["policy", *spread]),
        PageTable.of("The shortest TTL that keeps this much of LRU's hits", over_time["ttl_by_size"], ttls),
    ]


def _series(result: AnalysisResult) -> dict[str, list[Row]]:
    """The rows of each policy that share the first row's unit, and so an axis."""
    rows = [row for row in result["curves"] if row["capacity_unit"] == result["curves"][0]["capacity_unit"]]
    return {name: [row for row in rows if row["policy"] == name] for name in distinct(rows, "policy")}


def _against_size(axes: Axes, result: AnalysisResult, field: str, dense_lru: list[Row]) -> None:
    series, first = _series(result), result["curves"][0]
    size = "capacity" if first["capacity_bytes"] is None else "capacity_bytes"
    lru, opt = baselines(result)
    for name, style in plot.series_styles(series, lru, opt).items():
        # Between the sizes of the table, which have markers, LRU's line is exact.
        marked = {row[size]: row for row in series[name]}
        # One that would read as a size of the table is left out.
        taken = {format_bytes(amount) for amount in marked if size == "capacity_bytes"}
        between = {row[size]: row for row in dense_lru * (name == lru) if format_bytes(row[size]) not in taken}
        rows = [row for _, row in sorted((between | marked).items())]
        plot.line(axes, rows, size, field, name, markevery=[row[size] in marked for row in rows], **style)
    labels = {row[size]: row["size"] for rows in series.values() for row in rows}
    plot.size_axis(axes.xaxis, in_bytes=size != "capacity", labels=labels)
    axes.set(xlabel="Cache size" + (f" ({first['capacity_unit']})" if size == "capacity" else ""))


def _curve(charts: Charts, result: AnalysisResult) -> None:
    caption = (
        f"The share of {result.rules['counts']} that miss. Where a line flattens, more cache buys little. Only "
        "prefetching, or an engine's own checkpoints, can go below opt or an unbounded cache."
    )

    @charts.add("Miss ratio against cache size", caption)
    def _(axes: Axes) -> None:
        floor = 1 - result["summary"]["ceiling_hit_ratio"]
        dense = [row | {"miss_ratio": 1 - row["hit_ratio"]} for row in result["lru_curve"]]
        _against_size(axes, result, "miss_ratio", dense)
        axes.axhline(floor, **DOTTED, label="unbounded")
        plot.percent_axis(axes, "Miss ratio")
        # Nothing lies below the floor unless it prefetches, and the policies need the room.
        lowest = min(floor, *(row["miss_ratio"] for row in result["curves"]))
        axes.set_ylim(bottom=max(0, math.floor(10 * lowest - 0.2) / 10))


def _dollars(charts: Charts, result: AnalysisResult) -> None:
    no_cache = result["summary"]["no_cache"]
    field = "usd" if no_cache["usd_per_mtok"] is None else "usd_per_mtok"
    if no_cache[field] is None:
        return
    caption = "Modelled elastic cost. It falls while hits save more than the cache's rent, and then rises."

    @charts.add("Dollars against cache size", caption)
    def _(axes: Axes) -> None:
        _against_size(axes, result, field, [])
        axes.axhline(no_cache[field], **DOTTED, label="no cache")
        # Rent doubles with each size, and would flatten the dip that the figure is there to show.
        lowest = min(no_cache[field], *(row[field] for row in result["curves"]))
        dip, top = no_cache[field] - lowest, axes.get_ylim()[1]
        if dip > 0 and top > no_cache[field] + dip:
            axes.set_ylim(max(0, lowest - dip / 10), no_cache[field] + dip / 2)
        plot.format_axis(axes.yaxis, usd)
        axes.set(ylabel="Elastic cost" if field == "usd" else "Elastic cost per million tokens")


def _reuse_times(charts: Charts, result: AnalysisResult) -> None:
    if rows := result.over_time["reuse_times"]:
        caption = "How long data lay unused before each possible hit. A TTL forfeits the bars to its right."

        @charts.add("Reuse times", caption)
        def _(axes: Axes) -> None:
            sns.barplot(x=range(len(rows)), y=[row["share"] for row in rows], errorbar=None, ax=axes, **MAIN)
            ages = [row["age"] for row in rows]
            plot.name_axis(axes.xaxis, ages, shorten=lambda age: plot.stacked(age.removeprefix("under ")))
            axes.set(xlabel="Time since the last use, up to")
            plot.percent_axis(axes, "Share of possible hits")


def ttl_surface(charts: Charts, result: AnalysisResult | Row) -> None:
    if cells := result["over_time"]["ttl_surface"]:
        sizes = distinct(cells, "size")[-_SURFACE_COLUMNS:]
        ttls_s = distinct(cells, "ttl_s")[::-1]
        ratios = {(cell["ttl_s"], cell["size"]): cell["hit_ratio"] for cell in cells}
        caption = "LRU's hit ratio. Where a row stops rising to the right, the TTL binds and not the size."

        @charts.add("TTL against cache size", caption)
        def _(axes: Axes) -> None:
            grid = [[ratios[ttl_s, size] for size in sizes] for ttl_s in ttls_s]
            plot.heatmap(axes, grid, percent, cmap="Blues", vmin=0)
            plot.name_axis(axes.xaxis, sizes, 0.5, plot.stacked)
            plot.name_axis(axes.yaxis, [format_duration(ttl_s) if ttl_s else "no TTL" for ttl_s in ttls_s], 0.5)
            axes.set(xlabel="Cache size", ylabel="TTL")


def _windows(charts: Charts, result: AnalysisResult) -> None:
    over_time, size = result.over_time, focus_size(result)
    unbounded, starts_s = over_time["unbounded"], over_time["window_starts_s"]
    if unbounded is None or len(unbounded["hit_ratios"]) < 2:
        return
    caption = (
        f"Unbounded, the hit ratio ranges from {percent(unbounded['lowest'])} to {percent(unbounded['highest'])}. "
        "If it still climbs at the end, the trace is too short; dips are bursts of new prompts or keys."
    )

    @charts.add(f"Hit ratio over time at {size}", caption)
    def _(axes: Axes) -> None:
        starts = starts_s or over_time["window_first_steps"]
        styles = plot.series_styles(_series(result), *baselines(result))
        series = {row["policy"]: row["hit_ratios"] for row in over_time["windows"] if row["size"] == size}
        for name, ratios in (series | {"unbounded": unbounded["hit_ratios"]}).items():
            rows = [{"start": start, "hit_ratio": ratio} for start, ratio in zip(starts, ratios, strict=True)]
            plot.line(axes, rows, "start", "hit_ratio", name, **styles.get(name, DOTTED))
        if starts_s:
            plot.time_axis(axes)
        else:
            axes.set(xlabel="Start of the window (step)")
            plot.format_axis(axes.xaxis, spoken)
        plot.percent_axis(axes, "Hit ratio")


def _working_sets(charts: Charts, result: AnalysisResult) -> None:
    def draw(name: str, field: str, label: str, caption: str) -> None:
        if len(rows := [row for row in result.over_time[f"working_set_by_{name}"] if row["working_set"]]) > 1:
            in_bytes, show = rows[0]["working_set_bytes"] is not None, format_of(field)

            @charts.add(f"Working set against {name} length", caption)
            def _(axes: Axes) -> None:
                plot.line(axes, rows, field, "working_set_bytes" if in_bytes else "working_set", marker="o", **MAIN)
                plot.log_axis(axes.xaxis, show)
                ticks = [row[field] for row in rows][:: -(-len(rows) // 6)]
                axes.set_xticks(ticks)
                plot.size_axis(axes.yaxis, in_bytes=in_bytes)
                axes.set(xlabel=label, ylabel="Working set" if in_bytes else "Working set (objects)")

    draw("window", "window_s", "Window length", "What a cache must hold to keep all data for that long, on average.")
    caption = "The distinct data in the whole trace, up to that depth of each prompt."
    draw("context", "context_tokens", "Context length (tokens)", caption)
