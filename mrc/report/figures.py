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
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

# The Okabe-Ito colours stay apart for colour-blind readers. Markers keep series apart in grey and beyond seven.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C6D31"]
INK, MUTED = "#1c2128", "#6a737d"
_MARKERS = "osD^vPX<>"
_SIZE_INCHES = (6.0, 3.6)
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
