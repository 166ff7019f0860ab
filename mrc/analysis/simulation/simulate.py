"""One system under one trace, across tiers, links, nodes and time."""

from mrc.analysis import summary
from mrc.analysis.simulation.calibration import Calibrator, write_calibrated
from mrc.analysis.simulation.describe import describe_run, explore_sizes
from mrc.analysis.simulation.result import SimulationResult
from mrc.analysis.simulation.what_if import explain_observed
from mrc.errors import MrcError
from mrc.fleet.models import MixedLog, logged_models, matching, served_as_one
from mrc.fleet.setup import FleetSetup
from mrc.ingest.counters import read_counters
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.commands import SimulateOptions
from mrc.warnings import ResultWarning

_UNTIMED = ResultWarning(
    "untimed", "Without times, requests are served one at a time, as with --untimed. Give --rate or --clients."
)


def simulate_fleet(options: SimulateOptions) -> SimulationResult:
    setup, (observed, of_counters) = FleetSetup(options), _observed_hit_ratio(options)
    trace = load_if_it_fits(options.trace, setup.read)
    models = list(logged_models(trace))
    if options.only_model:
        log, models = MixedLog(trace, setup.rules), matching(options.only_model, models, "--only-model")
        trace, changes = log.only(models)
        setup = FleetSetup(options.changed(**changes))
    simulator = setup.prepare(trace)
    if options.requests_out and trace.kind != "prefix":
        raise MrcError(f"--requests-out is for requests, and {trace.origin} is a trace of objects.")
    calibration, doubts = None, list[ResultWarning]()
    if options.calibrate is not None:
        engine, calibration, doubts = Calibrator(simulator).calibrate()
        if options.fitted_catalog:
            write_calibrated(engine, options.fitted_catalog, options.catalog)
        calibration["output"], setup.catalog.engines[engine.name] = options.fitted_catalog, engine
        # Some policies weigh blocks by the time of their prefill.
        simulator = setup.prepare(trace)
    timed = simulator.is_timed(untimed=options.untimed)
    run = simulator.run(setup.system, timed=timed, load=options.load_factor)
    warnings = simulator.warnings + doubts + of_counters + [_UNTIMED] * (not timed and not options.untimed)
    if trace.kind == "prefix" and not options.only_model:
        warnings += served_as_one(models, run.layout.node.model.name, "--only-model keeps the requests of one.")
    if observed is None and simulator.workload.trace.has("cached_tokens"):
        logged = summary.compare_with_engine(simulator.workload, simulator.runner.reuse().seen_before)
        observed = logged["hit_ratio"] if logged else None
    return describe_run(simulator, run, tipping=options.tipping, warnings=warnings).changed(
        observed=None if observed is None else explain_observed(simulator, run, observed),
        calibration=calibration,
        explorer=None if options.html is None else explore_sizes(run.layout, setup.catalog),
    )


def _observed_hit_ratio(options: SimulateOptions) -> tuple[float | None, list[ResultWarning]]:
    if not isinstance(given := options.observed_hit_rate, tuple):
        return given, []
    expected = "--observed-hit-rate takes a share such as 35%, or Prometheus counters"
    try:
        counters = read_counters(given)
    except MrcError as error:
        raise MrcError(f"{expected}: {error}") from error
    if not counters:
        raise MrcError(f"{expected}, and {', '.join(given)} holds none.")
    return counters.total().hit_ratio, counters.warnings
