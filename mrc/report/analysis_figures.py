"""The figures in the report of `mrc analyze`."""

import math
from collections.abc import Iterator
from typing import Any

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from mrc.report.analysis import focus_size
from mrc.report.figures import MUTED, PALETTE, Figure, drawing, line, log_axis, percent_axis, series_styles, time_axis
from mrc.report.page import Row, count, spoken, usd
from mrc.results import Result
from mrc.units import format_bytes, format_duration

_SURFACE_COLUMNS = 9


def draw_all(result: Result) -> list[Figure]:
    if result["summary"]["ceiling_hit_ratio"] is None:
        return []
    drawers = _curve, _dollars, _reuse_times, ttl_surface, _windows, _working_sets
    return [figure for draw in drawers for figure in draw(result)]


def _series(result: Result) -> dict[str, list[Row]]:
    """The rows of each policy that share the first row's unit, and so an axis."""
    rows = [row for row in result["curves"] if row["capacity_unit"] == result["curves"][0]["capacity_unit"]]
    return {
        name: [row for row in rows if row["policy"] == name] for name in dict.fromkeys(row["policy"] for row in rows)
    }


def _against_size(axes: Axes, result: Result, field: str, dense_lru: list[Row]) -> None:
    series, first = _series(result), result["curves"][0]
    size = "capacity" if first["capacity_bytes"] is None else "capacity_bytes"
    for name, style in series_styles(series).items():
        label: str | None = name
        if name == "lru" and dense_lru:
            line(axes, [row[size] for row in dense_lru], [row[field] for row in dense_lru], color=style["color"])
            axes.plot([], [], label=name, **style)
            label, style = None, style | {"linestyle": ""}
        line(axes, [row[size] for row in series[name]], [row[field] for row in series[name]], label, **style)
    if size == "capacity":
        log_axis(axes.xaxis, count)
    else:
        log_axis(axes.xaxis, format_bytes, base=2)
    axes.set(xlabel="Cache size" + (f" ({first['capacity_unit']})" if size == "capacity" else ""))


def _slant_labels(axes: Axes) -> None:
    for label in axes.get_xticklabels():
        label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")


def _curve(result: Result) -> Iterator[Figure]:
    caption = (
        f"The share of {result['rules']['counts']} that miss. Where a line flattens, more cache buys little. No policy "
        "can go below opt without prefetching, and no size below the dotted line."
    )
    with drawing("Miss ratio against cache size", caption) as made:
        dense = [row | {"miss_ratio": 1 - row["hit_ratio"]} for row in result["lru_curve"]]
        _against_size(made.axes, result, "miss_ratio", dense)
        made.axes.axhline(1 - result["summary"]["ceiling_hit_ratio"], color=MUTED, linestyle=":", label="unbounded")
        percent_axis(made.axes, "Miss ratio")
        # Nothing lies below the floor unless it prefetches, and the policies need the room.
        lowest = min(1 - result["summary"]["ceiling_hit_ratio"], *(row["miss_ratio"] for row in result["curves"]))
        made.axes.set_ylim(bottom=max(0, math.floor(10 * lowest - 0.2) / 10))
    yield made.figure


def _dollars(result: Result) -> Iterator[Figure]:
    no_cache = result["summary"]["no_cache"]
    field, label = (
        ("usd", "Cost of the trace")
        if no_cache["usd_per_mtok"] is None
        else ("usd_per_mtok", "Cost per million tokens")
    )
    if no_cache[field] is None:
        return
    caption = (
        "Modelled cost. It falls while hits save more than the cache's rent, then rises; buy near the lowest point."
    )
    with drawing("Dollars against cache size", caption) as made:
        _against_size(made.axes, result, field, [])
        made.axes.axhline(no_cache[field], color=MUTED, linestyle=":", label="no cache")
        # Rent doubles with each size, and would flatten the dip that the figure is there to show.
        lowest = min(no_cache[field], *(row[field] for row in result["curves"]))
        dip, top = no_cache[field] - lowest, made.axes.get_ylim()[1]
        if dip > 0 and top > no_cache[field] + dip:
            made.axes.set_ylim(max(0, lowest - dip / 10), no_cache[field] + dip / 2)
        made.axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: usd(value)))
        made.axes.set(ylabel=label)
    yield made.figure


