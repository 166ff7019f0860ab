"""What goes in and out of one tier, and how long reading it takes."""

from typing import NamedTuple

from mrc.catalog import Tier
from mrc.pricing.node import GB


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
