"""Each cause of misses, and how to take it away."""

from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_struct

from mrc.catalog.system import System
from mrc.curves.lifetimes import ttl_keeping_s
from mrc.diagnosis.ablation import Ablation, cache_hits
from mrc.diagnosis.breaks import find_break, suspect_fork
from mrc.diagnosis.text import Log
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_use
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.replay.runner import Runner
from mrc.results import Row
from mrc.trace.entries import Entries
from mrc.trace.transform import with_column
from mrc.units import format_bytes, format_duration

_FINE_BLOCK_TOKENS = 16
_SATURATED, _LOOKS_FINE, _WIDER, _NOTICED_DELAY = 0.7, 0.35, 10, 1.1
KINDS = (
    "volatile-prefix",
    "isolation",
    "rollout",
    "block-alignment",
    "short-ttl",
    "routing",
    "one-hit-wonders",
    "capacity",
    "miss-bursts",
)


def find_causes(
    given: FleetSetup, system: System, runner: Runner, log: Log | None = None, *, is_assumed: bool = False
) -> tuple[list[Row], list[Row]]:
    """The findings, the costliest first, and what was measured for every cause."""
    walk = Ablation(given, system, runner, is_assumed)
    _miss_bursts(walk)
    if log is not None:
        _from_the_log(walk, log)
    if isinstance(runner.workload, PrefixWorkload):
        _broken_prefixes(walk)
        _block_alignment(walk)
    _short_ttl(walk)
    _routing(walk)
    _one_hit_wonders(walk)
    _capacity(walk)
    findings = sorted(walk.findings.values(), key=lambda row: (-row["tokens_lost"], -(row["usd"] or 0)))
    return findings, [
        {"kind": kind, "tokens_lost": walk.measured.get(kind), "raised": kind in walk.findings} for kind in KINDS
    ]


def _from_the_log(walk: Ablation, log: Log) -> None:
    if fixed := log.with_spans_fixed():
        trace, evidence = fixed
        message = (
            f"About {evidence['span_tokens']:,} tokens at depth {evidence['depth_tokens']:,} take "
            f"{evidence['fan_out']:,} "
            f"values in {evidence['requests']:,} prompts that agree before and after them, so nothing "
            "behind them is shared."
        )
        remedy = "Move that field to the end of the last message, or make it coarser."
        walk.remove("volatile-prefix", (message, remedy), trace=trace, **evidence)
    if (shared := log.without_isolation()) is not None:
        words = "Tenants cannot share cache entries, so each computes the prefixes that they have in common."
        walk.remove(
            "isolation", (words, "Share the public system prompt, and isolate only what follows it."), trace=shared
        )


def _broken_prefixes(walk: Ablation) -> None:
    for kind, volatile in (("volatile-prefix", True), ("rollout", False)):
        workload = walk.runner.workload
        assert isinstance(workload, PrefixWorkload)
        walk.measured.setdefault(kind, 0)
        if (
            kind in walk.findings
            or (found := find_break(workload, walk.runner.reuse().seen_before, volatile=volatile)) is None
        ):
            continue
        at_s = None if workload.time_us is None else int(workload.time_us[found.first_row]) / 1e6
        if volatile:
            words = (
                f"Prompts that should share a prefix part at depth {found.depth_tokens:,}: "
                f"{found.requests:,} requests "
                f"go on in {found.fan_out:,} different ways. A timestamp, nonce or private field stands there.",
                "Move that field to the end of the last message. Give the text log to see it.",
            )
        else:
            words = (
                "The prompt or model changed at depth "
                f"{found.depth_tokens:,}{f', {format_duration(at_s)} in' if at_s else ''}, "
                f"and {found.requests:,} requests had to compute their context again.",
                "Let running conversations finish on the old version, and warm the new prefixes first.",
            )
        evidence: Row = {
            "depth_tokens": found.depth_tokens,
            "fan_out": found.fan_out,
            "requests": found.requests,
            "at_s": at_s,
        }
        walk.remove(kind, words, trace=found.mended, **evidence)
    workload = walk.runner.workload
    assert isinstance(workload, PrefixWorkload)
    if "volatile-prefix" not in walk.findings and (fork := suspect_fork(workload, walk.runner.reuse().seen_before)):
        depth, fan_out, behind_tokens = fork
        message = (
            f"Nothing is shared beyond depth {depth:,}, where the prompts fan out {fan_out:,} ways. If a "
            "timestamp or "
            "nonce stands there, up to all that follows is lost; unrelated prompts would look the same."
        )
        saved_s = behind_tokens * walk.first.layout.design.timing.token_s
        evidence = {"depth_tokens": depth, "fan_out": fan_out, "requests": fan_out, "is_upper_bound": True}
        walk.note(
            "volatile-prefix", behind_tokens, saved_s, (message, "Diagnose the text log to find out."), **evidence
        )


