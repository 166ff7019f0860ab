"""`mrc.bill`."""

from mrc.api.commands import command
from mrc.api.reports import check_report, write_report
from mrc.billing.bill import make_bill
from mrc.billing.result import BillResult
from mrc.options.commands import BillOptions


@command(BillOptions)
def bill(options: BillOptions) -> BillResult:
    """Price a log at its API provider, and find the cache setting, provider or fleet that would cost less."""
    check_report(options)
    result = make_bill(options)
    write_report("bill", options, result)
    return result
