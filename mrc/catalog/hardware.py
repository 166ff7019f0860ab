"""GPUs, links and storage tiers. GB is 10**9 bytes, as vendors count it."""

from typing import Annotated, Literal

from msgspec import Meta

from mrc.catalog.entry import Entry, NotNegative, Positive, Whole

Efficiency = Annotated[float, Meta(gt=0, le=2)]
Range = tuple[NotNegative, NotNegative]
Scope = Literal["node", "rack", "fleet"]


class Gpu(Entry, frozen=True, kw_only=True):
    memory_gb: Positive
    memory_gb_s: Positive
    bf16_tflops: Positive
    fp8_tflops: Positive | None = None
    watts: Positive
    host_link_gb_s: Positive
    peer_link_gb_s: Positive
    usd_per_hour: NotNegative
    #: The shares of the peak speeds that an engine reaches, and its fixed time per step. Calibration fits them.
    compute_efficiency: Efficiency = 0.65
    attention_efficiency: Efficiency = 0.65
    memory_efficiency: Efficiency = 0.8
    link_efficiency: Efficiency = 0.8
    layer_overhead_s: NotNegative = 60e-6


class Link(Entry, frozen=True, kw_only=True):
    #: The link of each GPU that sets the speeds not given here.
    rides_on: Literal["memory", "host_link", "peer_link"] = "host_link"
    read_gb_s: Positive | None = None
    write_gb_s: Positive | None = None
    #: Data moves in whole transfers. The first of an entry that does not follow the last goes at the random speed.
    transfer_bytes: Whole = 1
    random_read_gb_s: Positive | None = None
    #: The share of the speeds that heat or other traffic takes.
    derating: Annotated[float, Meta(ge=0, lt=1)] = 0
    #: Who queues on one such link.
    link_scope: Scope = "node"
    latency_s: NotNegative = 0
    #: What load adds to the latency: a multiple of it for queue depth, then interrupt coalescing and jitter.
    queue_depth_penalty: Range = (0, 0)
    coalescing_s: Range = (0, 0)
    jitter_s: NotNegative = 0
    usd_per_link_hour: NotNegative = 0
    usd_per_thousand_reads: NotNegative = 0
    usd_per_thousand_writes: NotNegative = 0
    usd_per_gb_read: NotNegative = 0
    usd_per_gb_written: NotNegative = 0
    picojoules_per_bit: NotNegative = 0

    def __post_init__(self) -> None:
        for field in ("queue_depth_penalty", "coalescing_s"):
            if getattr(self, field)[0] > getattr(self, field)[1]:
                raise ValueError(f"`{field}` must go from low to high")

    @property
    def loaded_ranges_s(self) -> tuple[Range, Range, Range]:
        low, high = self.queue_depth_penalty
        return (low * self.latency_s, high * self.latency_s), self.coalescing_s, (0, self.jitter_s)


class Tier(Link, frozen=True, kw_only=True):
    """A medium at the end of its own link. Its latency and energy are those of the whole way to the GPU."""

    #: Other links that its data crosses, named by their tier or in the system file.
    via: tuple[str, ...] = ()
    #: Who shares its content.
    scope: Scope = "node"
    #: The path that a miss takes to it.
    path: Literal["next-tier", "fabric", "storage"] = "next-tier"
    #: It has no room of its own, and reads what other nodes hold.
    borrows: bool = False
    #: Without a price, a GB costs what a GB of the GPU's memory does.
    usd_per_gb_month: NotNegative | None = None
    #: The rent covers this much writing. More wears the medium out sooner.
    rated_drive_writes_per_day: Positive | None = None
    rated_years: Positive = 5
    #: What Dynamo's router credits for a block here.
    router_credit: Annotated[float, Meta(ge=0, le=1)] = 0

    @property
    def is_in_gpu(self) -> bool:
        return self.rides_on == "memory"
