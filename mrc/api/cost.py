"""`mrc.cost`."""

from mrc.analysis.calculator import CostResult, calculate
from mrc.api.commands import command
from mrc.options.commands import CostOptions


@command(CostOptions)
def cost(options: CostOptions) -> CostResult:
    """Show a model's bytes and costs per token. It needs no trace."""
    return calculate(options)
