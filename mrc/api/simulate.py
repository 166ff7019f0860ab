"""`mrc simulate`: one system under one trace, across tiers, links, nodes and time."""

from collections.abc import Iterable
from typing import Any

from mrc.analysis import summary
from mrc.analysis.explorer import explore
from mrc.analysis.simulation import what_if
from mrc.analysis.simulation.result import describe_trial, hardware_of
from mrc.catalog.systems import TierFlags
from mrc.files import PathLike
from mrc.fleet import latency as service
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun, can_be_timed
from mrc.ingest.footprint import load_if_it_fits
from mrc.options.flags import recorded
from mrc.results import Result
from mrc.units import parse_share, require_positive, split_quantity


@recorded
def simulate(
    trace: Any,
    *,
    system: PathLike | None = None,
    nodes: int | None = None,
    router: str | None = None,
    policy: PathLike | None = None,
    tier: TierFlags = (),
    write: str | None = None,
    ttl: str | float | None = None,
    untimed: bool = False,
    load_factor: float = 1.0,
    tipping: bool = True,
    budget: str | Iterable[str] = (),
    observed_hit_rate: str | float | None = None,
    chunk_tokens: int | None = None,
    max_batch: int | None = None,
    group_delay: str | float | None = None,
    class_order: str | Iterable[str] | None = None,
    prefetch_lead: str | float | None = None,
    timeout: str | float | None = None,
    retries: int | None = None,
    draft_tokens: int | None = None,
    step_compute: str | float | None = None,
    model: PathLike | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    kv_dtype: str | None = None,
    weight_bits: float | None = None,
    gpu_price: float | None = None,
    catalog: PathLike | None = None,
    block_size: int | None = None,
    partial_block: bool = False,
    warmup: str | int | None = None,
    retain: str | float | None = None,
    rate: float | None = None,
    object_size: str | int | None = None,
    phase: str = "all",
    batch: int | None = None,
    stream_dense: bool = False,
    context_tokens: int | None = None,
    seed: int = 0,
    html: PathLike | None = None,
    **read_options: Any,
) -> Result:
    """Simulate `trace`: one or more paths, an Arrow table or a Polars frame. The options are those of the command."""
    passed = dict(locals())
    own = ("trace", "untimed", "load_factor", "tipping", "observed_hit_rate", "html", "read_options")
    given = FleetSetup({name: value for name, value in passed.items() if name not in own} | read_options)
    require_positive(load_factor, "--load-factor")
    observed = None if observed_hit_rate is None else _hit_rate(observed_hit_rate)
    given.check_output(html, trace)

    runner, warnings = given.prepare(load_if_it_fits(trace, given.read))
    workload, layout = runner.workload, given.lay_out(given.system, runner)
    timed = not untimed and can_be_timed(workload)
    if not (timed or untimed):
        warnings.append("Without times, requests are served one at a time, as with --untimed.")
    service.check_budgets(layout, timed=timed)
    trial = SimulationRun(runner, layout, timed=timed, load=load_factor)

    document = describe_trial(trial, given.rules, tipping=tipping)
    document["assumptions"] |= given.loop.describe() if given.loop else {}
    if observed is None and workload.trace.has("cached_tokens"):
        observed = (summary.compare_with_engine(workload, runner.reuse().seen_before) or {}).get("hit_ratio")
    document["observed"] = None if observed is None else what_if.explain_observed(trial, given, observed)
    document["warnings"][:0] = [text for text in warnings if not (trial.duration_s and "duration is unknown" in text)]
    if html is not None:
        from mrc.report.simulation import write_html

        document["explorer"] = explore(runner, hardware_of(layout, given.catalog))
        write_html(Result(document), html)
    return Result(document)


def _hit_rate(given: str | float) -> float:
    """A bare number above 1 can only be a percentage."""
    amount, unit = split_quantity(given) or (0, "?")
    return parse_share(f"{given}%" if amount > 1 and not unit else given, "--observed-hit-rate")
