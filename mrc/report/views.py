"""The report of any result."""

from importlib import import_module

from mrc.report.html import Report
from mrc.results import Shown

#: By the class of a result, the function that makes its report. Each imports its own command's code, so it loads late.
_REPORTS = {
    "AnalysisResult": "analysis_html:report",
    "BillResult": "bill_html:report",
    "ComparisonResult": "comparison_html:report",
    "Conversion": "receipts:of_conversion",
    "CostResult": "cost_html:report",
    "DiagnosisResult": "diagnosis_html:report",
    "ModelsResult": "plan_html:of_models",
    "ObjectTrace": "receipts:of_trace",
    "PlanResult": "plan_html:report",
    "PolicyCheckResult": "receipts:of_checks",
    "PrefixTrace": "receipts:of_trace",
    "RecordResult": "receipts:of_recording",
    "ShootoutResult": "shootout_html:report",
    "SimulationResult": "simulation_html:report",
    "Written": "receipts:of_written",
}


def report_of(result: Shown) -> Report:
    place = next(_REPORTS[kind.__name__] for kind in type(result).__mro__ if kind.__name__ in _REPORTS)
    module, _, function = place.partition(":")
    report: Report = getattr(import_module(f"mrc.report.{module}"), function)(result)
    return report
