"""The HTML report of `mrc analyze`."""

import math
from typing import Any

import seaborn as sns
from matplotlib.axes import Axes

from mrc.analysis.result import AnalysisResult
from mrc.report import figures as plot
from mrc.report.analysis import describe, focus_size, format_ttl
from mrc.report.figures import DOTTED, MAIN, Figures
from mrc.report.html import render
from mrc.report.page import Column, PageTable, distinct, format_of, percent, spoken, usd
from mrc.results import Row
from mrc.units import format_duration

_SURFACE_COLUMNS = 9


def as_html(result: AnalysisResult, command: str) -> bytes:
    page, figures = describe(result), Figures()
    page.tables.extend(_over_time_tables(result))
    if result.summary["ceiling_hit_ratio"] is not None:
        for draw in (_curve, _dollars, _reuse_times, ttl_surface, _windows, _working_sets):
            draw(figures, result)
    return render(result, page, figures, command)


def _over_time_tables(result: AnalysisResult) -> list[PageTable]:
    over_time = result.over_time
    ttls: list[Column] = ["size", ("95%", "ttl_for_95_s", format_ttl), ("99%", "ttl_for_99_s", format_ttl)]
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
    for name, style in plot.series_styles(series).items():
        label: str | None = name
        if name == "lru" and dense_lru:
            plot.line(axes, dense_lru, size, field, color=style["color"])
            axes.plot([], [], label=name, **style)
            label, style = None, style | {"linestyle": ""}
        plot.line(axes, series[name], size, field, label, **style)
    plot.size_axis(axes.xaxis, in_bytes=size != "capacity")
    axes.set(xlabel="Cache size" + (f" ({first['capacity_unit']})" if size == "capacity" else ""))


def _slant_labels(axes: Axes) -> None:
    for label in axes.get_xticklabels():
        label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")


def _curve(figures: Figures, result: AnalysisResult) -> None:
    caption = (
        f"The share of {result.rules['counts']} that miss. Where a line flattens, more cache buys little. No policy "
        "can go below opt without prefetching, and no size below the dotted line."
    )
    with figures.add("Miss ratio against cache size", caption) as axes:
        floor = 1 - result["summary"]["ceiling_hit_ratio"]
        dense = [row | {"miss_ratio": 1 - row["hit_ratio"]} for row in result["lru_curve"]]
        _against_size(axes, result, "miss_ratio", dense)
        axes.axhline(floor, **DOTTED, label="unbounded")
        plot.percent_axis(axes, "Miss ratio")
        # Nothing lies below the floor unless it prefetches, and the policies need the room.
        lowest = min(floor, *(row["miss_ratio"] for row in result["curves"]))
        axes.set_ylim(bottom=max(0, math.floor(10 * lowest - 0.2) / 10))


def _dollars(figures: Figures, result: AnalysisResult) -> None:
    no_cache = result["summary"]["no_cache"]
    field = "usd" if no_cache["usd_per_mtok"] is None else "usd_per_mtok"
    if no_cache[field] is None:
        return
    caption = (
        "Modelled cost. It falls while hits save more than the cache's rent, then rises; buy near the lowest point."
    )
    with figures.add("Dollars against cache size", caption) as axes:
        _against_size(axes, result, field, [])
        axes.axhline(no_cache[field], **DOTTED, label="no cache")
        # Rent doubles with each size, and would flatten the dip that the figure is there to show.
        lowest = min(no_cache[field], *(row[field] for row in result["curves"]))
        dip, top = no_cache[field] - lowest, axes.get_ylim()[1]
        if dip > 0 and top > no_cache[field] + dip:
            axes.set_ylim(max(0, lowest - dip / 10), no_cache[field] + dip / 2)
        plot.format_ticks(axes.yaxis, usd)
        axes.set(ylabel="Cost of the trace" if field == "usd" else "Cost per million tokens")


