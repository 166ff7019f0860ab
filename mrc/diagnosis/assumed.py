"""The system to diagnose when the user gave none: as much as the log shows, and otherwise a plain fleet."""

import math
from typing import Any

import numpy as np

from mrc.analysis.summary import reporting_rows, shows_no_sharing
from mrc.curves.lru import resident_blocks
from mrc.diagnosis.reported import Reports
from mrc.diagnosis.sizing import Growth
from mrc.diagnosis.variant import Change, Variant
from mrc.policies.workload import PrefixWorkload
from mrc.replay.scoring import scored_duration_s
from mrc.units import format_duration

_BUSY_SHARE, _NOTICED_SHARE = 0.7, 0.02
_TTLS_S = (30, 60, 120, 300, 600, 1800, 3600)
_LEAST_REPORTS = 50


def assume_system(given: Variant, reports: Reports | None) -> tuple[Variant, list[str]]:
    """The variant of that system, and what was assumed in words."""
    simulator, system, workload = given.simulator, given.system, given.simulator.workload
    if not isinstance(workload, PrefixWorkload):
        return given.changed(Change({"tier": ["hbm=10%"], "kv_tokens": None})), ["a cache of 10% of the working set"]
    options: dict[str, Any] = {}
    notes = []
    if system.nodes is None and workload.trace.has("node") and None not in workload.trace.labels("node")[1]:
        options, notes = {"router": "recorded"}, ["the logged nodes"]
    elif system.nodes is None:
        work, duration_s = simulator.lay_out(system).work, scored_duration_s(workload)
        assert work is not None
        busy_s = work.prefill_s(simulator.runner.reuse().seen_before[workload.first_scored :]) + work.decode_s
        nodes = max(1, math.ceil(busy_s / max(duration_s, 60) / _BUSY_SHARE)) if duration_s else 1
        options = {"nodes": min(nodes, 1000), "router": given.options.given.get("router", "sticky")}
        notes = [f"{nodes:,} node{'s' * (nodes > 1)}" + f" behind a {options['router']} router" * (nodes > 1)]
    ttl_s = _logged_ttl_s(workload) if system.ttl_s is None else None
    variant = given.changed(Change(options | ({"ttl": ttl_s} if ttl_s else {})))
    offloading = _offloading_as_reported(variant, reports) if reports and not shows_no_sharing(workload) else None
    notes.append(f"{offloading[1]} of DRAM a node, to reach the reported hits" if offloading else "HBM only")
    if ttl_s:
        notes.append(f"a TTL of {format_duration(ttl_s)}, which fits the cached tokens in the log")
    return offloading[0] if offloading else variant, notes


def _offloading_as_reported(variant: Variant, reports: Reports) -> tuple[Variant, str] | None:
    """HBM alone is no fair guess for an engine that reported clearly more hits."""
    noticed = _NOTICED_SHARE * variant.run.total
    if (shortfall := reports.shortfall(variant.run.cached_tokens)) < noticed:
        return None
    growth = Growth(variant)
    if (possible := variant.gain(growth.unbounded)) < noticed:
        return None
    size = growth.size_for(variant.hits + min(shortfall, possible) - noticed / 4)
    return variant.changed(growth.to(size)), size


def _logged_ttl_s(workload: PrefixWorkload) -> float | None:
    """A TTL that explains the engine's own counts twice as well as any size does."""
    if workload.time_us is None or len(rows := reporting_rows(workload)) < _LEAST_REPORTS:
        return None
    runs, blocks, logged = workload.runs, workload.blocks, workload.trace.numbers("cached_tokens", np.int64)[rows]
    ages_s = (workload.time_us[runs.step] - workload.time_us[runs.previous_step]) / 1e6

    def error(ttl_s: float, capacity: int) -> int:
        hits = blocks.hit_tokens(resident_blocks(runs.where(ages_s < ttl_s), len(blocks), capacity))
        return int(np.abs(hits[rows] - logged).sum())

    by_size = min(error(math.inf, int(capacity)) for capacity in np.geomspace(1, max(1, blocks.key_count), 40))
    best_s = min(_TTLS_S, key=lambda ttl_s: error(ttl_s, blocks.key_count))
    return best_s if 2 * error(best_s, blocks.key_count) < by_size else None
