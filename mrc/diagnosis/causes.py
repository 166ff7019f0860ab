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
from mrc.trace.columns import with_column
from mrc.trace.entries import Entries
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
    ablation = Ablation(given, system, runner, is_assumed)
    _miss_bursts(ablation)
    if log is not None:
        _from_the_log(ablation, log)
    if isinstance(runner.workload, PrefixWorkload):
        _broken_prefixes(ablation)
        _block_alignment(ablation)
    _short_ttl(ablation)
    _routing(ablation)
    _one_hit_wonders(ablation)
    _capacity(ablation)
    findings = sorted(ablation.findings.values(), key=lambda row: (-row["tokens_lost"], -(row["usd"] or 0)))
    return findings, [
        {"kind": kind, "tokens_lost": ablation.measured.get(kind), "raised": kind in ablation.findings}
        for kind in KINDS
    ]


def _from_the_log(ablation: Ablation, log: Log) -> None:
    if fixed := log.with_spans_fixed():
        trace, evidence = fixed
        message = (
            f"About {evidence['span_tokens']:,} tokens at depth {evidence['depth_tokens']:,} take "
            f"{evidence['fan_out']:,} values in {evidence['requests']:,} prompts that agree before and after them, so "
            "nothing behind them is shared."
        )
        remedy = "Move that field to the end of the last message, or make it coarser."
        ablation.remove("volatile-prefix", (message, remedy), trace=trace, **evidence)
    if (shared := log.without_isolation()) is not None:
        words = "Tenants cannot share cache entries, so each computes the prefixes that they have in common."
        ablation.remove(
            "isolation", (words, "Share the public system prompt, and isolate only what follows it."), trace=shared
        )