def _reuse_times(figures: Figures, result: AnalysisResult) -> None:
    if rows := result.over_time["reuse_times"]:
        caption = "How long data lay unused before each possible hit. A TTL forfeits the bars to its right."
        with figures.add("Reuse times", caption) as axes:
            ages = [row["age"].removeprefix("under ") for row in rows]
            sns.barplot(x=ages, y=[row["share"] for row in rows], errorbar=None, ax=axes, **MAIN)
            axes.set(xlabel="Time since the last use, up to")
            _slant_labels(axes)
            plot.percent_axis(axes, "Share of possible hits")


def ttl_surface(figures: Figures, result: AnalysisResult | Row) -> None:
    if cells := result["over_time"]["ttl_surface"]:
        sizes = distinct(cells, "size")[-_SURFACE_COLUMNS:]
        ttls_s = distinct(cells, "ttl_s")[::-1]
        ratios = {(cell["ttl_s"], cell["size"]): 100 * cell["hit_ratio"] for cell in cells}
        caption = "LRU hit ratio in percent. Where a row stops rising to the right, the TTL binds and not the size."
        with figures.add("TTL against cache size", caption) as axes:
            labels = {"xticklabels": sizes, "yticklabels": [format_duration(ttl) if ttl else "none" for ttl in ttls_s]}
            grid = [[ratios[ttl_s, size] for size in sizes] for ttl_s in ttls_s]
            look: dict[str, Any] = {"cmap": "Blues", "cbar": False, "fmt": ".0f", "annot_kws": {"size": 9}}
            sns.heatmap(grid, annot=True, vmin=0, ax=axes, **labels, **look)
            axes.set(xlabel="Cache size", ylabel="TTL")
            _slant_labels(axes)
            axes.tick_params("y", labelrotation=0)


def _windows(figures: Figures, result: AnalysisResult) -> None:
    over_time, size = result.over_time, focus_size(result)
    unbounded, starts_s = over_time["unbounded"], over_time["window_starts_s"]
    if unbounded is None or len(unbounded["hit_ratios"]) < 2:
        return
    caption = (
        f"Unbounded, the hit ratio ranges from {unbounded['lowest']:.0%} to {unbounded['highest']:.0%} between "
        "windows. If it still climbs at the end, the trace is too short; dips are bursts of new prompts or keys."
    )
    with figures.add(f"Hit ratio over time at {size}", caption) as axes:
        starts, styles = starts_s or over_time["window_first_steps"], plot.series_styles(_series(result))
        series = {row["policy"]: row["hit_ratios"] for row in over_time["windows"] if row["size"] == size}
        for name, ratios in (series | {"unbounded": unbounded["hit_ratios"]}).items():
            rows = [{"start": start, "hit_ratio": ratio} for start, ratio in zip(starts, ratios, strict=True)]
            plot.line(axes, rows, "start", "hit_ratio", name, **styles.get(name, DOTTED))
        if starts_s:
            plot.time_axis(axes)
        else:
            axes.set(xlabel="Start of the window (step)")
            plot.format_ticks(axes.xaxis, spoken)
        plot.percent_axis(axes, "Hit ratio")


def _working_sets(figures: Figures, result: AnalysisResult) -> None:
    def draw(name: str, field: str, label: str, caption: str) -> None:
        if len(rows := [row for row in result.over_time[f"working_set_by_{name}"] if row["working_set"]]) > 1:
            in_bytes, show = rows[0]["working_set_bytes"] is not None, format_of(field)
            with figures.add(f"Working set against {name} length", caption) as axes:
                plot.line(axes, rows, field, "working_set_bytes" if in_bytes else "working_set", marker="o", **MAIN)
                plot.log_axis(axes.xaxis, show)
                ticks = [row[field] for row in rows][:: -(-len(rows) // 6)]
                axes.set_xticks(ticks, [show(tick) for tick in ticks])
                plot.size_axis(axes.yaxis, in_bytes=in_bytes)
                axes.set(xlabel=label, ylabel="Working set" if in_bytes else "Working set (objects)")

    draw("window", "window_s", "Window length", "What a cache must hold to keep all data for that long, on average.")
    caption = "The distinct data in the whole trace, up to that depth of each prompt."
    draw("context", "context_tokens", "Context length (tokens)", caption)
