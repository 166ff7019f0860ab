"""The HTML report of `mrc compare`."""

from mrc.comparison.result import ComparisonResult
from mrc.report.comparison import PARTS, describe, points
from mrc.report.figures import Figures, bars
from mrc.report.html import render
from mrc.report.page import percent

_MOST_BARS = 8


def as_html(result: ComparisonResult, command: str) -> bytes:
    figures = Figures()
    for split in result["split"][:1]:
        parts = {title: split[field] for field, title in PARTS.items() if split[field] is not None}
        with figures.add("What changed the hit ratio", "The parts add up to the change. Left is a fall.") as axes:
            bars(axes, list(parts), {"": list(parts.values())}, points, "Points of hit ratio")
        for by in dict.fromkeys(row["by"] for row in result["groups"]):
            rows = [row for row in result["groups"] if row["by"] == by][:_MOST_BARS]
            ratios = {side: [row[f"{side}_{split['of']}"] or 0 for row in rows] for side in ("before", "after")}
            with figures.add(f"Hit ratio by {by}", "The busiest first.") as axes:
                bars(axes, [row["name"] or "(none)" for row in rows], ratios, percent, "Hit ratio")
    return render(result, describe(result), figures, command)
