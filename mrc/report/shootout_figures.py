"""The figures of a shootout. Each is drawn the same way for the page and for print."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mrc.batch.result import ShootoutResult, trace_on_system
from mrc.report.figures import (
    MUTED,
    PALETTE,
    Chart,
    format_axis,
    heatmap,
    name_axis,
    series_label,
    series_styles,
    share_axis,
    size_axis,
)
from mrc.report.formats import Format, nanoseconds, percent_change, rank, spoken
from mrc.report.page import distinct, name_of
from mrc.report.shootout import online_standings
from mrc.results import Row
from mrc.units import format_bytes, format_duration

#: Beside LRU and opt. More lines than this cannot be told apart.
_MOST_LINES = 6
_MOST_BARS, _LONGEST_LABEL, _MOST_SIZE_LABELS = 14, 40, 7
_DASHES = ["-.", ":", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 2)), (0, (7, 2, 2, 2))]
_SYSTEM_MEASURES: list[tuple[str, str, Format]] = [
    ("effective_latency_ns", "Effective latency", nanoseconds),
    ("ttft_p99_s", "TTFT p99", format_duration),
]

Styles = dict[str, dict[str, Any]]


class Plot(NamedTuple):
    #: For its files.
    name: str
    title: str
    caption: str
    rows: list[Row]
    draw: Callable[[Axes, list[Row]], None]

    @property
    def chart(self) -> Chart:
        return Chart(self.title, self.caption, lambda axes: self.draw(axes, self.rows))


def overviews(result: ShootoutResult) -> Iterator[Plot]:
    styles, note = _styles(result)
    ranked = online_standings(result)
    rows = [row for row in result["by_size"] if row["policy"] in styles and row["miss_reduction"] is not None]
    if rows and len(styles) > 1:
        caption = f"The mean share of LRU's misses that each policy avoids. Higher is better.{note}"
        yield Plot("miss-reduction", "Miss reduction by size", caption, rows, partial(_reductions, styles))
    if len(ranked) > 1:
        first = [row["policy"] for row in ranked[:_MOST_BARS]]
        rows = [row for name in first for row in result["by_size"] if row["policy"] == name]
        sizes = distinct(result["by_size"], "size_given")
        caption = "The mean rank by miss ratio among the online policies. Darker is better."
        yield Plot("rank", "Rank by size", caption, rows, partial(_ranks, sizes, len(ranked)))
    if rows := [row for row in ranked if row["miss_reduction"] or row["worst_miss_reduction"]][:_MOST_BARS]:
        caption = "A policy whose worst case lies left of zero loses to LRU on some trace at some size."
        yield Plot("worst-case", "Mean and worst case", caption, rows, _worst_cases)


def panels(result: ShootoutResult) -> Iterator[Plot]:
    """For each trace and system."""
    styles, note = _styles(result)
    groups: dict[str, list[Row]] = {}
    for row in result["means"]:
        if row["policy"] in styles:
            groups.setdefault(trace_on_system(row), []).append(row)
    for name, rows in groups.items():
        caption = f"Against the size of the {'top tier' if rows[0]['system'] else 'cache'}. Lower is better.{note}"
        draw = partial(_against_size, styles, "miss_ratio", "Miss ratio", None)
        yield Plot(f"miss-ratio-{name}", f"Miss ratio: {name}", caption, rows, draw)
        for field, label, show in _SYSTEM_MEASURES:
            known = [row for row in rows if row.get(field) is not None]
            if len(distinct(known, field)) > 1:
                draw = partial(_against_size, styles, field, label, show)
                yield Plot(f"{label}-{name}", f"{label}: {name}", "Modelled, against the top tier's size.", known, draw)


def _styles(result: ShootoutResult) -> tuple[Styles, str]:
    """The policies that get a line, each with a dash and a marker of its own for grey print, and a note on them."""
    names = [row["policy"] for row in result["standings"]]
    baselines = name_of("lru", result.labels), name_of("opt", result.labels)
    others = [name for name in names if name not in baselines]
    styles = series_styles((name for name in names if name not in others[_MOST_LINES:]), *baselines)
    for name, dashes in zip(others, _DASHES, strict=False):
        styles[name] = styles[name] | {"linestyle": dashes, "markerfacecolor": "white"}
    note = f" Of {len(others)} policies, the first {_MOST_LINES} by rank are drawn." * (len(others) > _MOST_LINES)
    return styles, note + " Bars are 95% intervals over seeds." * any(row["seeds"] > 1 for row in result["standings"])


def _short(name: str) -> str:
    """Without a file's folder. The end is kept, since the policies of a grid differ there."""
    name = re.sub(r"[^:+]*[/\\](?=[^:+]*\.py(?:$|[:+]))|\.py(?=$|[:+])", "", name) or name
    return name if len(name) <= _LONGEST_LABEL else f"{name[:11]}…{name[12 - _LONGEST_LABEL :]}"


