"""`mrc simulate`: one system under one trace, across tiers, links, nodes and time."""

from collections.abc import Iterable
from typing import Any

from mrc.catalog import Catalog
from mrc.catalog.systems import TierFlags, load_system
from mrc.cost.latency import effective_latency
from mrc.cost.node import Node
from mrc.cost.timing import Timing
from mrc.errors import MrcError
from mrc.files import PathLike, check_output
from mrc.ingest import ReadOptions, input_paths, load
from mrc.policies.workload import PrefixWorkload
from mrc.replay.fleet.hierarchy import WRITE_BACKLOG_LIMIT_S
from mrc.replay.runner import Runner
from mrc.studies import summary
from mrc.studies.fleet import layout as layouts
from mrc.studies.fleet import paths, service, what_if
from mrc.studies.fleet.money import Ledger
from mrc.studies.fleet.routing import parse_router
from mrc.studies.fleet.trial import Trial
from mrc.studies.result import Result, Row, ratio
from mrc.studies.scoring import Rules, check_seed
from mrc.units import as_list, format_duration, parse_share, require_positive, split_quantity
from mrc.version import __version__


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
    seed: int = 0,
    html: PathLike | None = None,
    **read_options: Any,
) -> Result:
    """Simulate `trace`: one or more paths, an Arrow table or a Polars frame. The options are those of the command."""
    rules = Rules(block_size, partial_block, "leading", warmup, None, retain, rate, object_size)
    entries = Catalog(catalog)
    chosen = load_system(
        system,
        entries,
        tier,
        budget,
        **{"nodes": nodes, "router": router, "policy": policy and str(policy), "write": write, "ttl": ttl},
        **{"model": model and str(model), "gpu": gpu, "gpus": gpus, "kv_dtype": kv_dtype},
        **{"weight_bits": weight_bits, "gpu_price": gpu_price, "chunk_tokens": chunk_tokens, "max_batch": max_batch},
        **{"group_delay": group_delay, "class_order": class_order and as_list(class_order), "retries": retries},
        **{
            "prefetch_lead": prefetch_lead,
            "timeout": timeout,
            "draft_tokens": draft_tokens,
            "step_compute": step_compute,
        },
    )
    parse_router(chosen.router)
    check_seed(seed)
    require_positive(load_factor, "--load-factor")
    observed = None if observed_hit_rate is None else _hit_rate(observed_hit_rate)
    if html is not None:
        check_output(html, [*input_paths(trace), *filter(None, (system, model, catalog, policy))])

    timing = Timing.modelled(Node.of_system(chosen, entries), batch=1)
    workload, warnings = rules.prepare(load(trace, ReadOptions(**read_options)), timing.pair_s / timing.token_s)
    runner, layout = Runner(workload, None, seed), layouts.lay_out(chosen, entries, workload, seed, rules.retain_s)
    if rules.partial_block and any(tier.choice and tier.choice.is_engine for tier in layout.design.tiers):
        raise MrcError("an engine's policy follows its own rules, which --partial-block would change.")
    timed = not untimed and (workload.time_us is not None or not isinstance(workload, PrefixWorkload))
    if not (timed or untimed):
        warnings.append("Without times, requests are served one at a time, as with --untimed.")
    service.check_budgets(layout, timed=timed)
    trial = Trial(runner, layout, timed=timed, load=load_factor)

    document = describe_trial(trial, rules, tipping=tipping)
    if observed is None and (
        reported := summary.compare_with_engine(workload, runner.reuse().seen_before)
        if workload.trace.has("cached_tokens")
        else None
    ):
        observed = reported["hit_ratio"]
    document["observed"] = None if observed is None else what_if.explain_observed(trial, entries, rules, observed)
    document["warnings"][:0] = [text for text in warnings if not (trial.duration_s and "duration is unknown" in text)]
    result = Result(document)
    if html is not None:
        from mrc.report.simulation import write_html

        write_html(result, html)
    return result


def _hit_rate(given: str | float) -> float:
    """A bare number above 1 can only be a percentage."""
    amount, unit = split_quantity(given) or (0, "?")
    return parse_share(f"{given}%" if amount > 1 and not unit else given, "--observed-hit-rate")


