"""GPUs, links and storage tiers. GB is 10**9 bytes, as vendors count it."""

from typing import Annotated, Literal

from msgspec import Meta

from mrc.catalog.entry import Entry, NotNegative, Positive, Share, Whole, doc

Efficiency = Annotated[float, Meta(ge=1e-18, le=2)]
Range = tuple[NotNegative, NotNegative]
Scope = Literal["node", "rack", "fleet"]
GpuLink = Literal["memory", "host_link", "peer_link"]


class Gpu(Entry, frozen=True, kw_only=True):
    memory_gb: Annotated[Positive, doc("The size of its HBM, as its driver reports it.")]
    memory_gb_s: Annotated[Positive, doc("The peak bandwidth of its HBM.")]
    bf16_tflops: Annotated[Positive, doc("Its dense peak in bf16.")]
    fp8_tflops: Annotated[Positive | None, doc("Its dense peak in fp8, for weights of 5 to 8 bits.")] = None
    fp4_tflops: Annotated[Positive | None, doc("Its dense peak in fp4, for weights of under 5 bits.")] = None
    watts: Annotated[Positive, doc("Its rated power.")]
    host_link_gb_s: Annotated[Positive, doc("The bandwidth to host memory, one way.")]
    peer_link_gb_s: Annotated[Positive, doc("The bandwidth to other GPUs, one way.")]
    peer_gpus: Annotated[Whole, doc("The GPUs that this link joins: those of a server, or of an NVL72 rack.")] = 8
    fabric_gb_s: Annotated[Positive, doc("Its share of the network to other servers, one way.")] = 50
    usd_per_hour: Annotated[NotNegative, doc("Its rent.")]
    platform: Annotated[Literal["cuda", "rocm"], doc("What engines run on there.")] = "cuda"
    # Calibration fits the rest.
    compute_efficiency: Annotated[Efficiency, doc("The share of the peak that matrix products reach.")] = 0.65
    attention_efficiency: Annotated[Efficiency, doc("The share of the bf16 peak that attention reaches.")] = 0.65
    memory_efficiency: Annotated[Efficiency, doc("The share of HBM's bandwidth that kernels reach.")] = 0.8
    link_efficiency: Annotated[Efficiency, doc("The share of the peer link and the fabric that collectives reach.")] = (
        0.8
    )
    layer_overhead_s: Annotated[NotNegative, doc("The fixed time of each layer in each iteration.")] = 60e-6

    @property
    def memory_bytes(self) -> int:
        return max(1, round(self.memory_gb * 1e9))

    def products_in(self, weight_bits: float) -> tuple[str, float]:
        """The precision of products with such weights, and its peak in TFLOPS. The bits may include scales."""
        if weight_bits >= 9:
            return "bf16", self.bf16_tflops
        precision, tflops = ("fp4", self.fp4_tflops) if weight_bits < 5 else ("fp8", self.fp8_tflops)
        return (precision, tflops) if tflops else ("widened", self.bf16_tflops)

    @property
    def nvlink_gpus(self) -> int:
        """The GPUs that NVLink joins. A card without it reaches its peers over PCIe."""
        return self.peer_gpus if self.peer_link_gb_s > self.host_link_gb_s else 1

    @property
    def takes_large_batches(self) -> bool:
        """By vLLM's rule for its default limits."""
        return self.memory_bytes >= 70 * 2**30 and "a100" not in self.name


class Link(Entry, frozen=True, kw_only=True):
    rides_on: Annotated[GpuLink, doc("The link of each GPU that sets the speeds not given here.")] = "host_link"
    read_gb_s: Annotated[Positive | None, doc("The bandwidth of reads, for one node.")] = None
    write_gb_s: Annotated[Positive | None, doc("The bandwidth of writes, if it is not that of reads.")] = None
    transfer_bytes: Annotated[int, Meta(ge=1, le=2**50), doc("Data moves in whole transfers of this size.")] = 1
    random_read_gb_s: Annotated[Positive | None, doc("For the first transfer of an entry out of sequence.")] = None
    derating: Annotated[float, Meta(ge=0, lt=1), doc("The share of the speeds that heat or other traffic takes.")] = 0
    link_scope: Annotated[Scope, doc("Who queues on one such link.")] = "node"
    latency_s: Annotated[NotNegative, doc("Of a read, while the link is idle.")] = 0
    queue_depth_penalty: Annotated[Range, doc("The least and most that load adds, as multiples of latency.")] = (0, 0)
    coalescing_s: Annotated[Range, doc("The least and most that interrupt coalescing adds under load.")] = (0, 0)
    jitter_s: Annotated[NotNegative, doc("The most that jitter adds under load.")] = 0
    usd_per_link_hour: Annotated[NotNegative, doc("The rent of one such link.")] = 0
    usd_per_thousand_reads: Annotated[NotNegative, doc("The fee for reading 1,000 blocks or objects.")] = 0
    usd_per_thousand_writes: Annotated[NotNegative, doc("The fee for writing 1,000 blocks or objects.")] = 0
    usd_per_gb_read: Annotated[NotNegative, doc("The fee for reading a GB.")] = 0
    usd_per_gb_written: Annotated[NotNegative, doc("The fee for writing a GB.")] = 0
    picojoules_per_bit: Annotated[NotNegative, doc("The energy of moving a bit.")] = 0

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

    via: Annotated[tuple[str, ...], doc("Other links that its data crosses: those of tiers, or [link.NAME].")] = ()
    scope: Annotated[Scope, doc("Who shares its content.")] = "node"
    path: Annotated[Literal["next-tier", "fabric", "storage"], doc("The path that a miss takes to it.")] = "next-tier"
    borrows: Annotated[bool, doc("It has no room of its own, and reads what other nodes hold.")] = False
    usd_per_gb_month: Annotated[NotNegative | None, doc("Its rent. Without one, that of the GPU's memory.")] = None
    rated_drive_writes_per_day: Annotated[Positive | None, doc("The writing that the rent covers.")] = None
    rated_years: Annotated[Positive, doc("How long it lasts at that rate of writing.")] = 5
    router_credit: Annotated[Share, doc("What the kv-aware router credits for a block here.")] = 0

    @property
    def is_in_gpu(self) -> bool:
        return self.rides_on == "memory"

    @property
    def is_gpu_memory(self) -> bool:
        """Of this node's GPUs or of others."""
        return self.rides_on != "host_link"