def _reuse_times(result: Result) -> Iterator[Figure]:
    if rows := result["over_time"]["reuse_times"]:
        caption = "How long data lay unused before each possible hit. A TTL forfeits the bars to its right."
        with drawing("Reuse times", caption) as made:
            ages = [row["age"].removeprefix("under ") for row in rows]
            sns.barplot(x=ages, y=[row["share"] for row in rows], color=PALETTE[0], errorbar=None, ax=made.axes)
            made.axes.set(xlabel="Time since the last use, up to")
            _slant_labels(made.axes)
            percent_axis(made.axes, "Share of possible hits")
        yield made.figure


def ttl_surface(result: Result) -> Iterator[Figure]:
    if cells := result["over_time"]["ttl_surface"]:
        sizes = list(dict.fromkeys(cell["size"] for cell in cells))[-_SURFACE_COLUMNS:]
        ttls_s = list(dict.fromkeys(cell["ttl_s"] for cell in cells))[::-1]
        ratios = {(cell["ttl_s"], cell["size"]): 100 * cell["hit_ratio"] for cell in cells}
        caption = "LRU hit ratio in percent. Where a row stops rising to the right, the TTL binds and not the size."
        with drawing("TTL against cache size", caption) as made:
            labels = {"xticklabels": sizes, "yticklabels": [format_duration(ttl) if ttl else "none" for ttl in ttls_s]}
            grid = [[ratios[ttl_s, size] for size in sizes] for ttl_s in ttls_s]
            look: dict[str, Any] = {"cmap": "Blues", "cbar": False, "fmt": ".0f", "annot_kws": {"size": 9}}
            sns.heatmap(grid, annot=True, vmin=0, ax=made.axes, **labels, **look)
            made.axes.set(xlabel="Cache size", ylabel="TTL")
            _slant_labels(made.axes)
            made.axes.tick_params("y", labelrotation=0)
        yield made.figure


def _windows(result: Result) -> Iterator[Figure]:
    over_time, size = result["over_time"], focus_size(result)
    unbounded, starts_s = over_time["unbounded"], over_time["window_starts_s"]
    if unbounded is None or len(unbounded["hit_ratios"]) < 2:
        return
    caption = (
        f"Unbounded, the hit ratio ranges from {unbounded['lowest']:.0%} to {unbounded['highest']:.0%} between "
        "windows. If it still climbs at the end, the trace is too short; dips are bursts of new prompts or keys."
    )
    with drawing(f"Hit ratio over time at {size}", caption) as made:
        starts, styles = starts_s or over_time["window_first_steps"], series_styles(_series(result))
        for row in over_time["windows"]:
            if row["size"] == size:
                line(made.axes, starts, row["hit_ratios"], row["policy"], **styles[row["policy"]])
        line(made.axes, starts, unbounded["hit_ratios"], "unbounded", color=MUTED, linestyle=":")
        if starts_s:
            time_axis(made.axes)
        else:
            made.axes.set(xlabel="Start of the window (step)")
            made.axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: spoken(value)))
        percent_axis(made.axes, "Hit ratio")
    yield made.figure


def _working_sets(result: Result) -> Iterator[Figure]:
    views = [
        (
            "window",
            "window_s",
            format_duration,
            "Window length",
            "What a cache must hold to keep all data for that long, on average.",
        ),
        (
            "context",
            "context_tokens",
            count,
            "Context length (tokens)",
            "The distinct data in the whole trace, up to that depth of each prompt.",
        ),
    ]
    for name, field, show, label, caption in views:
        rows = [row for row in result["over_time"][f"working_set_by_{name}"] if row["working_set"]]
        if len(rows) > 1:
            size = "working_set" if rows[0]["working_set_bytes"] is None else "working_set_bytes"
            with drawing(f"Working set against {name} length", caption) as made:
                line(made.axes, [row[field] for row in rows], [row[size] for row in rows], color=PALETTE[0], marker="o")
                log_axis(made.axes.xaxis, show)
                ticks = [row[field] for row in rows][:: -(-len(rows) // 6)]
                made.axes.set_xticks(ticks, [show(tick) for tick in ticks])
                log_axis(made.axes.yaxis, *((count, 10) if size == "working_set" else (format_bytes, 2)))
                made.axes.set(xlabel=label, ylabel="Working set" + (" (objects)" if size == "working_set" else ""))
            yield made.figure
