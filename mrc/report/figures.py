"""The look of every figure, and its SVG."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, MultipleLocator, NullLocator, PercentFormatter

from mrc.units import format_duration

# The Okabe-Ito colours stay apart for colour-blind readers. Markers keep series apart in grey and beyond seven.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31"]
INK, MUTED = "#1c2128", "#6a737d"
_MARKERS = "osD^vPX<>"
_SIZE_INCHES = (6.0, 3.6)
_TIME_TICKS, _LEAST_BAR_ROWS = 6, 3
_TICK_STEPS_S = (10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mrc",
    "text.parse_math": False,
    "font.size": 11,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.fontsize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Figure(NamedTuple):
    title: str
    #: What to read from it.
    caption: str
    svg: str


class Drawing:
    """Axes inside `drawing()`. Afterwards `figure` is the result."""

    axes: Axes
    figure: Figure


@contextmanager
def drawing(title: str, caption: str) -> Iterator[Drawing]:
    with matplotlib.rc_context(sns.axes_style("whitegrid") | _STYLE):
        canvas, made = Canvas(figsize=_SIZE_INCHES, layout="constrained"), Drawing()
        made.axes = canvas.subplots()
        yield made
        if made.axes.get_legend_handles_labels()[0]:
            if legend := made.axes.get_legend():
                legend.remove()
            longest = max(map(len, made.axes.get_legend_handles_labels()[1]))
            canvas.legend(loc="outside upper center", ncols=max(1, min(5, 62 // (longest + 6))))
        text = io.StringIO()
        canvas.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    made.figure = Figure(title, caption, text.getvalue()[text.getvalue().index("<svg") :])


def series_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """One look per policy for the whole report. `lru` and `opt` always have the same."""
    others = zip(itertools.cycle(PALETTE[1:]), itertools.cycle(_MARKERS[1:]), strict=False)
    fixed = {"lru": {"color": PALETTE[0], "marker": "o"}, "opt": {"color": INK, "marker": ".", "linestyle": "--"}}
    return {name: fixed.get(name) or dict(zip(("color", "marker"), next(others), strict=True)) for name in names}


def line(axes: Axes, x: list[Any], y: list[Any], label: str | None = None, **style: Any) -> None:
    sns.lineplot(x=x, y=y, ax=axes, label=label, estimator=None, legend=False, markersize=6, **style)


def log_axis(axis: Any, show: Callable[[float], str], base: int = 10) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)
    axis.set_major_locator(LogLocator(base=base, numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))


def percent_axis(axes: Axes, label: str) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel=label, ylim=(0, min(1.02, axes.get_ylim()[1])))


def label_axis(axes: Axes, label: str, show: Callable[[float], str]) -> None:
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: show(value) if value else "0"))
    axes.set(ylabel=label, ylim=(0, None))


def time_axis(axes: Axes) -> None:
    start_s, end_s = axes.dataLim.intervalx
    wanted_s = (end_s - start_s) / _TIME_TICKS
    if _TICK_STEPS_S[0] <= wanted_s <= _TICK_STEPS_S[-1]:
        axes.xaxis.set_major_locator(MultipleLocator(min(step_s for step_s in _TICK_STEPS_S if step_s >= wanted_s)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_duration(value) if value > 0 else "0"))
    axes.set(xlabel="Time into the trace")


def bars(
    axes: Axes, names: list[str], series: dict[str, list[float]], show: Callable[[float], str], label: str
) -> None:
    """Level bars with their values at the ends. One series may be named "", and has no legend."""
    values, hues = [value for own in series.values() for value in own], [name for name in series for _ in names]
    colours = [PALETTE[0], MUTED, *PALETTE[1:]][: len(series)]
    # By position, since seaborn would merge bars of one name.
    places = [*range(len(names))] * len(series)
    sns.barplot(
        x=values, y=places, hue=hues, orient="y", palette=colours, errorbar=None, legend=len(series) > 1, ax=axes
    )
    for container, own in zip(axes.containers, series.values(), strict=False):
        axes.bar_label(container, [show(value) if value else "" for value in own], padding=3, fontsize=10)  # type: ignore[arg-type]
    axes.set_yticks(range(len(names)), names)
    margin = 0.5 + max(0, _LEAST_BAR_ROWS - len(names)) / 2
    axes.set_ylim(len(names) - 1 + margin, -margin)
    axes.set(xlabel=label, xticks=[], xlim=(min(0, *values) * 1.25, max(0, *values) * 1.2 or 1))
