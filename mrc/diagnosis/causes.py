"""Every cause of misses in its turn, and the remedies of those that lie in the system's settings."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mrc.catalog.cache_groups import vllm_block_tokens
from mrc.diagnosis.ablation import Ablation, Gain, Remedy, began_s
from mrc.diagnosis.checkpoints import find_missing_checkpoints
from mrc.diagnosis.prompt_causes import find_in_log, find_in_paths
from mrc.diagnosis.prompts import ROLLOUT, VOLATILE
from mrc.diagnosis.single_use import ONE_HIT_WONDERS, find_one_hit_wonders
from mrc.diagnosis.sizing import Growth, LongerTtl
from mrc.diagnosis.text import Log
from mrc.diagnosis.variant import Change, prompts_of
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_use
from mrc.progress import task
from mrc.units import format_bytes, format_duration

_FINE_BLOCK_TOKENS = 16
_SATURATED, _LOOKS_FINE, _WIDER, _NOTICED_DELAY = 0.7, 0.35, 10, 1.1
#: The share of the possible gain that an advised size is to reach.
_SIZE_SHARE = 0.9
SHORT_TTL = "short-ttl"
_NEVER_S = 10**9
_OF_PROMPTS = VOLATILE, "isolation", ROLLOUT, "block-alignment"
KINDS = *_OF_PROMPTS, SHORT_TTL, "routing", ONE_HIT_WONDERS, "capacity", "miss-bursts"


def find_causes(ablation: Ablation, log: Log | None = None) -> None:
    checks: list[Callable[[Ablation], None]] = [_miss_bursts, find_missing_checkpoints]
    checks += [partial(find_in_log, log=log)] if log else []
    checks += [find_in_paths, _block_alignment] if ablation.first.run.layout.work else []
    checks += [_short_ttl, _routing, find_one_hit_wonders, _capacity, _hidden_by_capacity]
    with task("Replaying with each remedy", len(checks)) as advance:
        for done, check in enumerate(checks, 1):
            check(ablation)
            advance(done)


def _block_alignment(ablation: Ablation) -> None:
    workload, tiers = prompts_of(ablation.now), ablation.now.run.layout.tiers
    coarse, fine = workload.steps.block_tokens, workload.trace.hash_block_tokens or _FINE_BLOCK_TOKENS
    if fine >= coarse:
        return
    remedy = f"Use blocks of {fine:,} tokens."
    if coarse == vllm_block_tokens(workload.cache_groups, workload.engine_asked_tokens) > workload.engine_asked_tokens:
        remedy = f"vLLM lengthens its block to fit this model's state. Allow hits at {fine:,} (--prefix-match-unit)."
    # A size that was given in blocks keeps its tokens.
    counted = [(tier.name, tier.capacity.amount) for tier in tiers if tier.capacity and tier.capacity.is_count]
    change = Change({"block_size": fine, "tier": [f"{name}={blocks * coarse // fine}" for name, blocks in counted]})
    message = f"Only whole blocks of {coarse:,} tokens are cached, and shared prefixes end inside one."
    ablation.follow("block-alignment", message, [Remedy(remedy, change)])


def _short_ttl(ablation: Ablation) -> None:
    if lasting := LongerTtl.of(ablation.now):
        remedies = [Remedy(f"{lasting.advice}.", lasting.enough)] * lasting.has_late_reuses
        ablation.follow(SHORT_TTL, lasting.message, remedies, lasting.to(_NEVER_S))


def _hidden_by_capacity(ablation: Ablation) -> None:
    """A cache that evicts before the TTL ends hides that, and then hides its own want of room."""
    if SHORT_TTL not in ablation.findings and (lasting := LongerTtl.of(ablation.now)) and lasting.has_late_reuses:
        longer = ablation.now.changed(lasting.enough)
        growth, reached = Growth(longer), ablation.now.hits
        if (possible := longer.changed(growth.unbounded).hits - reached) >= ablation.least_tokens("capacity"):
            size = growth.size_for(reached + max(_SIZE_SHARE * possible, ablation.least_tokens(SHORT_TTL)))
            both = lasting.enough.then(growth.to(size))
            remedy = Remedy(f"{lasting.advice}, and make room for that: {size} of {growth.tier}.", both)
            ablation.follow(SHORT_TTL, lasting.message, [remedy], lasting.to(_NEVER_S).then(growth.unbounded))
    if "routing" not in ablation.findings and not ablation.findings.keys().isdisjoint((SHORT_TTL, "capacity")):
        _routing(ablation)


def _routing(ablation: Ablation) -> None:
    """Where some nodes only prefill, theirs is the router that decides the hits."""
    layout, system = ablation.now.run.layout, ablation.now.system
    if layout.params.ranks == 1 or (ablation.is_assumed and system.router == "sticky"):
        return
    key = "prefill_router" if layout.prefill else "router"
    nodes = {} if system.nodes_by_hour else {"nodes": layout.nodes}
    remedies = [Remedy(f"Use a {router} router.", Change({key: router} | nodes)) for router in ("kv-aware", "sticky")]
    places = "nodes" if layout.params.attention_ranks == 1 else "attention ranks"
    message = (
        f"The {system.prefill_router or system.router} router sends requests to {places} that do not hold their state."
    )
    ablation.follow("routing", message, remedies)


def _capacity(ablation: Ablation) -> None:
    growth, least = Growth(ablation.now), ablation.least_tokens("capacity")
    reached = ablation.now.hits
    most = reached + ablation.now.gain(growth.unbounded)
    # Strict admission also keeps out what a larger cache would hit, so more room may take that remedy's place.
    if ablation.now.mended[-1:] == (ONE_HIT_WONDERS,):
        instead = ablation.before_last.hits + ablation.before_last.gain(growth.unbounded)
        if instead > max(most, reached + least):
            ablation.now, most, growth = ablation.before_last, instead, Growth(ablation.before_last)
    if most - reached < least:
        ablation.check("capacity", most - reached)
        return
    size = growth.size_for(max(most - (1 - _SIZE_SHARE) * (most - ablation.now.hits), reached + least))
    held_bytes = sum(tier.total_bytes for tier in ablation.first.run.layout.tiers if tier.capacity)
    held = f", {format_bytes(held_bytes)} in all," * bool(held_bytes)
    action = f"Offload to {size} of {growth.tier} a node" if growth.is_new else f"Grow {growth.tier} to {size}"
    remedy = Remedy(f"{action}. `mrc plan` says whether that pays.", growth.to(size))
    ablation.follow("capacity", f"The caches{held} evict state before its next use.", [remedy], growth.unbounded)


def _miss_bursts(ablation: Ablation) -> None:
    """In time, on the system as given, against the same with that link ten times as wide."""
    first = ablation.first
    layout, params = first.run.layout, first.run.layout.params
    if layout.workload.time_us is None or len(layout.tiers) == 1:
        return
    ablation.check("miss-bursts")
    before = first.run if first.run.is_timed else SimulationRun(layout, timed=True)
    for number, link in enumerate(params.links[: len(layout.links)]):
        (mean, peak), name = link_use(before, number), layout.links[number].name
        if mean is None or peak is None or peak < _SATURATED or mean > _LOOKS_FINE:
            continue
        wider = replace(link, **{key: _WIDER * speed for key, speed in vars(link).items() if key.endswith("_per_s")})
        links = (*params.links[:number], wider, *params.links[number + 1 :])
        after = SimulationRun(layout, timed=True, params=replace(params, links=links))
        slow_s, quick_s = (run.latency_s(99) or 0.0 for run in (before, after))
        saved_s, since_s = _stalled_s(before) - _stalled_s(after), None
        if before.outcome.prompts is not None and before.times and after.times:
            saved_s += first.prefill_saved_s(before.cached_tokens, after.cached_tokens)
            since_s = began_s(layout.workload, after.times.latency_s * 1000, before.times.latency_s * 1000)
        advice = (
            f"The link of {name} is busy {mean:.0%} of the time, but {peak:.0%} in bursts. "
            f"Without them p99 would be {format_duration(quick_s)}, not {format_duration(slow_s)}.",
            f"Make that link {_WIDER} times as wide.",
        )
        gain, is_raised = Gain(after.hits - before.hits, saved_s, since_s), slow_s > _NOTICED_DELAY * quick_s
        ablation.note("miss-bursts", gain, advice, is_raised, link=name, mean_use=mean, peak_use=peak)


def _stalled_s(run: SimulationRun) -> float:
    assert run.times is not None
    return float(run.times.service_s.sum()) if run.stalled_s is None else run.stalled_s