def _folded(name: str) -> str:
    """On two lines if it is long, to leave the plot its width."""
    name = _short(name)
    joints = [match.start() for match in re.finditer(r"[+: ]", name)]
    if len(name) <= _LONGEST_LABEL // 2 or not joints:
        return name
    middle = min(joints, key=lambda joint: abs(2 * joint - len(name)))
    return f"{name[:middle]}\n{name[middle:]}"


def _lines(axes: Axes, styles: Styles, rows: list[Row], x_of: Callable[[Row], float], field: str) -> None:
    for name, style in styles.items():
        if known := sorted((row for row in rows if row["policy"] == name), key=x_of):
            x, y = [x_of(row) for row in known], [row[field] for row in known]
            axes.plot(x, y, label=(label := series_label(_short(name))), **style)
            if (margins := np.array([row.get(f"{field}_margin") or 0 for row in known])).any():
                axes.vlines(x, y - margins, y + margins, style["color"], linewidth=0.8, gid=label)


def _label_sizes(axes: Axes, sizes: list[Any], first: float = 0) -> None:
    name_axis(axes.xaxis, sizes, first)
    step = -(-len(sizes) // _MOST_SIZE_LABELS)
    axes.set_xticks(axes.get_xticks()[::step], sizes[::step])
    axes.set(xlabel="Cache size")


def _reductions(styles: Styles, axes: Axes, rows: list[Row]) -> None:
    sizes = distinct(rows, "size_given")
    _lines(axes, styles, rows, lambda row: sizes.index(row["size_given"]), "miss_reduction")
    _label_sizes(axes, sizes)
    share_axis(axes.yaxis, percent_change)
    axes.set(ylabel="Miss reduction against LRU")


def _ranks(sizes: list[Any], policy_count: int, axes: Axes, rows: list[Row]) -> None:
    names = distinct(rows, "policy")
    ranks = {(row["policy"], row["size_given"]): row["rank"] for row in rows}
    grid = [[ranks.get((name, size), np.nan) for size in sizes] for name in names]
    heatmap(axes, grid, rank, cmap="Blues_r", vmin=0.5, vmax=policy_count + 0.5)
    name_axis(axes.yaxis, names, 0.5, _folded)
    _label_sizes(axes, sizes, 0.5)


def _worst_cases(axes: Axes, rows: list[Row]) -> None:
    ys = range(len(rows))
    means, worst = ([row[key] for row in rows] for key in ("miss_reduction", "worst_miss_reduction"))
    axes.axvline(0, color=MUTED, linewidth=matplotlib.rcParams["axes.linewidth"])
    axes.hlines(ys, worst, means, color=MUTED)
    axes.plot(worst, ys, "x", color=PALETTE[1], markeredgewidth=1.5, label="worst case")
    axes.plot(means, ys, "o", color=PALETTE[0], label="mean")
    name_axis(axes.yaxis, [row["policy"] for row in rows], shorten=_folded)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    share_axis(axes.xaxis, percent_change)
    axes.set(xlabel="Miss reduction against LRU", ylim=(len(rows) - 0.5, -0.5))


def _against_size(styles: Styles, field: str, label: str, show: Format | None, axes: Axes, rows: list[Row]) -> None:
    in_bytes = all(row["capacity_bytes"] for row in rows)
    size, show_size = ("capacity_bytes", format_bytes) if in_bytes else ("capacity", spoken)
    _lines(axes, styles, rows, lambda row: row[size], field)
    # A tick at each size that has room for its label. A share says more as what it came to.
    labels = {row[size]: show_size(row[size]) if "%" in row["size_given"] else row["size_given"] for row in rows}
    size_axis(axes.xaxis, in_bytes=in_bytes, show_count=spoken, labels={round(at): text for at, text in labels.items()})
    least_ratio, ticks = (max(labels) / min(labels)) ** 0.19, [min(labels)]
    for amount in sorted(labels):
        ticks += [amount] * (amount > ticks[-1] * least_ratio)
    axes.set_xticks(ticks, [labels[tick] for tick in ticks])
    if show is None:
        share_axis(axes.yaxis)
    else:
        format_axis(axes.yaxis, show)
    axes.set(xlabel="Cache size" if in_bytes else "Cache size (entries)", ylabel=label)
