"""What charts are made of. Each axis has a format for its ticks, and one for the value under the pointer."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MultipleLocator, NullLocator, PercentFormatter

from mrc.report.formats import Format, count, percent
from mrc.results import Row
from mrc.units import format_bytes, format_duration

# The Okabe-Ito colours stay apart for colour-blind readers. Markers keep series apart in grey and beyond seven.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31"]
INK, MUTED = "#1c2128", "#6a737d"
#: Of the series of a chart whose first is the answer.
COLOURS = [PALETTE[0], MUTED, *PALETTE[1:]]
MARKERS = "osD^vPX<>"
_TIME_TICKS, _LEAST_BAR_ROWS, _LONGEST_NAME, _ROOMY_COLUMNS = 6, 3, 22, 8
_TICK_STEPS_S = (10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800)
#: Of the page and of print alike.
BASE_STYLE = {
    "svg.hashsalt": "mrc",
    "text.parse_math": False,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
#: The looks of a figure's main line, of a second one, and of a line to measure them against.
MAIN: Row = {"color": PALETTE[0]}
DASHED: Row = {"color": MUTED, "linestyle": "--"}
DOTTED: Row = {"color": MUTED, "linestyle": ":"}

Draw = Callable[[Axes], None]


class Chart(NamedTuple):
    """It draws no legend. An artist belongs to the series of its label, or of its gid."""

    title: str
    #: What to read from it.
    caption: str
    draw: Draw


class Charts(list[Chart]):
    """The main one first."""

    def add(self, title: str, caption: str) -> Callable[[Draw], None]:
        return lambda draw: self.append(Chart(title, caption, draw))

    def add_bars(
        self, title: str, caption: str, names: list[str], series: dict[str, list[float]], show: Format, label: str
    ) -> None:
        self.append(Chart(title, caption, lambda axes: bars(axes, names, series, show, label)))


def series_styles(names: Iterable[str], lru: str, opt: str) -> dict[str, dict[str, Any]]:
    """One look per policy for the whole report. The two that are so named always have the same."""
    others = zip(itertools.cycle(PALETTE[1:]), itertools.cycle(MARKERS[1:]), strict=False)
    fixed = {lru: {"color": PALETTE[0], "marker": "o"}, opt: {"color": INK, "marker": ".", "linestyle": "--"}}
    return {name: fixed.get(name) or dict(zip(("color", "marker"), next(others), strict=True)) for name in names}


def series_label(name: str) -> str:
    """Matplotlib hides a label that starts with _."""
    return f" {name}" if name.startswith("_") else name


def line(axes: Axes, rows: list[Row], x: str, y: str, name: str = "", **style: Any) -> None:
    """Field `y` against field `x`, in the rows where it is known."""
    xs, ys = ([row[field] for row in rows if row[y] is not None] for field in (x, y))
    label = series_label(name) or None
    sns.lineplot(x=xs, y=ys, ax=axes, label=label, estimator=None, legend=False, markersize=6, **style)


def format_axis(axis: Any, show: Format, ticks: Any = None) -> None:
    """`ticks` is a Matplotlib formatter, for where they need fewer digits than a value."""
    axis.set_major_formatter(ticks or (lambda value, _: show(value)))
    setattr(axis.axes, f"fmt_{axis.axis_name}data", show)


def log_axis(axis: Any, show: Format, base: int = 10) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)
    axis.set_major_locator(LogLocator(base=base, numticks=7))
    axis.set_minor_locator(NullLocator())
    format_axis(axis, show)


def size_axis(
    axis: Any, *, in_bytes: bool, show_count: Format = count, labels: Mapping[float, str] | None = None
) -> None:
    """A size in `labels` reads as it does in the tables."""
    show = format_bytes if in_bytes else show_count
    log_axis(axis, show, base=2 if in_bytes else 10)
    format_axis(axis, lambda size: (labels or {}).get(round(size)) or show(size), axis.get_major_formatter())


def name_axis(axis: Any, names: Sequence[str], first: float = 0, shorten: Format | None = None) -> None:
    """A name at each whole step from `first`."""
    format_axis(axis, lambda at: names[round(at - first)] if 0 <= round(at - first) < len(names) else "")
    axis.set_ticks([first + at for at in range(len(names))], list(map(shorten or _shortened, names)))


def _shortened(name: str) -> str:
    """Both ends are kept, since names often differ only at one."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def stacked(quantity: str) -> str:
    """The unit under the number, where many stand side by side."""
    return quantity.replace(" ", "\n", 1)


