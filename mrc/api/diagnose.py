"""`mrc.diagnose`."""

from mrc.api.commands import command
from mrc.api.reports import check_report, write_report
from mrc.diagnosis.diagnose import diagnose_misses
from mrc.diagnosis.result import DiagnosisResult
from mrc.options.commands import DiagnoseOptions


@command(DiagnoseOptions)
def diagnose(options: DiagnoseOptions) -> DiagnosisResult:
    """Rank why tokens are missed, each cause with its cost and a remedy."""
    check_report(options)
    result = diagnose_misses(options)
    write_report("diagnose", options, result)
    return result
