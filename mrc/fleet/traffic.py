"""Where the bytes went: each tier, each link, and the misses of the top tier on three axes."""

from typing import Any

import numpy as np

from mrc.catalog import Tier
from mrc.catalog.system import RECOMPUTE
from mrc.fleet.loop.params import CAPACITY, CAUSES
from mrc.fleet.rows import LinkRow, MissCount, Misses, TierRow
from mrc.fleet.simulation import SimulationRun
from mrc.pricing.tiers import Traffic
from mrc.results import ratio

WHAT, PATHS = ("kv", "weight", "entry"), ("next-tier", "fabric", "storage", RECOMPUTE)
_WHAT_OF_CLASS = {"kv": "kv", "weight": "weight", "expert": "weight"}


def checkpoint_bytes(run: SimulationRun, parts: range) -> int:
    """Read from those of the replay's tiers, on demand."""
    return int(run.outcome.tiers["checkpoint_reads"][parts].sum()) * run.layout.params.block_bytes


def tier_traffic(run: SimulationRun, position: int, *, with_weights: bool = True) -> Traffic:
    """As stored and moved: with the copies of tensor parallelism, and compressed."""
    spill, tier = run.layout.spill, run.layout.tiers[position]
    counters, factor = run.outcome.tiers[tier.parts], tier.params.bytes_factor
    read_bytes = (int(run.counts_bytes[:, position].sum()) + int(counters["prefetch_read_bytes"].sum())) * factor
    read_bytes += checkpoint_bytes(run, tier.parts) * factor
    if with_weights and spill and spill.tier == position:
        read_bytes += run.streamed_weight_bytes
    reads = fetches = run.tier_hits[position]
    if run.outcome.prompts is not None:
        reads = -(-reads // run.outcome.prompts.block_tokens) + int(counters["checkpoint_reads"].sum())
        fetches = int(np.count_nonzero(run.request_tokens[:, position].any(axis=1)))
    written_bytes = counters["written_bytes"].sum() * factor
    return Traffic(round(read_bytes), round(written_bytes), reads, int(counters["written"].sum()), fetches)


def describe_tiers(run: SimulationRun) -> list[TierRow]:
    return [_describe_tier(run, position) for position in range(len(run.layout.tiers))]


def _describe_tier(run: SimulationRun, position: int) -> TierRow:
    tier, hits, traffic = run.layout.tiers[position], run.tier_hits[position], tier_traffic(run, position)
    hardware, counters, daily = tier.hardware, run.outcome.tiers[tier.parts], None
    if hardware.rated_drive_writes_per_day and tier.rented_bytes and run.duration_s:
        daily = traffic.written_bytes / run.rented_bytes(position) * 86400 / run.duration_s
    worn_years = ratio(hardware.rated_years * (hardware.rated_drive_writes_per_day or 0), daily)
    return {
        **tier.describe(),
        "hits": hits,
        "hit_ratio": ratio(hits, run.total),
        "hit_bytes": int(run.counts_bytes[:, position].sum()) if run.has_bytes else None,
        "kv_copies": tier.kv_copies,
        "read_bytes": traffic.read_bytes if run.has_bytes else None,
        "written_bytes": traffic.written_bytes if run.has_bytes else None,
        "evictions": int(counters["evictions"].sum()),
        "expiries": int(counters["expiries"].sum()),
        "mean_matched_tokens": ratio(hits, traffic.fetches) if run.outcome.prompts else None,
        "drive_writes_per_day": daily,
        "lifetime_years": worn_years and min(worn_years, hardware.rated_years),
        "prefetch_read_bytes": round(counters["prefetch_read_bytes"].sum() * tier.params.bytes_factor),
        "prefetched": run.outcome.prefetched[tier.parts[-1]],
        "prefetched_unused": run.outcome.prefetched_unused[tier.parts[-1]],
        "steps_not_written": int(counters["skipped_steps"].sum()),
    }


def wears_out(hardware: Tier, row: TierRow) -> bool:
    return (row["drive_writes_per_day"] or 0) > (hardware.rated_drive_writes_per_day or 0)


def link_traffic(run: SimulationRun, link: int) -> Traffic:
    """A transfer of KV counts once, as a read."""
    spill, (reads, writes) = run.layout.spill, run.lanes(link)
    read_bytes, writes = round(reads["bytes"].sum()), writes if link < len(run.layout.links) else writes[:0]
    if spill and link in run.layout.tiers[spill.tier].params.route:
        read_bytes += run.streamed_weight_bytes
    return Traffic(read_bytes, round(writes["bytes"].sum()), reads["pieces"].sum(), writes["pieces"].sum())


def link_use(run: SimulationRun, link: int) -> tuple[float | None, float | None]:
    """The mean and the peak share of time that the busier direction is busy."""
    duration_s, (reads, writes) = run.duration_s, run.lanes(link)
    if duration_s is None:
        return None, None
    streamed_bytes = link_traffic(run, link).read_bytes - round(reads["bytes"].sum())
    streamed_s = streamed_bytes / run.layout.params.links[link].read_bytes_per_s
    reading, writing = run.mean_lanes(link)
    read_s = reads["busy_s"].sum() / reading + streamed_s / reading
    mean = float(max(read_s, writes["busy_s"].sum() / writing) / duration_s)
    peak = float(max(reads["peak_busy_s"].max(), writes["peak_busy_s"].max()) / run.outcome.links.window_s)
    return mean, min(1.0, max(mean, peak))


def describe_links(run: SimulationRun) -> list[LinkRow]:
    """A tier's energy is that of its whole path, so it is booked on the tier's own link."""
    rows: list[LinkRow] = []
    positions = {tier.name: position for position, tier in enumerate(run.layout.tiers)}
    for number, link in enumerate(run.links):
        if positions.get(link.name) == 0 or not run.has_bytes:
            continue
        traffic, (mean_use, peak_use) = link_traffic(run, number), link_use(run, number)
        moved_bytes, is_transfer = traffic.read_bytes + traffic.written_bytes, number == len(run.layout.links)
        charged = traffic if is_transfer or link.name in run.layout.system.links else Traffic()
        charged = tier_traffic(run, positions[link.name]) if link.name in positions and not is_transfer else charged
        row = LinkRow(
            name=link.name + " (KV transfers)" * any(row["name"] == link.name for row in rows),
            read_bytes=traffic.read_bytes,
            written_bytes=traffic.written_bytes,
            bytes_per_output_token=ratio(moved_bytes, int(run.output_tokens.sum())),
            mean_use=mean_use,
            peak_use=peak_use,
            joules=(charged.read_bytes + charged.written_bytes) * 8e-12 * link.picojoules_per_bit,
        )
        rows.append(row)
    return rows


def miss_bytes_per_token(run: SimulationRun) -> float | None:
    """What the top tier had to be given, on demand or ahead of it, for each output token."""
    if not run.has_bytes:
        return None
    prefetched_bytes = int(run.outcome.tiers["prefetch_written_bytes"][run.layout.tiers[0].parts].sum())
    missed_bytes = int(run.counts_bytes[:, 1:].sum()) + prefetched_bytes + run.streamed_weight_bytes
    missed_bytes += checkpoint_bytes(run, range(run.layout.params.top_tiers, len(run.outcome.tiers)))
    return ratio(missed_bytes, int(run.output_tokens.sum()))


def describe_misses(run: SimulationRun) -> Misses:
    """Each axis sums to the whole, in count and in bytes. Streamed weights have bytes, but are no tokens."""
    layout, is_prefix = run.layout, run.outcome.prompts is not None
    what = [WHAT.index("kv" if is_prefix else _WHAT_OF_CLASS.get(name or "", "entry")) for name in run.classes[1]]
    paths = [PATHS.index(tier.hardware.path) for tier in layout.tiers[1:]] + [PATHS.index(RECOMPUTE)]
    cubes = np.zeros((2, len(WHAT), len(PATHS), len(CAUSES)), np.int64)
    for cube, counts in zip(cubes, (run.counts, run.counts_bytes), strict=True):
        np.add.at(cube, np.ix_(what, paths), counts[:, 1:])
    if layout.spill:
        cubes[1, WHAT.index("weight"), paths[layout.spill.tier - 1], CAPACITY] += run.streamed_weight_bytes

    def amounts(part: Any) -> MissCount:
        return {"count": int(part[0].sum()), "bytes": int(part[1].sum()) if run.has_bytes else None}

    def along(axis: int, names: tuple[str, ...]) -> list[MissCount]:
        return [{"name": name, **amounts(cubes.take(index, axis))} for index, name in enumerate(names)]

    return {**amounts(cubes), "what": along(1, WHAT), "path": along(2, PATHS), "why": along(3, CAUSES)}
