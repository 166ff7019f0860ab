"""The HTML report of `mrc diagnose`."""

from matplotlib.axes import Axes

from mrc.diagnosis.result import DiagnosisResult
from mrc.report import explorer
from mrc.report.diagnosis import COLD, describe
from mrc.report.figures import DOTTED, MAIN, PALETTE, Charts, line, percent_axis, time_axis
from mrc.report.formats import percent
from mrc.report.html import Report
from mrc.results import Row


def report(result: DiagnosisResult) -> Report:
    cold = [{"kind": COLD, "share": result.cold_misses["share"] or 0}] if result.cold_misses else []
    findings_chart(charts := Charts(), [*result["findings"], *cold], result.rules["counts"])
    if result["over_time"][1:]:
        _over_time(charts, result)
    return Report.of(result, describe(result), charts, explorer.of_fleet(result.explorer, []))


def _over_time(charts: Charts, result: DiagnosisResult) -> None:
    caption = "Where both lines fall, the prompts changed. Where only the reported one does, the cache did."

    @charts.add("Reported hits over time", caption)
    def _(axes: Axes) -> None:
        line(axes, result["over_time"], "start_s", "reported_hit_ratio", "reported", **MAIN)
        if result.ceiling_hit_ratio is not None:
            line(axes, result["over_time"], "start_s", "ceiling_hit_ratio", "unbounded", **DOTTED)
        for colour, row in zip(PALETTE[1:], (row for row in result["findings"] if row["since_s"]), strict=False):
            axes.axvline(row["since_s"], color=colour, linewidth=1, label=f"{row['kind']} begins")
        time_axis(axes)
        percent_axis(axes, "Hit ratio")


def findings_chart(charts: Charts, findings: list[Row], unit: str) -> None:
    if findings:
        names, shares = [row["kind"] for row in findings], {"": [row["share"] or 0 for row in findings]}
        caption = "The hits that its remedy gains. Start at the top."
        charts.add_bars("What each cause loses", caption, names, shares, percent, f"Share of all {unit}")