def describe_trial(trial: Trial, rules: Rules, *, tipping: bool) -> dict[str, Any]:
    layout, ledger = trial.layout, Ledger(trial)
    tiers, links, budgets = paths.describe_tiers(trial), paths.describe_links(trial), service.judge_budgets(trial)
    shares = [ratio(tier["hits"], trial.hits) or 0.0 for tier in tiers]
    latency = effective_latency([own.tier for own in layout.placed], shares)
    prompts = trial.outcome.prompts
    return (
        {
            "trace": summary.describe_trace(trial.runner.workload, layout.scale),
            "rules": rules.describe(trial.workload) | {"timed": trial.is_timed, "ttl_s": layout.system.ttl_s},
            "assumptions": layouts.describe(layout)
            | {"load_factor": trial.load, "seed": layout.design.seed, "mrc_version": __version__},
            "warnings": [*layout.warnings, *trial_warnings(trial, tiers, links)],
            "nodes": layout.design.nodes,
            "hits": trial.hits,
            "total": trial.total,
            "hit_ratio": ratio(trial.hits, trial.total),
            "unserved": trial.total - int(trial.counts.sum()),
            "quicker_to_recompute": 0
            if prompts is None
            else int(prompts.prompts["declined_tokens"][trial.scored].sum()),
            "tiers": tiers,
            "links": links,
            "misses": paths.describe_misses(trial),
            "duration_s": trial.duration_s,
            "overloaded": trial.is_overloaded,
            "tipping_load": what_if.tipping_load(trial, ledger) if tipping else None,
            "misses_added_by_queueing": what_if.misses_added_by_queueing(trial),
        }
        | service.describe_latency(trial)
        | (latency if trial.hits else dict.fromkeys(latency) | {"latency_parts": []})
        | ledger.describe()
        | {
            "classes": service.describe_classes(trial),
            "budgets": budgets,
            "budgets_met": all(row["met"] for row in budgets),
            "over_time": service.describe_course(trial),
            "by_hit_ratio": what_if.by_hit_ratio(trial, ledger),
            "by_context": what_if.by_context(trial),
        }
    )


def trial_warnings(trial: Trial, tiers: list[Row], links: list[Row]) -> list[str]:
    found, times, scheduler, workload = [], trial.times, trial.outcome.scheduler, trial.runner.workload
    if times is not None and trial.is_overloaded:
        found.append(
            f"The system is overloaded: work comes faster than it is done, and waits up to "
            f"{format_duration(times.wait_s.max())}. Its latencies depend on the trace's length, and it is billed "
            "until the backlog is gone."
        )
    if times is not None and (failed := int(times.has_failed.sum())):
        found.append(f"{failed:,} requests timed out for good. Percentiles count each until it was given up.")
    if scheduler is not None:
        room_blocks = scheduler.engine[0]["capacity_blocks"]
        if oversized := int((scheduler.requests["held_blocks"] > room_blocks).sum()):
            found.append(
                f"{oversized:,} requests are larger than HBM. An engine would refuse them; here each runs alone."
            )
        if not workload.trace.has("output_tokens"):
            found.append("The trace has no output lengths, so no time or memory goes to decoding.")
    if isinstance(workload, PrefixWorkload) and summary.shows_no_sharing(workload):
        found.append(
            "The log has lengths but shows no sharing, so nothing hits. Model the sharing with `mrc synth --like`."
        )
    if trial.outcome.accesses is not None and not trial.layout.design.tiers[-1].is_complete:
        found.append(
            "No tier holds every object, so a miss of all tiers takes no time here. Add one, as --tier nvme=all."
        )
    if not trial.has_bytes:
        found.append(
            "The objects have no sizes, so bytes and dollars are null, and times are latencies alone. "
            "Give --object-size."
        )
    for tier, own in zip(tiers, trial.layout.placed, strict=True):
        if (tier["drive_writes_per_day"] or 0) > (own.tier.rated_drive_writes_per_day or 0):
            found.append(
                f"{tier['name']} takes {tier['drive_writes_per_day']:,.1f} drive writes a day and is rated for "
                f"{own.tier.rated_drive_writes_per_day:g}, so it wears out in "
                f"{format_duration(tier['lifetime_years'] * 365 * 86400)}."
            )
        if tier["steps_not_written"]:
            found.append(
                f"{tier['name']} took nothing from {tier['steps_not_written']:,} steps, as its writes were over "
                f"{WRITE_BACKLOG_LIMIT_S:g} s behind."
            )
    found += [
        f"The link of {link['name']} is asked for {link['mean_use']:.0%} of what it can carry."
        for link in links
        if (link["mean_use"] or 0) > 1
    ]
    return found
