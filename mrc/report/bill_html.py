"""The HTML report of `mrc bill`."""

from matplotlib.axes import Axes

from mrc.billing.result import BillResult
from mrc.report.bill import PARTS, about_replays, describe, part_rows
from mrc.report.figures import PALETTE, Charts, label_axis, name_axis
from mrc.report.formats import usd
from mrc.report.html import Report
from mrc.results import Row

_MOST_DAYS = 120


def report(result: BillResult) -> Report:
    charts = Charts()
    settings = [row for row in result["scenarios"] if row["kind"] not in ("pings", "model")]
    if settings[1:]:
        _costs(charts, "What each setting costs", about_replays(result), settings, "name")
    if findings := result["findings"]:
        _costs(charts, "What each finding costs", "Dollars paid above the price without it.", findings, "kind")
    if result["by_day"][1:]:
        _days(charts, result["by_day"][-_MOST_DAYS:])
    if not charts and (parts := part_rows(result)):
        _costs(charts, "What the bill pays for", "At list prices.", parts, "part")
    return Report.of(result, describe(result), charts)


def _costs(charts: Charts, title: str, caption: str, rows: list[Row], name: str) -> None:
    charts.add_bars(title, caption, [row[name] for row in rows], {"": [row["usd"] for row in rows]}, usd, "Cost")


def _days(charts: Charts, days: list[Row]) -> None:
    @charts.add("The bill by day", f"The last {len(days)} days with traffic. A jump in writes is a cache that missed.")
    def _(axes: Axes) -> None:
        bottoms = [0.0] * len(days)
        for (field, name), colour in zip(PARTS.items(), PALETTE, strict=False):
            if any(heights := [day[field] for day in days]):
                axes.bar(range(len(days)), heights, bottom=bottoms, label=name, color=colour, linewidth=0)
                bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
        name_axis(axes.xaxis, [day["name"] for day in days])
        axes.xaxis.grid(visible=False)
        label_axis(axes, "Cost", usd)
