"""`mrc.compare`."""

from mrc.api.commands import command
from mrc.api.reports import check_report, write_report
from mrc.comparison.compare import compare_sides
from mrc.comparison.result import ComparisonResult
from mrc.options.commands import CompareOptions


@command(CompareOptions)
def compare(options: CompareOptions) -> ComparisonResult:
    """Set two logs or scrapes side by side, and split the change in their hits. `passed` says if `max_drop` held."""
    check_report(options)
    result = compare_sides(options)
    write_report("compare", options, result)
    return result
