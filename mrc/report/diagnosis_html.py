"""The HTML report of `mrc diagnose`."""

from mrc.diagnosis.result import DiagnosisResult
from mrc.report.diagnosis import COLD, describe
from mrc.report.figures import DOTTED, MAIN, PALETTE, Figures, bars, line, percent_axis, time_axis
from mrc.report.html import render
from mrc.report.page import percent
from mrc.results import Row


def as_html(result: DiagnosisResult, command: str) -> bytes:
    cold = [{"kind": COLD, "share": result.cold_misses["share"] or 0}] if result.cold_misses else []
    findings_figure(figures := Figures(), [*result["findings"], *cold], result.rules["counts"])
    if result["over_time"][1:]:
        _over_time(figures, result)
    return render(result, describe(result), figures, command)


def _over_time(figures: Figures, result: DiagnosisResult) -> None:
    caption = "Where both lines fall, the prompts changed. Where only the reported one does, the cache did."
    with figures.add("Reported hits over time", caption) as axes:
        line(axes, result["over_time"], "start_s", "reported_hit_ratio", "reported", **MAIN)
        if result.ceiling_hit_ratio is not None:
            line(axes, result["over_time"], "start_s", "ceiling_hit_ratio", "unbounded", **DOTTED)
        for colour, row in zip(PALETTE[1:], (row for row in result["findings"] if row["since_s"]), strict=False):
            axes.axvline(row["since_s"], color=colour, linewidth=1, label=f"{row['kind']} begins")
        time_axis(axes)
        percent_axis(axes, "Hit ratio")


def findings_figure(figures: Figures, findings: list[Row], unit: str) -> None:
    if findings:
        with figures.add("What each cause loses", "The hits that its remedy gains. Start at the top.") as axes:
            shares = {"": [row["share"] for row in findings]}
            bars(axes, [row["kind"] for row in findings], shares, percent, f"Share of all {unit}")
