"""The same system under other conditions: more load, no queues, other hit rates, and likely faults."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from mrc.analysis.simulation.result import ContextRow, GapCause, HitRatioRow, ObservedGap
from mrc.catalog.system import System
from mrc.catalog.systems import with_tier
from mrc.errors import MrcError
from mrc.fleet.costs import Ledger
from mrc.fleet.layout import Layout
from mrc.fleet.rows import Bottleneck
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_use
from mrc.fleet.work import prefill_node_s, prefill_weight
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.progress import task
from mrc.results import ratio
from mrc.trace.transform import isolate

#: The tipping load is bracketed to within this factor.
_TIPPING_TOLERANCE = 1.1
_LOAD_RANGE = 1e-3, 1e4
_CLOSE_ENOUGH = 0.01
_SHORT_TTL_S = 300
#: GPUs or a link that are in use for this share of the time explain a queue by themselves.
FULL_USE = 0.8
#: A limit binds if raising it so many times halves the p99 TTFT, and not just by making the replies slower: whole
#: requests must then take at most that share of their time.
RAISED_BY, _GAIN = 4, 0.75


def tipping_load(run: SimulationRun, ledger: Ledger) -> float | None:
    """The multiple of the trace's own rate at which the system becomes overloaded. None if no rate does it."""
    has_arrivals = run.workload.time_us is not None and not run.workload.has_modelled_times
    if run.times is None or not has_arrivals or not ledger.time.provisioned_s:
        return None
    span_s = float(np.ptp(run.times.arrival_s))
    if run.outcome.accesses is not None:
        # What a step of objects takes does not depend on when it runs.
        busiest_s = np.bincount(run.outcome.ranks[run.scored], run.times.service_s).max()
        return ratio(run.load * span_s, float(busiest_s)) or None
    if not run.times.open_span_s:
        return None
    link_uses = (link_use(run, link)[0] or 0 for link in range(len(run.links)))
    use = max(ledger.work.useful_s / ledger.time.provisioned_s, *link_uses) * (run.duration_s or 0) / span_s
    low, high = (0.0, run.load) if run.is_overloaded else (run.load, math.inf)
    load, stride = run.load / max(use, 1 / _LOAD_RANGE[1]), _TIPPING_TOLERANCE * 0.99
    with task("Searching for the load that saturates"):
        while high > low * _TIPPING_TOLERANCE:
            if not low < load < high:
                load = high / stride if low == 0 else low * stride if high == math.inf else math.sqrt(low * high)
                stride *= stride
            if not _LOAD_RANGE[0] <= load <= _LOAD_RANGE[1]:
                return None
            is_overloaded = SimulationRun(run.layout, timed=True, load=load).is_overloaded
            low, high = (low, load) if is_overloaded else (load, high)
    return float(f"{math.sqrt(low * high):.3g}")


def misses_added_by_queueing(run: SimulationRun) -> dict[str, int] | None:
    """Against the same requests on the same nodes, served one at a time. Clients send them in another order."""
    if run.outcome.requests is None or run.params.scheduling.clients:
        return None
    untimed = SimulationRun(run.layout, timed=False, load=run.load, placement=run.outcome.ranks)
    added = (run.request_tokens - untimed.request_tokens)[run.is_served].sum(axis=(0, 2), dtype=np.int64)
    return {"top_tier": -int(added[0]), "recomputed": int(added[-1]), "untimed_hits": untimed.hits}


def with_binding_limit(found: Bottleneck | None, simulator: Simulator, run: SimulationRun) -> Bottleneck | None:
    """Where requests queue, replays say if the batch limit or the room for KV is why."""
    if not found or found["kind"] == "link" or run.outcome.requests is None or run.times is None:
        return found
    # A full batch is as large as the room allows, so decoding can fill the GPUs for lack of room.
    if found["kind"] == "prefill" and found["use"] >= FULL_USE:
        return found
    if not run.is_served.any() or not (run.is_overloaded or run.times.has_standing_queue):
        return found
    best_s = (run.latency_s(99) or 0) / 2
    for kind in ("max-batch", "kv-room", "max-batch-and-kv-room"):
        if "-and-" in kind and found["raised_ttft_p99_s"] is not None:
            break
        # A limit that is already near the most that mrc takes cannot be raised.
        with suppress(MrcError):
            other = simulator.run(_raised(simulator, run.layout, kind), timed=True, load=run.load)
            if (p99_s := other.latency_s(99) or 0) < best_s and _total_s(other) < _GAIN * _total_s(run):
                best_s, found = p99_s, {**found, "kind": kind, "raised_ttft_p99_s": p99_s}
    return found


