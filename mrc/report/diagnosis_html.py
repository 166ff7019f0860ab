"""The HTML report of `mrc diagnose`."""

from mrc.diagnosis.result import DiagnosisResult
from mrc.report.diagnosis import COLD, describe
from mrc.report.figures import Figures, bars
from mrc.report.html import render
from mrc.report.page import percent
from mrc.results import Row


def as_html(result: DiagnosisResult, command: str) -> bytes:
    cold = [{"kind": COLD, "share": result.cold_misses["share"] or 0}] if result.cold_misses else []
    findings_figure(figures := Figures(), [*result["findings"], *cold], result.rules["counts"])
    return render(result, describe(result), figures, command)


def findings_figure(figures: Figures, findings: list[Row], unit: str) -> None:
    if findings:
        with figures.add("What each cause loses", "The hits that its remedy gains. Start at the top.") as axes:
            shares = {"": [row["share"] for row in findings]}
            bars(axes, [row["kind"] for row in findings], shares, percent, f"Share of all {unit}")
