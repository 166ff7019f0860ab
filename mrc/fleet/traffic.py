"""Where the bytes went: each tier, each link, and the misses of the top tier on three axes."""

from typing import Any

import numpy as np

from mrc.catalog.system import RECOMPUTE
from mrc.fleet.loop.links import READ, WRITE
from mrc.fleet.loop.params import CAPACITY, CAUSES
from mrc.fleet.simulation import SimulationRun
from mrc.pricing.tiers import Traffic
from mrc.results import Row, ratio

WHAT, PATHS = ("kv", "weight", "entry"), ("next-tier", "fabric", "storage", RECOMPUTE)
_WHAT_OF_CLASS = {"kv": "kv", "weight": "weight", "expert": "weight"}


def streamed_weight_bytes(trial: SimulationRun) -> int:
    """Weights read from behind HBM. Untimed, steps are taken to be full."""
    layout, scheduler = trial.layout, trial.outcome.scheduler
    if layout.spill is None or layout.work is None:
        return 0
    if scheduler is not None:
        return round(float(scheduler.nodes["steps"].sum()) * layout.spill.step_bytes)
    chunks = (trial.total - trial.hits) / layout.design.scheduling.chunk_tokens
    return round((chunks + int(trial.output_tokens.sum()) / layout.work.decode_batch) * layout.spill.step_bytes)


