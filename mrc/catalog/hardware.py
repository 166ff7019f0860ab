"""GPUs and storage tiers. GB is 10**9 bytes, as vendors count it."""

from typing import Literal

from mrc.catalog.entry import Entry, NotNegative, Positive


class Gpu(Entry, frozen=True, kw_only=True):
    memory_gb: Positive
    memory_gb_s: Positive
    bf16_tflops: Positive
    fp8_tflops: Positive | None = None
    watts: Positive
    host_link_gb_s: Positive
    peer_link_gb_s: Positive
    usd_per_hour: NotNegative


class Tier(Entry, frozen=True, kw_only=True):
    #: The link of each GPU that sets the speeds not given here.
    rides_on: Literal["memory", "host_link", "peer_link"] = "host_link"
    read_gb_s: Positive | None = None
    write_gb_s: Positive | None = None
    latency_s: NotNegative
    #: Without a price, a GB costs what a GB of the GPU's memory does.
    usd_per_gb_month: NotNegative | None = None
    #: The rent covers this much writing. More wears the medium out sooner.
    rated_drive_writes_per_day: Positive | None = None
    usd_per_thousand_reads: NotNegative = 0
    usd_per_thousand_writes: NotNegative = 0
    usd_per_gb_read: NotNegative = 0
    usd_per_gb_written: NotNegative = 0
    picojoules_per_bit: NotNegative = 0