def _raised(simulator: Simulator, layout: Layout, kind: str) -> System:
    system, node = layout.system.changed(nodes=layout.nodes), layout.node
    if "max-batch" in kind:
        max_batch = RAISED_BY * (layout.params.scheduling.max_batch or 1)
        system = system.changed(scheduler=system.scheduler.changed(max_batch=max_batch))
    if "kv-room" in kind:
        system = system.changed(kv_tokens=max(1, RAISED_BY * node.hbm_kv_tokens // node.attention_ranks))
        for tier in (tier for tier in layout.tiers if tier.hardware.is_in_gpu and tier.capacity):
            size = f"{RAISED_BY * round(tier.rented_bytes or 0)}B"
            system = with_tier(system, simulator.setup.catalog, tier.name, size)
    return system


def _total_s(run: SimulationRun) -> float:
    assert run.times is not None
    return float((run.times.end_s - run.times.arrival_s).sum())


def by_hit_ratio(run: SimulationRun, ledger: Ledger) -> list[HitRatioRow]:
    """A node at full batches, if that share of each prompt hit the top tier and the rest took the paths it did here."""
    work, missed = run.layout.work, run.counts[:, 1:].sum(axis=(0, 2))
    if work is None or not missed.sum():
        return []
    inputs, shares = run.served.input_tokens, missed / missed.sum()
    token_bytes = run.layout.node.model.kv_bytes_per_token
    fetch_s = sum(
        share * read_time_s(tier.hardware, Traffic(token_bytes * tier.params.bytes_factor))
        for share, tier in zip(shares, run.layout.tiers[1:], strict=False)
    )
    rows = []
    for hit_ratio in np.linspace(0, 1, 21).tolist():
        miss_ratio = 1 - hit_ratio
        refill_s = prefill_node_s(run.layout, inputs * (1 - miss_ratio * shares[-1]), inputs)
        refill_s += float(inputs.sum() * miss_ratio * fetch_s) * prefill_weight(run.layout)
        busy_s = refill_s + ledger.work.decode_s
        speed, stalled_share = ratio(int(run.output_tokens.sum()), busy_s), ratio(refill_s, busy_s)
        rows.append(HitRatioRow(hit_ratio=hit_ratio, output_tokens_per_node_s=speed, stalled_share=stalled_share))
    return rows


def by_context(run: SimulationRun) -> list[ContextRow]:
    """Prefill's share of the work for each prompt length and the trace's mean reply, cold and at its hit ratio."""
    work = run.layout.work
    if work is None or not run.output_tokens.any():
        return []
    reply_tokens, rows = float(run.output_tokens.mean()), []
    for context_tokens in (2**power for power in range(9, 19)):
        iteration_s = float(work.timing.decode_s(context_tokens + reply_tokens / 2, work.decode_batch))
        decode_s = reply_tokens * iteration_s / work.decode_batch
        prefills_s = (work.prefill_s(context_tokens * share, context_tokens) for share in (0, run.hit_ratio or 0))
        cold, cached = (prefill_s / (prefill_s + decode_s) for prefill_s in prefills_s)
        rows.append(ContextRow(context_tokens=context_tokens, prefill_share=cached, cold_prefill_share=cold))
    return rows


def explain_observed(simulator: Simulator, run: SimulationRun, observed: float) -> ObservedGap:
    """Ways in which production may differ from the system as given, the one that comes nearest to `observed` first."""
    simulated, causes = run.hit_ratio or 0.0, []
    if abs(gap := observed - simulated) > _CLOSE_ENOUGH:
        for cause, message, system, other in _variants(simulator, run.layout, is_lower=gap < 0):
            hit_ratio = other.run(system, timed=run.is_timed, load=run.load).hit_ratio or 0.0
            if (share := (hit_ratio - simulated) / gap) > 0.05:
                causes.append(GapCause(cause=cause, message=message, hit_ratio=hit_ratio, share_of_gap=share))
    causes.sort(key=lambda row: abs(row["share_of_gap"] - 1))
    ceiling = ratio(int(simulator.runner.reuse().seen_before[run.scored_rows].sum()), run.total)
    return ObservedGap(hit_ratio=observed, gap=gap, ceiling_hit_ratio=ceiling, causes=causes)


def _variants(simulator: Simulator, layout: Layout, *, is_lower: bool) -> Iterator[tuple[str, str, System, Simulator]]:
    system, workload = layout.system.changed(nodes=layout.nodes), layout.workload
    least = layout.runner.least_capacity([tier.policy for tier in layout.params.tiers if tier.policy])

    def resized(factor: float) -> System:
        sizes = {tier.name: tier.capacity for tier in layout.tiers if tier.capacity}
        changed = system
        for name, size in sizes.items():
            capacity = f"{max(least, int(size.amount * factor))}{'B' * size.in_bytes}"
            changed = with_tier(changed, simulator.setup.catalog, name, capacity)
        return changed

    if not is_lower:
        yield "routing", "The router follows cached prefixes.", system.changed(router="kv-aware"), simulator
        yield "capacity", "The caches are twice as large as given.", resized(2), simulator
        if not workload.first_scored and len(workload.steps) > 1:
            warm = simulator.with_trace(workload.trace, warmup="50%")
            yield "warm-start", "Production starts warm, while the replay starts empty.", system, warm
        return
    spread = system.changed(router="round-robin")
    yield "routing", "Requests are spread without regard to what is cached.", spread, simulator
    yield "capacity", "Only half of each tier is free for cached prefixes.", resized(0.5), simulator
    if len(system.tiers) > 1 and not layout.spill:
        in_gpu = system.changed(tiers=tuple(tier for tier in system.tiers if tier.hardware.is_in_gpu))
        yield "offload", "The tiers behind HBM are not being hit, or not counted.", in_gpu, simulator
    if workload.time_us is not None:
        yield "short-ttl", "Entries expire after five minutes.", system.changed(ttl_s=_SHORT_TTL_S), simulator
    if workload.trace.has("tenant"):
        apart = simulator.with_trace(isolate(workload.trace, "tenant"))
        yield "isolation", "Tenants share nothing, as with a cache salt.", system, apart