def tier_traffic(trial: SimulationRun, level: int, *, with_weights: bool = True) -> Traffic:
    """As stored and moved: with the copies of tensor parallelism, and compressed."""
    layout, own = trial.layout, trial.outcome.tiers[trial.layout.placed[level].numbers]
    read_bytes = (int(trial.counts_bytes[:, level].sum()) + int(own["prefetch_read_bytes"].sum())) * own[
        "bytes_factor"
    ][0]
    if with_weights and layout.spill and layout.spill.level == level:
        read_bytes += streamed_weight_bytes(trial)
    reads = fetches = int(trial.counts[:, level].sum())
    if trial.outcome.prompts is not None:
        reads = -(-reads // trial.outcome.prompts.block_tokens)
        fetches = int(np.count_nonzero(trial.request_tokens[:, level].any(axis=1)))
    written_bytes = own["written_bytes"].sum() * own["bytes_factor"][0]
    return Traffic(round(read_bytes), round(written_bytes), reads, int(own["written"].sum()), fetches)


def drive_writes_per_day(trial: SimulationRun, level: int) -> float | None:
    own = trial.layout.placed[level]
    if own.tier.rated_drive_writes_per_day is None or not (own.rented_bytes and trial.duration_s):
        return None
    return tier_traffic(trial, level).written_bytes / (own.rented_bytes * own.instances) * 86400 / trial.duration_s


def describe_tiers(trial: SimulationRun) -> list[Row]:
    rows, outcome = [], trial.outcome
    for level, own in enumerate(trial.layout.placed):
        design, counters = outcome.design.tiers[own.numbers[-1]], outcome.tiers[own.numbers]
        traffic, hits, daily = (
            tier_traffic(trial, level),
            int(trial.counts[:, level].sum()),
            drive_writes_per_day(trial, level),
        )
        worn_years = ratio(own.tier.rated_years * (own.tier.rated_drive_writes_per_day or 0), daily)
        rows.append(
            own.describe(design)
            | {
                "hits": hits,
                "hit_ratio": ratio(hits, trial.total),
                "read_bytes": traffic.read_bytes if trial.has_bytes else None,
                "written_bytes": traffic.written_bytes if trial.has_bytes else None,
                "evictions": int(counters["evictions"].sum()),
                "expiries": int(counters["expiries"].sum()),
                "mean_matched_tokens": ratio(hits, traffic.fetches) if outcome.prompts else None,
                "drive_writes_per_day": daily,
                "lifetime_years": worn_years and min(worn_years, own.tier.rated_years),
                "prefetch_read_bytes": round(counters["prefetch_read_bytes"].sum() * design.bytes_factor),
                "prefetched": outcome.prefetched[own.numbers[-1]],
                "prefetched_unused": outcome.prefetched_unused[own.numbers[-1]],
                "steps_not_written": int(counters["skipped_steps"].sum()),
            }
        )
    return rows


def link_traffic(trial: SimulationRun, link: int) -> Traffic:
    layout = trial.layout
    reads, writes = (trial.outcome.links.lanes_of(link, direction) for direction in (READ, WRITE))
    read_bytes = round(reads["bytes"].sum())
    if layout.spill and link in layout.design.tiers[layout.placed[layout.spill.level].numbers[-1]].route:
        read_bytes += streamed_weight_bytes(trial)
    return Traffic(read_bytes, round(writes["bytes"].sum()), reads["pieces"].sum(), writes["pieces"].sum())


def link_use(trial: SimulationRun, link: int) -> tuple[float | None, float | None]:
    """The mean and the peak share of time that the busier direction is busy. A mean above 1 is a growing backlog."""
    links, duration_s = trial.outcome.links, trial.duration_s
    if duration_s is None:
        return None, None
    reads, writes = links.lanes_of(link, READ), links.lanes_of(link, WRITE)
    streamed_bytes = link_traffic(trial, link).read_bytes - round(reads["bytes"].sum())
    streamed_s = streamed_bytes / trial.layout.design.links[link].read_bytes_per_s
    mean = float(max(reads["busy_s"].sum() + streamed_s, writes["busy_s"].sum()) / len(reads) / duration_s)
    peak = float(max(reads["peak_busy_s"].max(), writes["peak_busy_s"].max()) / links.window_s)
    return mean, min(1.0, max(mean, peak))


def describe_links(trial: SimulationRun) -> list[Row]:
    """A tier's energy is that of its whole path, so it is booked on the tier's own link."""
    layout, rows = trial.layout, []
    levels = {own.level.name: level for level, own in enumerate(layout.placed)}
    for number, link in enumerate(layout.links):
        if levels.get(link.name) == 0 or not trial.has_bytes:
            continue
        traffic, (mean_use, peak_use) = link_traffic(trial, number), link_use(trial, number)
        charged = tier_traffic(trial, levels[link.name]) if link.name in levels else traffic
        is_charged = link.name in levels or link.name in layout.system.links
        rows.append(
            {
                "name": link.name,
                "read_bytes": traffic.read_bytes,
                "written_bytes": traffic.written_bytes,
                "bytes_per_output_token": ratio(
                    traffic.read_bytes + traffic.written_bytes, int(trial.output_tokens.sum())
                ),
                "mean_use": mean_use,
                "peak_use": peak_use,
                "joules": (charged.read_bytes + charged.written_bytes) * 8e-12 * link.picojoules_per_bit * is_charged,
            }
        )
    return rows


def miss_bytes_per_token(trial: SimulationRun) -> float | None:
    """What the top tier had to be given, on demand or ahead of it, for each output token."""
    if not trial.has_bytes:
        return None
    missed_bytes = int(trial.counts_bytes[:, 1:].sum()) + trial.prefetched_bytes + streamed_weight_bytes(trial)
    return ratio(missed_bytes, int(trial.output_tokens.sum()))


def describe_misses(trial: SimulationRun) -> dict[str, Any]:
    """Each axis sums to the whole, in count and in bytes. Streamed weights have bytes, but are no tokens."""
    layout, is_prefix = trial.layout, trial.outcome.prompts is not None
    what = [WHAT.index("kv" if is_prefix else _WHAT_OF_CLASS.get(name or "", "entry")) for name in trial.classes[1]]
    paths = [PATHS.index(own.tier.path) for own in layout.placed[1:]] + [PATHS.index(RECOMPUTE)]
    cubes = np.zeros((2, len(WHAT), len(PATHS), len(CAUSES)), np.int64)
    for cube, counts in zip(cubes, (trial.counts, trial.counts_bytes), strict=True):
        np.add.at(cube, np.ix_(what, paths), counts[:, 1:])
    if layout.spill:
        cubes[1, WHAT.index("weight"), paths[layout.spill.level - 1], CAPACITY] += streamed_weight_bytes(trial)

    def amounts(part: Any) -> Row:
        return {"count": int(part[0].sum()), "bytes": int(part[1].sum()) if trial.has_bytes else None}

    axes = {"what": WHAT, "path": PATHS, "why": CAUSES}
    return amounts(cubes) | {
        axis: [{"name": name} | amounts(cubes.take(index, position)) for index, name in enumerate(names)]
        for position, (axis, names) in enumerate(axes.items(), 1)
    }
