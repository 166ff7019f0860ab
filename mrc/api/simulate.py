"""`mrc.simulate`."""

from mrc.analysis.simulation.result import SimulationResult
from mrc.analysis.simulation.simulate import simulate_fleet
from mrc.api.commands import command
from mrc.api.reports import check_report, write_report, write_table
from mrc.options.commands import SimulateOptions


@command(SimulateOptions)
def simulate(options: SimulateOptions) -> SimulationResult:
    """Replay a trace through a fleet: tiers, links, routing and queues."""
    check_report(options, options.fitted_catalog, options.requests_out)
    result = simulate_fleet(options)
    if options.requests_out is not None:
        assert result.requests is not None
        write_table(options.requests_out, result.requests)
    write_report("simulate", options, result)
    return result
