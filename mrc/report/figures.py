"""The look of every figure, and its SVG."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import LogLocator, MultipleLocator, NullLocator, PercentFormatter

from mrc.report.page import Format, count
from mrc.results import Row
from mrc.units import format_bytes, format_duration

# The Okabe-Ito colours stay apart for colour-blind readers. Markers keep series apart in grey and beyond seven.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31"]
INK, MUTED = "#1c2128", "#6a737d"
_MARKERS = "osD^vPX<>"
_SIZE_INCHES = (6.0, 3.6)
_TIME_TICKS, _LEAST_BAR_ROWS = 6, 3
_TICK_STEPS_S = (10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800)
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
#: Of the page and of print alike.
BASE_STYLE = {
    "svg.hashsalt": "mrc",
    "text.parse_math": False,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_STYLE = BASE_STYLE | {"svg.fonttype": "none", "font.size": 11, "grid.color": "#e6e9ed", "legend.fontsize": 10}
#: The looks of a figure's main line, of a second one, and of a line to measure them against.
MAIN: Row = {"color": PALETTE[0]}
DASHED: Row = {"color": MUTED, "linestyle": "--"}
DOTTED: Row = {"color": MUTED, "linestyle": ":"}


class Figure(NamedTuple):
    title: str
    #: What to read from it.
    caption: str
    svg: str


class Figures(list[Figure]):
    @contextmanager
    def add(self, title: str, caption: str) -> Iterator[Axes]:
        """What is drawn on the axes becomes the next figure."""
        with matplotlib.rc_context(sns.axes_style("whitegrid") | _STYLE):
            canvas = Canvas(figsize=_SIZE_INCHES, layout="constrained")
            yield (axes := canvas.subplots())
            if labels := axes.get_legend_handles_labels()[1]:
                if legend := axes.get_legend():
                    legend.remove()
                canvas.legend(loc="outside upper center", ncols=max(1, min(5, 62 // (max(map(len, labels)) + 6))))
            canvas.savefig(text := io.StringIO(), format="svg", metadata=_NO_METADATA)
        self.append(Figure(title, caption, text.getvalue()[text.getvalue().index("<svg") :]))


def series_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """One look per policy for the whole report. `lru` and `opt` always have the same."""
    others = zip(itertools.cycle(PALETTE[1:]), itertools.cycle(_MARKERS[1:]), strict=False)
    fixed = {"lru": {"color": PALETTE[0], "marker": "o"}, "opt": {"color": INK, "marker": ".", "linestyle": "--"}}
    return {name: fixed.get(name) or dict(zip(("color", "marker"), next(others), strict=True)) for name in names}


def line(axes: Axes, rows: list[Row], x: str, y: str, label: str | None = None, **style: Any) -> None:
    """Field `y` against field `x`, in the rows where it is known."""
    xs, ys = ([row[field] for row in rows if row[y] is not None] for field in (x, y))
    sns.lineplot(x=xs, y=ys, ax=axes, label=label, estimator=None, legend=False, markersize=6, **style)


def log_axis(axis: Any, show: Format, base: int = 10) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)
    axis.set_major_locator(LogLocator(base=base, numticks=7))
    axis.set_minor_locator(NullLocator())
    format_ticks(axis, show)


def size_axis(axis: Any, *, in_bytes: bool, show_count: Format = count) -> None:
    log_axis(axis, format_bytes if in_bytes else show_count, base=2 if in_bytes else 10)


def format_ticks(axis: Any, show: Format) -> None:
    axis.set_major_formatter(lambda value, _: show(value))


def percent_axis(axes: Axes, label: str) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel=label, ylim=(0, min(1.02, axes.get_ylim()[1])))


def label_axis(axes: Axes, label: str, show: Format) -> None:
    format_ticks(axes.yaxis, lambda value: show(value) if value else "0")
    axes.set(ylabel=label, ylim=(0, None))


def time_axis(axes: Axes) -> None:
    start_s, end_s = axes.dataLim.intervalx
    wanted_s = (end_s - start_s) / _TIME_TICKS
    if _TICK_STEPS_S[0] <= wanted_s <= _TICK_STEPS_S[-1]:
        axes.xaxis.set_major_locator(MultipleLocator(min(step_s for step_s in _TICK_STEPS_S if step_s >= wanted_s)))
    format_ticks(axes.xaxis, lambda value: format_duration(value) if value > 0 else "0")
    axes.set(xlabel="Time into the trace")


def bars(axes: Axes, names: list[str], series: dict[str, list[float]], show: Format, label: str) -> None:
    """Horizontal bars with their values at the ends. One series may be named "", and has no legend."""
    values, hues = [value for values in series.values() for value in values], [name for name in series for _ in names]
    colours = [PALETTE[0], MUTED, *PALETTE[1:]][: len(series)]
    # By position, since seaborn would merge bars of one name.
    ys = [*range(len(names))] * len(series)
    sns.barplot(x=values, y=ys, hue=hues, orient="y", palette=colours, errorbar=None, legend=len(series) > 1, ax=axes)
    for container, lengths in zip(axes.containers, series.values(), strict=False):
        axes.bar_label(container, [show(value) if value else "" for value in lengths], padding=3, fontsize=10)  # type: ignore[arg-type]
    axes.set_yticks(range(len(names)), names)
    margin = 0.5 + max(0, _LEAST_BAR_ROWS - len(names)) / 2
    axes.set_ylim(len(names) - 1 + margin, -margin)
    axes.set(xlabel=label, xticks=[], xlim=(min(0, *values) * 1.25, max(0, *values) * 1.2 or 1))
