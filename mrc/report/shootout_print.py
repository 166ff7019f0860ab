"""`--figures`: a shootout's figures at the width of a paper's column, with their data."""

import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.figure import Figure as Canvas

from mrc.batch.result import ShootoutResult
from mrc.report.figures import BASE_STYLE
from mrc.report.page import file_stem
from mrc.report.shootout_figures import Plot, overviews, panels
from mrc.report.tables import as_csv

#: A column of the ACM and USENIX templates.
COLUMN_INCHES = 3.33
_HEIGHT_INCHES, _LEGEND_ROW_INCHES, _LEGEND_LETTERS = 2.0, 0.14, 76
_STYLE: Any = BASE_STYLE | {
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "font.size": 7.5,
    "legend.fontsize": 7,
    "lines.linewidth": 1.0,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0.8,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e0e0e0",
    "grid.linewidth": 0.4,
}
#: Without dates, the same figure is the same file.
_FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def for_print(result: ShootoutResult) -> Iterator[tuple[str, bytes]]:
    """File names and their content."""
    uses: Counter[str] = Counter()
    for chart in [*overviews(result), *panels(result)]:
        name = file_stem(chart.name)
        uses[name] += 1
        name += f"_{uses[name]}" * (uses[name] > 1)
        fields = list(dict.fromkeys(field for row in chart.rows for field in row))
        yield f"{name}.csv", as_csv([fields, *(map(row.get, fields) for row in chart.rows)])
        yield from ((f"{name}.{kind}", content) for kind, content in _drawn(chart).items())


def _drawn(chart: Plot) -> dict[str, bytes]:
    with matplotlib.rc_context(_STYLE):
        canvas = Canvas(figsize=(COLUMN_INCHES, _HEIGHT_INCHES), layout="constrained")
        chart.draw(axes := canvas.subplots(), chart.rows)
        for line in axes.lines:
            # Light colours would fade in grey.
            line.set_color(to_hex(0.75 * to_rgba_array(line.get_color())[0, :3]))
        if labels := axes.get_legend_handles_labels()[1]:
            columns = max(1, min(4, _LEGEND_LETTERS // (max(map(len, labels)) + 8)))
            canvas.legend(loc="outside upper center", ncols=columns, handlelength=3, columnspacing=1, borderpad=0)
            canvas.set_figheight(_HEIGHT_INCHES + _LEGEND_ROW_INCHES * -(-len(labels) // columns))
        files = {kind: io.BytesIO() for kind in _FORMATS}
        for kind, metadata in _FORMATS.items():
            canvas.savefig(files[kind], format=kind, metadata=metadata)
    return {kind: file.getvalue() for kind, file in files.items()}
