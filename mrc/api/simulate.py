"""`mrc.simulate`."""

from mrc.analysis.simulation.result import SimulationResult
from mrc.analysis.simulation.simulate import simulate_fleet
from mrc.api.commands import command, command_line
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
    if options.html is not None:
        from mrc.report.simulation_html import as_html

        write_report(options.html, as_html(result, command_line("simulate", options)))
    return result
