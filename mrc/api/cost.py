"""`mrc.cost`."""

from mrc.analysis.calculator import calculate
from mrc.api.commands import command
from mrc.options.commands import CostOptions
from mrc.results import Result


@command(CostOptions)
def cost(options: CostOptions) -> Result:
    """Show a model's bytes and costs per token. It needs no trace."""
    return calculate(options)
