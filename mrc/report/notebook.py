"""A result in a notebook."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from mrc.errors import MrcError
from mrc.report.drawing import SIZE_INCHES, fit, keep_labels_apart, page_style
from mrc.report.figures import Chart
from mrc.report.html import data_link, templates
from mrc.report.views import report_of
from mrc.results import Shown

_MOST_ROWS, _LEGEND_INCHES = 24, 1.8
_SIZE_INCHES = SIZE_INCHES[0] + _LEGEND_INCHES, SIZE_INCHES[1] + 0.3


def as_html(result: Shown) -> str:
    """It has no script and no style sheet, which would reach other cells or be stripped from an untrusted notebook."""
    report, image = report_of(result), None
    if report.charts:
        with page_style():
            canvas = Canvas(figsize=_SIZE_INCHES, layout="constrained")
            fit(_drawn(report.charts[0], canvas.subplots(), is_alone=True))
            canvas.savefig(png := io.BytesIO(), format="png", dpi=144)
        image = data_link(png.getvalue(), "image/png")
    table = next((table for table in report.page.tables if table.rows), None)
    return templates().get_template("cell.html").render(report=report, table=table, image=image, most_rows=_MOST_ROWS)


def plot(result: Shown, title: str | None, axes: Axes | None) -> Axes:
    charts = report_of(result).charts
    if not (found := [chart for chart in charts if (title or "").lower() in chart.title.lower()]):
        titles = ", ".join(repr(chart.title) for chart in charts)
        raise MrcError(f"no chart has {title!r} in its title. There are {titles}." if charts else "it has no chart.")
    with page_style():
        if axes is not None:
            keep_labels_apart(_drawn(found[0], axes, is_alone=False))
            return axes
        from matplotlib import pyplot

        axes = pyplot.subplots(figsize=_SIZE_INCHES, layout="constrained")[1]
        fit(_drawn(found[0], axes, is_alone=True))
    return axes


def _drawn(chart: Chart, axes: Axes, *, is_alone: bool) -> Axes:
    chart.draw(axes)
    axes.set_title(chart.title)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(**({"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_alone else {}))
    return axes
