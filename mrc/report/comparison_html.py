"""The HTML report of `mrc compare`."""

from mrc.comparison.result import ComparisonResult
from mrc.report.comparison import PARTS, describe
from mrc.report.figures import Charts
from mrc.report.formats import count, percent, points_change
from mrc.report.html import Report
from mrc.report.page import distinct

_MOST_BARS = 8


def report(result: ComparisonResult) -> Report:
    charts, sides = Charts(), ("before", "after")
    for split in result["split"][:1]:
        parts = {title: split[field] for field, title in PARTS.items() if split[field] is not None}
        caption, changes = "The parts add up to the change. Left is a fall.", {"": list(parts.values())}
        charts.add_bars("What changed the hit ratio", caption, list(parts), changes, points_change, "Change")
        for by in distinct(result["groups"], "by"):
            rows = [row for row in result["groups"] if row["by"] == by][:_MOST_BARS]
            ratios = {side: [row[f"{side}_{split['of']}"] or 0 for row in rows] for side in sides}
            names = [row["name"] or "(none)" for row in rows]
            charts.add_bars(f"Hit ratio by {by}", "The busiest first.", names, ratios, percent, "Hit ratio")
    if not charts:
        lengths = {side: [result[side][f"mean_{kind}_tokens"] or 0 for kind in ("input", "output")] for side in sides}
        charts.add_bars("Mean lengths", "Hits cannot be compared.", ["prompt", "reply"], lengths, count, "Tokens")
    return Report.of(result, describe(result), charts)