def _broken_prefixes(ablation: Ablation) -> None:
    for kind, volatile in (("volatile-prefix", True), ("rollout", False)):
        workload = ablation.runner.workload
        assert isinstance(workload, PrefixWorkload)
        ablation.measured.setdefault(kind, 0)
        if (
            kind in ablation.findings
            or (found := find_break(workload, ablation.runner.reuse().seen_before, volatile=volatile)) is None
        ):
            continue
        at_s = None if workload.time_us is None else int(workload.time_us[found.first_row]) / 1e6
        if volatile:
            words = (
                f"Prompts that should share a prefix part at depth {found.depth_tokens:,}: {found.requests:,} "
                f"requests go on in {found.fan_out:,} different ways. A timestamp, nonce or private field stands "
                "there.",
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
        ablation.remove(kind, words, trace=found.mended, **evidence)
    workload = ablation.runner.workload
    assert isinstance(workload, PrefixWorkload)
    if "volatile-prefix" not in ablation.findings and (
        fork := suspect_fork(workload, ablation.runner.reuse().seen_before)
    ):
        depth, fan_out, behind_tokens = fork
        message = (
            f"Nothing is shared beyond depth {depth:,}, where the prompts fan out {fan_out:,} ways. If a timestamp "
            "or nonce stands there, up to all that follows is lost; unrelated prompts would look the same."
        )
        saved_s = float(ablation.first.layout.design.timing.time_s(tokens=behind_tokens))
        evidence = {"depth_tokens": depth, "fan_out": fan_out, "requests": fan_out, "is_upper_bound": True}
        ablation.note(
            "volatile-prefix", behind_tokens, saved_s, (message, "Diagnose the text log to find out."), **evidence
        )


def _block_alignment(ablation: Ablation) -> None:
    """By one pass, in one LRU cache with all of the fleet's room."""
    workload, layout = ablation.runner.workload, ablation.run.layout
    assert isinstance(workload, PrefixWorkload)
    coarse, fine = workload.steps.block_tokens, workload.trace.hash_block_tokens or _FINE_BLOCK_TOKENS
    if fine >= coarse:
        return
    room = sum(layout.design.tiers[placed.numbers[-1]].capacity * placed.instances for placed in layout.placed)
    finer = ablation.given.derive(workload.trace, block_size=fine, warmup=workload.first_scored)
    before, after = (
        runner.reuse().lru(blocks)[0][ablation.run.scored]
        for runner, blocks in ((ablation.runner, room), (finer, room * coarse // fine))
    )
    words = (
        f"Only whole blocks of {coarse:,} tokens are cached, and shared prefixes end inside one.",
        f"Use blocks of {fine:,} tokens, or pad shared prompts to a whole number of blocks.",
    )
    ablation.note("block-alignment", int((after - before).sum()), ablation.saved_s(before, after), words)


def _short_ttl(ablation: Ablation) -> None:
    system = ablation.system
    if not (ttls_s := [ttl_s for level in system.levels if (ttl_s := level.ttl_s or system.ttl_s)]):
        return
    needed_s = ttl_keeping_s(ablation.runner.reuse().reuses(), 0.95)
    words = (
        f"Entries expire after {format_duration(max(ttls_s))}, before their next use.",
        f"Raise the TTL to {format_duration(needed_s)}, which keeps 95% of the possible hits.",
    )
    lasting = tuple(replace_struct(level, ttl_s=None) for level in system.levels)
    ablation.remove("short-ttl", words, system.changed(ttl_s=None, levels=lasting))


def _routing(ablation: Ablation) -> None:
    nodes = ablation.run.layout.design.nodes
    if nodes == 1 or (ablation.is_assumed and ablation.system.router == "sticky"):
        return
    options = [ablation.system.changed(router=router, nodes=nodes) for router in ("kv-aware", "sticky")]
    best = max(options, key=lambda system: cache_hits(ablation.replay(system, ablation.runner)))
    message = f"The {ablation.system.router} router sends requests to nodes that do not hold their state."
    ablation.remove("routing", (message, f"Use a {best.router} router, or a pool that all nodes share."), best)


def _one_hit_wonders(ablation: Ablation) -> None:
    """Requests of which nothing new is ever used again, or keys with one use, are kept out of the caches."""
    workload = ablation.runner.workload
    trace = workload.trace
    if isinstance(workload, ObjectWorkload):
        is_single = np.bincount(workload.steps.keys)[workload.steps.keys] == 1
        system = _with_part(ablation, "bypass")
        table = with_column(trace.table, "cacheable", ~is_single)
    else:
        runs, known = workload.runs, workload.lineage.known_blocks
        is_single = workload.lineage.turns == 0
        is_single[runs.previous_step[runs.depth + runs.length > known[runs.previous_step]]] = False
        kept_tokens = np.where(is_single, known.astype(np.int64) * workload.steps.block_tokens, 2**62)
        table = with_column(trace.table, "path", Entries.of(workload.trace).head(kept_tokens).column(len(trace)))
        system, table = None, with_column(table, "input_tokens", np.minimum(workload.steps.input_tokens, kept_tokens))
    words = (
        f"{is_single.mean():.0%} of {'accesses' if system else 'requests'} bring state that is never used "
        "again, and it pushes out state that is.",
        "Mark such traffic uncacheable, or admit on second sight: s3fifo, or a selective write to lower tiers.",
    )
    ablation.remove("one-hit-wonders", words, system, replace(trace, table=table))


def _with_part(ablation: Ablation, part: str) -> System:
    system = ablation.system
    levels = tuple(replace_struct(level, policy=f"{level.policy or system.policy}+{part}") for level in system.levels)
    return system.changed(levels=levels)


def _capacity(ablation: Ablation) -> None:
    layout, first = ablation.run.layout, ablation.first
    reuse = first.runner.reuse(layout.design.in_bytes)
    last = max(level for level, placed in enumerate(layout.placed) if placed.capacity)
    boundless = (
        f"{2**60}B"
        if layout.design.in_bytes
        else max(layout.scale.distinct_entries, ablation.run.workload.steps.key_count) + 1
    )
    levels = tuple(
        replace_struct(level, capacity=boundless) if at == last else level
        for at, level in enumerate(ablation.system.levels)
    )
    unit = "bytes" if layout.design.in_bytes else first.layout.scale.entry_unit
    needed = first.layout.scale.of(max(1, reuse.curve.capacity_for(int(0.9 * reuse.curve.ceiling))), unit)
    held_bytes = sum(placed.total_bytes for placed in first.layout.placed if placed.capacity)
    held = f", {format_bytes(held_bytes)} in all," * bool(held_bytes)
    words = (
        f"The caches{held} evict state before its next use.",
        f"One LRU cache of {needed.label} reaches 90% of the possible hits. `mrc plan` says whether more pays.",
    )
    ablation.remove("capacity", words, ablation.system.changed(levels=levels))


def _miss_bursts(ablation: Ablation) -> None:
    """In time, on the system as given, against the same with that link ten times as wide."""
    if ablation.runner.workload.time_us is None or len(ablation.system.levels) == 1:
        return
    ablation.measured["miss-bursts"] = 0
    before = ablation.replay(ablation.system, ablation.runner, timed=True)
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
        after = SimulationRun(ablation.runner, replace(layout, design=replace(design, links=links)), timed=True)
        slow_s, quick_s = (run.latency_s(99) or 0.0 for run in (before, after))
        saved_s = _stalled_s(before) - _stalled_s(after)
        if before.outcome.prompts is not None:
            saved_s += ablation.saved_s(before.cached_tokens, after.cached_tokens)
        words = (
            f"The link of {layout.links[number].name} is busy {mean:.0%} of the time, but {peak:.0%} in bursts. "
            f"Without them p99 would be {format_duration(quick_s)}, not {format_duration(slow_s)}.",
            "Widen that link, spread or prefetch the returns, or keep more in the tier above it.",
        )
        evidence = {"link": layout.links[number].name, "mean_use": mean, "peak_use": peak}
        ablation.note(
            "miss-bursts",
            after.hits - before.hits,
            saved_s,
            words,
            is_raised=slow_s > _NOTICED_DELAY * quick_s,
            **evidence,
        )


def _stalled_s(run: SimulationRun) -> float:
    if run.outcome.scheduler is not None:
        return float(run.outcome.scheduler.nodes["stalled_s"].sum())
    return 0.0 if run.times is None else float(run.times.service_s.sum())
