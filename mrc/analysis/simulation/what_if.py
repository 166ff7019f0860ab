"""The same system under other conditions: more load, no queues, other hit rates, and likely faults."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from mrc.catalog.system import System
from mrc.fleet.costs import Ledger
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_use
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.runner import Runner
from mrc.results import Row, ratio
from mrc.trace.transform import isolate

#: The tipping load is bracketed to within this factor.
_TIPPING_TOLERANCE = 1.1
_LOAD_RANGE = 1e-3, 1e4
_CLOSE_ENOUGH = 0.01
_SHORT_TTL_S = 300


def tipping_load(run: SimulationRun, ledger: Ledger) -> float | None:
    """The multiple of the trace's own rate at which the system becomes overloaded. None if no rate does it."""
    if run.times is None or run.workload.time_us is None or not ledger.time.provisioned_s:
        return None
    if run.workload.has_modelled_times:
        return None
    span_s = float(np.ptp(run.times.arrival_s))
    if run.outcome.accesses is not None:
        # What a step of objects takes does not depend on when it runs.
        busiest_s = np.bincount(run.outcome.nodes[run.scored], run.times.service_s).max()
        return ratio(run.load * span_s, float(busiest_s)) or None
    if not span_s:
        return None
    link_uses = (link_use(run, link)[0] or 0 for link in range(len(run.layout.links)))
    use = max(ledger.time.useful_s / ledger.time.provisioned_s, *link_uses) * (run.duration_s or 0) / span_s
    low, high = (0.0, run.load) if run.is_overloaded else (run.load, math.inf)
    load, stride = run.load / max(use, 1 / _LOAD_RANGE[1]), _TIPPING_TOLERANCE * 0.99
    while high > low * _TIPPING_TOLERANCE:
        if not low < load < high:
            load = high / stride if low == 0 else low * stride if high == math.inf else math.sqrt(low * high)
            stride *= stride
        if not _LOAD_RANGE[0] <= load <= _LOAD_RANGE[1]:
            return None
        is_overloaded = SimulationRun(run.runner, run.layout, timed=True, load=load).is_overloaded
        low, high = (low, load) if is_overloaded else (load, high)
    return float(f"{math.sqrt(low * high):.3g}")


def misses_added_by_queueing(run: SimulationRun) -> Row | None:
    """Against the same requests on the same nodes, served one at a time."""
    if run.outcome.scheduler is None or run.times is None:
        return None
    calm = SimulationRun(run.runner, run.layout, timed=False, load=run.load, placement=run.outcome.nodes)
    before, now = (
        compared.request_tokens[~run.times.has_failed].sum(axis=(0, 2), dtype=np.int64) for compared in (calm, run)
    )
    return {"top_tier": int(before[0] - now[0]), "recomputed": int(now[-1] - before[-1]), "untimed_hits": calm.hits}


def by_hit_ratio(run: SimulationRun, ledger: Ledger) -> list[Row]:
    """A node at full batches, if that share of each prompt hit the top tier and the rest took the paths it did here."""
    layout, work = run.layout, run.layout.work
    missed = run.counts[:, 1:].sum(axis=(0, 2))
    if work is None or not missed.sum():
        return []
    inputs, shares = work.input_tokens, missed / missed.sum()
    token_bytes = [
        layout.node.model.kv_bytes_per_token * layout.design.tiers[placed.numbers[0]].bytes_factor
        for placed in layout.placed
    ]
    fetch_s = sum(
        share * read_time_s(placed.tier, Traffic(size_bytes))
        for share, placed, size_bytes in zip(shares, layout.placed[1:], token_bytes[1:], strict=False)
    )
    rows = []
    for hit_ratio in np.linspace(0, 1, 21).tolist():
        refill_s = (
            work.prefill_s(inputs * (1 - (1 - hit_ratio) * shares[-1])) + inputs.sum() * (1 - hit_ratio) * fetch_s
        )
        busy_s = float(refill_s + ledger.time.decode_s)
        speed = ratio(int(run.output_tokens.sum()), busy_s)
        rows.append(
            {"hit_ratio": hit_ratio, "output_tokens_per_node_s": speed, "stalled_share": ratio(float(refill_s), busy_s)}
        )
    return rows