def _block_alignment(walk: Ablation) -> None:
    """By one pass, in one LRU cache with all of the fleet's room."""
    workload, layout = walk.runner.workload, walk.trial.layout
    assert isinstance(workload, PrefixWorkload)
    coarse, fine = workload.steps.block_tokens, workload.trace.hash_block_tokens or _FINE_BLOCK_TOKENS
    if fine >= coarse:
        return
    room = sum(layout.design.tiers[own.numbers[-1]].capacity * own.instances for own in layout.placed)
    finer = walk.given.derive(workload.trace, block_size=fine, warmup=workload.first_scored)
    before, after = (
        runner.reuse().lru(blocks)[0][walk.trial.scored]
        for runner, blocks in ((walk.runner, room), (finer, room * coarse // fine))
    )
    words = (
        f"Only whole blocks of {coarse:,} tokens are cached, and shared prefixes end inside one.",
        f"Use blocks of {fine:,} tokens, or pad shared prompts to a whole number of blocks.",
    )
    walk.note("block-alignment", int((after - before).sum()), walk.saved_s(before, after), words)


def _short_ttl(walk: Ablation) -> None:
    system = walk.system
    if not (ttls_s := [ttl_s for level in system.levels if (ttl_s := level.ttl_s or system.ttl_s)]):
        return
    needed_s = ttl_keeping_s(walk.runner.reuse().reuses(), 0.95)
    words = (
        f"Entries expire after {format_duration(max(ttls_s))}, before their next use.",
        f"Raise the TTL to {format_duration(needed_s)}, which keeps 95% of the possible hits.",
    )
    lasting = tuple(replace_struct(level, ttl_s=None) for level in system.levels)
    walk.remove("short-ttl", words, replace_struct(system, ttl_s=None, levels=lasting))


def _routing(walk: Ablation) -> None:
    nodes = walk.trial.layout.design.nodes
    if nodes == 1 or (walk.is_assumed and walk.system.router == "sticky"):
        return
    options = [replace_struct(walk.system, router=router, nodes=nodes) for router in ("kv-aware", "sticky")]
    best = max(options, key=lambda system: cache_hits(walk.replay(system, walk.runner)))
    message = f"The {walk.system.router} router sends requests to nodes that do not hold their state."
    walk.remove("routing", (message, f"Use a {best.router} router, or a pool that all nodes share."), best)


def _one_hit_wonders(walk: Ablation) -> None:
    """Requests of which nothing new is ever used again, or keys with one use, are kept out of the caches."""
    workload = walk.runner.workload
    trace = workload.trace
    if isinstance(workload, ObjectWorkload):
        is_single = np.bincount(workload.steps.keys)[workload.steps.keys] == 1
        system = _with_part(walk, "bypass")
        table = with_column(trace.table, "cacheable", ~is_single)
    else:
        runs, known = workload.runs, workload.lineage.known_blocks
        is_single = workload.lineage.turns == 0
        is_single[runs.previous_step[runs.depth + runs.length > known[runs.previous_step]]] = False
        kept_tokens = np.where(is_single, known.astype(np.int64) * workload.steps.block_tokens, 2**62)
        table = with_column(trace.table, "path", Entries.of(workload.trace).head(kept_tokens).column(len(trace)))
        system, table = (
            None,
            with_column(table, "input_tokens", np.minimum(workload.steps.input_tokens, kept_tokens)),
        )
    words = (
        f"{is_single.mean():.0%} of {'accesses' if system else 'requests'} bring state that is never used "
        "again, and it pushes out state that is.",
        "Mark such traffic uncacheable, or admit on second sight: s3fifo, or a selective write to lower tiers.",
    )
    walk.remove("one-hit-wonders", words, system, replace(trace, table=table))


def _with_part(walk: Ablation, part: str) -> System:
    system = walk.system
    levels = tuple(replace_struct(level, policy=f"{level.policy or system.policy}+{part}") for level in system.levels)
    return replace_struct(system, levels=levels)


def _capacity(walk: Ablation) -> None:
    layout, first = walk.trial.layout, walk.first
    reuse = first.runner.reuse(layout.design.in_bytes)
    last = max(level for level, own in enumerate(layout.placed) if own.capacity)
    boundless = (
        f"{2**60}B"
        if layout.design.in_bytes
        else max(layout.scale.distinct_entries, walk.trial.workload.steps.key_count) + 1
    )
    levels = tuple(
        replace_struct(level, capacity=boundless) if at == last else level
        for at, level in enumerate(walk.system.levels)
    )
    unit = "bytes" if layout.design.in_bytes else first.layout.scale.entry_unit
    needed = first.layout.scale.of(max(1, reuse.curve.capacity_for(int(0.9 * reuse.curve.ceiling))), unit)
    held_bytes = sum((own.rented_bytes or 0) * own.instances for own in first.layout.placed if own.capacity)
    held = f", {format_bytes(held_bytes)} in all," * bool(held_bytes)
    words = (
        f"The caches{held} evict state before its next use.",
        f"One LRU cache of {needed.label} reaches 90% of the possible hits. `mrc plan` says whether more pays.",
    )
    walk.remove("capacity", words, replace_struct(walk.system, levels=levels))


def _miss_bursts(walk: Ablation) -> None:
    """In time, on the system as given, against the same with that link ten times as wide."""
    if walk.runner.workload.time_us is None or len(walk.system.levels) == 1:
        return
    walk.measured["miss-bursts"] = 0
    before = walk.replay(walk.system, walk.runner, timed=True)
    layout, design = before.layout, before.layout.design
    for number, link in enumerate(design.links):
        mean, peak = link_use(before, number)
        if mean is None or peak is None or peak < _SATURATED or mean > _LOOKS_FINE:
            continue
        speeds = {
            name: getattr(link, name) * _WIDER
            for name in ("read_bytes_per_s", "write_bytes_per_s", "random_bytes_per_s")
        }
        links = tuple(replace(link, **speeds) if at == number else other for at, other in enumerate(design.links))
        after = SimulationRun(walk.runner, replace(layout, design=replace(design, links=links)), timed=True)
        slow_s, quick_s = (trial.latency_s(99) or 0.0 for trial in (before, after))
        saved_s = _stalled_s(before) - _stalled_s(after)
        if before.outcome.prompts is not None:
            saved_s += walk.saved_s(walk.cached(before), walk.cached(after))
        words = (
            f"The link of {layout.links[number].name} is busy {mean:.0%} of the time, but {peak:.0%} in bursts. "
            f"Without them p99 would be {format_duration(quick_s)}, not {format_duration(slow_s)}.",
            "Widen that link, spread or prefetch the returns, or keep more in the tier above it.",
        )
        evidence = {"link": layout.links[number].name, "mean_use": mean, "peak_use": peak}
        walk.note(
            "miss-bursts",
            after.hits - before.hits,
            saved_s,
            words,
            is_raised=slow_s > _NOTICED_DELAY * quick_s,
            **evidence,
        )


def _stalled_s(trial: SimulationRun) -> float:
    if trial.outcome.scheduler is not None:
        return float(trial.outcome.scheduler.nodes["stalled_s"].sum())
    return 0.0 if trial.times is None else float(trial.times.service_s.sum())
