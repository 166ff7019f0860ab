"""A chart on a figure of its own, in which no label covers another."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.text import Text

from mrc.report.figures import BASE_STYLE

#: Narrow enough for its text to be read on a phone.
SIZE_INCHES = (5.2, 3.3)
_ROW_INCHES, _AXIS_INCHES, _GAP_POINTS = 0.22, 0.7, 5
_STYLE = BASE_STYLE | {"svg.fonttype": "none", "font.size": 11, "grid.color": "#e6e9ed", "legend.fontsize": 10}


@contextmanager
def page_style(**settings: str) -> Iterator[None]:
    with matplotlib.rc_context(sns.axes_style("whitegrid") | _STYLE | settings), warnings.catch_warnings():
        # The text stays text, and the browser has more fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def fit(axes: Axes) -> None:
    """Give rows of names the height that they need, and leave out the labels that would still touch."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    if axes.yaxis_inverted():
        lines = sum(label.get_text().count("\n") + 1 for label in axes.get_yticklabels())
        figure.set_figheight(max(figure.get_figheight(), _AXIS_INCHES + _ROW_INCHES * max(lines, len(axes.patches))))
    keep_labels_apart(axes)


def keep_labels_apart(axes: Axes) -> None:
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    gap = _GAP_POINTS * figure.dpi / 72
    for axis, room in (axes.xaxis, gap), (axes.yaxis, 0):
        low, high = sorted(axis.get_view_interval())
        labels = [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        step = next(step for step in itertools.count(1) if _are_apart(labels[::step], room))
        for position, label in enumerate(labels):
            label.set_visible(position % step == 0)
    if not _are_apart(axes.texts, 0):
        for text in axes.texts:
            text.set_visible(False)


def _are_apart(texts: Sequence[Text], gap: float) -> bool:
    boxes = [text.get_window_extent().padded(gap / 2, 0) for text in texts if text.get_text()]
    return all(box.count_overlaps(boxes[position + 1 :]) == 0 for position, box in enumerate(boxes))
