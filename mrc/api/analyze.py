"""`mrc.analyze`."""

from mrc.analysis.analyze import analyze_cache
from mrc.analysis.result import AnalysisResult
from mrc.api.commands import command
from mrc.api.reports import check_report, write_report
from mrc.options.commands import AnalyzeOptions


@command(AnalyzeOptions)
def analyze(options: AnalyzeOptions) -> AnalysisResult:
    """Show what each cache size would hit and cost under each policy."""
    check_report(options)
    result = analyze_cache(options.trace, options, options.progress, with_explorer=options.html is not None)
    write_report("analyze", options, result)
    return result
