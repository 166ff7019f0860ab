"""What a notebook shows of traces, and of the results that have no report of their own."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from mrc.analysis.summary import describe_log
from mrc.report import figures as plot
from mrc.report.figures import Charts
from mrc.report.formats import count, spoken
from mrc.report.html import Report
from mrc.report.page import Page, counted
from mrc.report.tables import Column, PageTable
from mrc.results import Row
from mrc.trace import Trace
from mrc.units import format_number

if TYPE_CHECKING:
    from mrc.analysis.policy_checks import PolicyCheckResult
    from mrc.generators.synthesis import Written
    from mrc.recording.result import RecordResult

_WINDOWS = 40
_TOTALS: list[Column] = ["kind", "format", "requests", "duration_s"]
_TOTALS += [("Input tokens", "input_tokens", spoken), ("Output tokens", "output_tokens", spoken)]


def _page(title: str, answer: str, table: PageTable) -> Page:
    return Page(title=title, subject="", answers=[answer], tables=[table], basis="")


def _size(totals: Row) -> str:
    words = ("request",) if totals["kind"] == "prefix" else ("access", "accesses")
    return counted(totals["requests"], *words)


def of_trace(trace: Trace) -> Report:
    time_s, charts = trace.numbers("time_s", np.float64), Charts()
    totals = describe_log(trace) | {"duration_s": float(np.ptp(time_s)) or None}
    what = "Requests" if trace.kind == "prefix" else "Accesses"
    if totals["duration_s"]:
        counts, edges_s = np.histogram(time_s - time_s[0], min(_WINDOWS, len(trace)))
        rows = [{"start_s": start_s, "rate": n / edges_s[1]} for start_s, n in zip(edges_s, counts, strict=False)]

        @charts.add(f"{what} over time", "A fleet must be sized for the peaks.")
        def _(axes: Axes) -> None:
            plot.line(axes, rows, "start_s", "rate", **plot.MAIN)
            plot.time_axis(axes)
            plot.label_axis(axes, f"{what}/s", format_number)
    else:
        charts.add_bars("Its size", "It has no times.", [trace.kind], {"": [len(trace)]}, count, what)
    page = _page("Trace", f"{trace.origin}: {_size(totals)}.", PageTable.of("Totals", [totals], _TOTALS, 2))
    return Report(page, charts, trace.provenance.warnings)


def of_conversion(result: Any) -> Report:
    report, output = of_trace(result.trace), result.output
    return replace(report, page=replace(report.page, subject=f"Written to {output}." if output else ""))


def of_written(result: "Written") -> Report:
    totals: Row = dict(result.trace or {})
    charts = Charts()
    sizes = {key: totals[key] for key in ("requests", "input_tokens", "output_tokens") if totals.get(key)}
    if sizes:
        names = [name.replace("_", " ") for name in sizes]
        charts.add_bars("What was written", "In all.", names, {"": list(sizes.values())}, spoken, "Count")
    answer = f"Wrote {_size(totals) if totals else 'the recipe'} to {result.output}."
    table = PageTable.of("Totals", [totals] * bool(totals), _TOTALS, 2)
    return Report(_page("Generated trace", answer, table), charts, result.warnings)


def of_checks(result: "PolicyCheckResult") -> Report:
    checks, charts = result["checks"], Charts()
    passed = sum(row["passed"] for row in checks)
    counts = {"": [passed, len(checks) - passed]}
    charts.add_bars("Checks", "All must pass.", ["passed", "failed"], counts, count, "Checks")
    answer = f"{result.policy} passes {'all' if result.passed else f'only {passed} of'} {len(checks)} checks."
    return Report(_page("Policy check", answer, PageTable.of("Checks", checks, ["check", "passed", "problem"])), charts)


def of_recording(result: "RecordResult") -> Report:
    counts, charts = (
        {"recorded": result.recorded} | {f"dropped: {why}": n for why, n in result.dropped.items()},
        Charts(),
    )
    charts.add_bars("Requests", "Dropped ones were served.", list(counts), {"": list(counts.values())}, count, "Count")
    rows = [{"outcome": outcome, "requests": number} for outcome, number in counts.items()]
    answer = f"Recorded {counted(result.recorded, 'request')} in {result.out}."
    page = _page("Recording", answer, PageTable.of("Requests", rows, ["outcome", "requests"]))
    return Report(page, charts, result.warnings)