def share_axis(axis: Any, show: Format = percent) -> None:
    format_axis(axis, show, PercentFormatter(1))


def percent_axis(axes: Axes, label: str) -> None:
    share_axis(axes.yaxis)
    axes.set(ylabel=label, ylim=(0, min(1.009, axes.get_ylim()[1])))


def label_axis(axes: Axes, label: str, show: Format) -> None:
    axes.locator_params("y", integer=show is count)
    format_axis(axes.yaxis, show, lambda value, _: show(value) if value else "0")
    axes.set(ylabel=label, ylim=(0, 1.06 * axes.dataLim.ymax if 0 < axes.dataLim.ymax < math.inf else None))


def time_axis(axes: Axes) -> None:
    start_s, end_s = axes.dataLim.intervalx
    wanted_s = (end_s - start_s) / _TIME_TICKS
    if _TICK_STEPS_S[0] <= wanted_s <= _TICK_STEPS_S[-1]:
        axes.xaxis.set_major_locator(MultipleLocator(min(step_s for step_s in _TICK_STEPS_S if step_s >= wanted_s)))
    format_axis(axes.xaxis, lambda value: format_duration(value) if value > 0 else "0")
    axes.set(xlabel="Time into the trace")


def bars(axes: Axes, names: list[str], series: dict[str, list[float]], show: Format, label: str) -> None:
    """Horizontal bars with their values at the ends. One series may be named "", and has no legend."""
    values, hues = [value for values in series.values() for value in values], [name for name in series for _ in names]
    look: Row = {"palette": COLOURS[: len(series)], "saturation": 1}
    # By position, since seaborn would merge bars of one name.
    ys = [*range(len(names))] * len(series)
    sns.barplot(x=values, y=ys, hue=hues, orient="y", errorbar=None, legend=False, ax=axes, **look)
    for container, (name, lengths) in zip(axes.containers, series.items(), strict=False):
        container.set_label(name if len(series) > 1 else "")
        texts = [show(value) if value else "" for value in lengths]
        axes.bar_label(container, texts, padding=3, fontsize=10, gid=container.get_label())  # type: ignore[arg-type]
    name_axis(axes.yaxis, names)
    format_axis(axes.xaxis, show)
    margin = 0.5 + max(0, _LEAST_BAR_ROWS - len(names)) / 2
    axes.set_ylim(len(names) - 1 + margin, -margin)
    least, most = min(0, *values), max(0, *values)
    if least < 0:
        axes.axvline(0, color=MUTED, linewidth=0.8)
    # For the values at the ends.
    room = (most - least or 1) * (0.9 if least < 0 < most else 0.45 if least else 0.25)
    axes.set(xlabel=label, xticks=[], xlim=(least - room * (least < 0), most + room * (most > 0 or not least)))


def heatmap(axes: Axes, grid: list[list[float]], show: Format, **look: Any) -> None:
    """With the value in each cell that has one. Its axes are named from 0.5."""
    texts = [[show(value) for value in row] for row in grid]
    no_ticks: Row = {"xticklabels": False, "yticklabels": False}
    font = {"size": "small" if len(grid[0]) <= _ROOMY_COLUMNS else "x-small"}
    sns.heatmap(grid, annot=texts, fmt="", annot_kws=font, cbar=False, ax=axes, **no_ticks, **look)
    axes.grid(visible=False)