def by_context(run: SimulationRun) -> list[Row]:
    """Prefill's share of the work for each prompt length and the trace's mean reply, cold and at its hit ratio."""
    work = run.layout.work
    if work is None or not run.output_tokens.any():
        return []
    reply_tokens, rows = float(run.output_tokens.mean()), []
    for context_tokens in (2**power for power in range(9, 19)):
        iteration_s = float(work.timing.decode_s(context_tokens + reply_tokens / 2, work.decode_batch))
        decode_s = reply_tokens * iteration_s / work.decode_batch
        cold_s, cached_s = (work.prefill_s(context_tokens * share, context_tokens) for share in (0, run.hit_ratio or 0))
        shares = {"prefill_share": cached_s / (cached_s + decode_s), "cold_prefill_share": cold_s / (cold_s + decode_s)}
        rows.append({"context_tokens": context_tokens} | shares)
    return rows


def explain_observed(run: SimulationRun, given: FleetSetup, observed: float) -> dict[str, Any]:
    """Ways in which production may differ from the system as given, the one that comes nearest to `observed` first."""
    simulated = run.hit_ratio or 0.0
    causes = []
    if abs(observed - simulated) > _CLOSE_ENOUGH:
        for cause, message, system, runner in _variants(run, given, is_lower=observed < simulated):
            layout = given.lay_out(system, runner)
            other = SimulationRun(runner, layout, timed=run.is_timed, load=run.load)
            hit_ratio = other.hit_ratio or 0.0
            explains = (hit_ratio - simulated) / (observed - simulated)
            if explains > 0.05:
                causes.append({"cause": cause, "message": message, "hit_ratio": hit_ratio, "share_of_gap": explains})
    ceiling = ratio(int(run.runner.reuse().seen_before[run.scored_rows].sum()), run.total)
    return {
        "hit_ratio": observed,
        "gap": observed - simulated,
        "ceiling_hit_ratio": ceiling,
        "causes": sorted(causes, key=lambda row: abs(row["share_of_gap"] - 1)),
    }


def _variants(run: SimulationRun, given: FleetSetup, *, is_lower: bool) -> Iterator[tuple[str, str, System, Runner]]:
    layout, runner, workload = run.layout, run.runner, run.runner.workload
    system = layout.system.changed(nodes=layout.design.nodes)
    least = runner.least_capacity([tier.choice for tier in layout.design.tiers if tier.choice])

    def resized(factor: float) -> System:
        sizes = (
            placed.capacity and f"{max(least, int(placed.capacity.amount * factor))}{'B' * placed.capacity.in_bytes}"
            for placed in layout.placed
        )
        levels = (
            replace(level, capacity=size or level.capacity) for level, size in zip(system.levels, sizes, strict=True)
        )
        return system.changed(levels=tuple(levels))

    if not is_lower:
        yield "routing", "The router follows cached prefixes.", system.changed(router="kv-aware"), runner
        yield "capacity", "The caches are twice as large as given.", resized(2), runner
        if not workload.first_scored and len(workload.steps) > 1:
            warm = given.derive(workload.trace, warmup="50%")
            yield "warm-start", "Production starts warm, while the replay starts empty.", system, warm
        return
    spread = system.changed(router="round-robin")
    yield "routing", "Requests are spread without regard to what is cached.", spread, runner
    yield "capacity", "Only half of each tier is free for cached prefixes.", resized(0.5), runner
    if len(system.levels) > 1 and not layout.spill:
        in_gpu = system.changed(levels=tuple(level for level in system.levels if level.hardware.is_in_gpu))
        yield "offload", "The tiers behind HBM are not being hit, or not counted.", in_gpu, runner
    if workload.time_us is not None:
        yield "short-ttl", "Entries expire after five minutes.", system.changed(ttl_s=_SHORT_TTL_S), runner
    if workload.trace.has("tenant"):
        apart = given.derive(isolate(workload.trace, "tenant"))
        yield "isolation", "Tenants share nothing, as with a cache salt.", system, apart
