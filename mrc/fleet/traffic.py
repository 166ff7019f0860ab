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


def streamed_weight_bytes(run: SimulationRun) -> int:
    """Weights read from behind HBM. Untimed, iterations are taken to be full."""
    layout, scheduler = run.layout, run.outcome.scheduler
    if layout.spill is None or layout.work is None:
        return 0
    if scheduler is not None:
        return round(float(scheduler.nodes["steps"].sum()) * layout.spill.iteration_bytes)
    chunks = (run.total - run.hits) / layout.design.scheduling.chunk_tokens
    return round((chunks + int(run.output_tokens.sum()) / layout.work.decode_batch) * layout.spill.iteration_bytes)


def tier_traffic(run: SimulationRun, level: int, *, with_weights: bool = True) -> Traffic:
    """As stored and moved: with the copies of tensor parallelism, and compressed."""
    layout, counters = run.layout, run.outcome.tiers[run.layout.placed[level].numbers]
    factor = counters["bytes_factor"][0]
    read_bytes = (int(run.counts_bytes[:, level].sum()) + int(counters["prefetch_read_bytes"].sum())) * factor
    if with_weights and layout.spill and layout.spill.level == level:
        read_bytes += streamed_weight_bytes(run)
    reads = fetches = int(run.counts[:, level].sum())
    if run.outcome.prompts is not None:
        reads = -(-reads // run.outcome.prompts.block_tokens)
        fetches = int(np.count_nonzero(run.request_tokens[:, level].any(axis=1)))
    written_bytes = counters["written_bytes"].sum() * factor
    return Traffic(round(read_bytes), round(written_bytes), reads, int(counters["written"].sum()), fetches)


def drive_writes_per_day(run: SimulationRun, level: int) -> float | None:
    placed = run.layout.placed[level]
    if placed.tier.rated_drive_writes_per_day is None or not (placed.rented_bytes and run.duration_s):
        return None
    return tier_traffic(run, level).written_bytes / placed.total_bytes * 86400 / run.duration_s


def describe_tiers(run: SimulationRun) -> list[Row]:
    rows, outcome = [], run.outcome
    for level, placed in enumerate(run.layout.placed):
        design, counters = outcome.design.tiers[placed.numbers[-1]], outcome.tiers[placed.numbers]
        traffic, daily = tier_traffic(run, level), drive_writes_per_day(run, level)
        hits = int(run.counts[:, level].sum())
        worn_years = ratio(placed.tier.rated_years * (placed.tier.rated_drive_writes_per_day or 0), daily)
        rows.append(
            placed.describe(design)
            | {
                "hits": hits,
                "hit_ratio": ratio(hits, run.total),
                "read_bytes": traffic.read_bytes if run.has_bytes else None,
                "written_bytes": traffic.written_bytes if run.has_bytes else None,
                "evictions": int(counters["evictions"].sum()),
                "expiries": int(counters["expiries"].sum()),
                "mean_matched_tokens": ratio(hits, traffic.fetches) if outcome.prompts else None,
                "drive_writes_per_day": daily,
                "lifetime_years": worn_years and min(worn_years, placed.tier.rated_years),
                "prefetch_read_bytes": round(counters["prefetch_read_bytes"].sum() * design.bytes_factor),
                "prefetched": outcome.prefetched[placed.numbers[-1]],
                "prefetched_unused": outcome.prefetched_unused[placed.numbers[-1]],
                "steps_not_written": int(counters["skipped_steps"].sum()),
            }
        )
    return rows


def link_traffic(run: SimulationRun, link: int) -> Traffic:
    layout = run.layout
    reads, writes = (run.outcome.links.lanes_of(link, direction) for direction in (READ, WRITE))
    read_bytes = round(reads["bytes"].sum())
    if layout.spill and link in layout.design.tiers[layout.placed[layout.spill.level].numbers[-1]].route:
        read_bytes += streamed_weight_bytes(run)
    return Traffic(read_bytes, round(writes["bytes"].sum()), reads["pieces"].sum(), writes["pieces"].sum())


def link_use(run: SimulationRun, link: int) -> tuple[float | None, float | None]:
    """The mean and the peak share of time that the busier direction is busy. A mean above 1 is a growing backlog."""
    links, duration_s = run.outcome.links, run.duration_s
    if duration_s is None:
        return None, None
    reads, writes = links.lanes_of(link, READ), links.lanes_of(link, WRITE)
    streamed_bytes = link_traffic(run, link).read_bytes - round(reads["bytes"].sum())
    streamed_s = streamed_bytes / run.layout.design.links[link].read_bytes_per_s
    mean = float(max(reads["busy_s"].sum() + streamed_s, writes["busy_s"].sum()) / len(reads) / duration_s)
    peak = float(max(reads["peak_busy_s"].max(), writes["peak_busy_s"].max()) / links.window_s)
    return mean, min(1.0, max(mean, peak))


def describe_links(run: SimulationRun) -> list[Row]:
    """A tier's energy is that of its whole path, so it is booked on the tier's own link."""
    layout, rows = run.layout, []
    levels = {placed.level.name: level for level, placed in enumerate(layout.placed)}
    for number, link in enumerate(layout.links):
        if levels.get(link.name) == 0 or not run.has_bytes:
            continue
        traffic, (mean_use, peak_use) = link_traffic(run, number), link_use(run, number)
        charged = tier_traffic(run, levels[link.name]) if link.name in levels else traffic
        is_charged = link.name in levels or link.name in layout.system.links
        rows.append(
            {
                "name": link.name,
                "read_bytes": traffic.read_bytes,
                "written_bytes": traffic.written_bytes,
                "bytes_per_output_token": ratio(
                    traffic.read_bytes + traffic.written_bytes, int(run.output_tokens.sum())
                ),
                "mean_use": mean_use,
                "peak_use": peak_use,
                "joules": (charged.read_bytes + charged.written_bytes) * 8e-12 * link.picojoules_per_bit * is_charged,
            }
        )
    return rows


def miss_bytes_per_token(run: SimulationRun) -> float | None:
    """What the top tier had to be given, on demand or ahead of it, for each output token."""
    if not run.has_bytes:
        return None
    missed_bytes = int(run.counts_bytes[:, 1:].sum()) + run.prefetched_bytes + streamed_weight_bytes(run)
    return ratio(missed_bytes, int(run.output_tokens.sum()))


def describe_misses(run: SimulationRun) -> dict[str, Any]:
    """Each axis sums to the whole, in count and in bytes. Streamed weights have bytes, but are no tokens."""
    layout, is_prefix = run.layout, run.outcome.prompts is not None
    what = [WHAT.index("kv" if is_prefix else _WHAT_OF_CLASS.get(name or "", "entry")) for name in run.classes[1]]
    paths = [PATHS.index(placed.tier.path) for placed in layout.placed[1:]] + [PATHS.index(RECOMPUTE)]
    cubes = np.zeros((2, len(WHAT), len(PATHS), len(CAUSES)), np.int64)
    for cube, counts in zip(cubes, (run.counts, run.counts_bytes), strict=True):
        np.add.at(cube, np.ix_(what, paths), counts[:, 1:])
    if layout.spill:
        cubes[1, WHAT.index("weight"), paths[layout.spill.level - 1], CAPACITY] += streamed_weight_bytes(run)

    def amounts(part: Any) -> Row:
        return {"count": int(part[0].sum()), "bytes": int(part[1].sum()) if run.has_bytes else None}

    axes = {"what": WHAT, "path": PATHS, "why": CAUSES}
    return amounts(cubes) | {
        axis: [{"name": name} | amounts(cubes.take(index, position)) for index, name in enumerate(names)]
        for position, (axis, names) in enumerate(axes.items(), 1)
    }
