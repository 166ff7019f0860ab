"""What holding and moving data in one tier takes."""

from typing import NamedTuple

from mrc.catalog import Link, Tier
from mrc.pricing.node import GB, HOURS_PER_MONTH


class Traffic(NamedTuple):
    read_bytes: float = 0
    written_bytes: float = 0
    #: Blocks or objects, by which fees are counted.
    reads: float = 0
    writes: float = 0
    #: Round trips, each of which waits out the latency.
    fetches: float = 0


def read_time_s(tier: Tier, traffic: Traffic) -> float:
    assert tier.read_gb_s is not None
    return traffic.fetches * tier.latency_s + traffic.read_bytes / (tier.read_gb_s * GB * (1 - tier.derating))


def rent_usd(tier: Tier, capacity_bytes: float, duration_s: float) -> float:
    assert tier.usd_per_gb_month is not None
    return tier.usd_per_gb_month * capacity_bytes / GB * duration_s / (3600 * HOURS_PER_MONTH)


def wear_usd(tier: Tier, capacity_bytes: float, duration_s: float, traffic: Traffic) -> float:
    """The rent of the further drives that writing beyond the rated endurance uses up."""
    if tier.rated_drive_writes_per_day is None:
        return 0.0
    worn_usd = rent_usd(tier, traffic.written_bytes, 86400 / tier.rated_drive_writes_per_day)
    return max(0.0, worn_usd - rent_usd(tier, capacity_bytes, duration_s))


def fees_usd(tier: Link, traffic: Traffic) -> float:
    by_count = traffic.reads * tier.usd_per_thousand_reads + traffic.writes * tier.usd_per_thousand_writes
    by_volume = traffic.read_bytes * tier.usd_per_gb_read + traffic.written_bytes * tier.usd_per_gb_written
    return by_count / 1000 + by_volume / GB
