"""A system as a file describes it: nodes, tiers, routing, scheduling, budgets and accounts. See docs/systems.md."""

from typing import Annotated, Literal

from msgspec import Meta, field

from mrc.catalog.entry import NotNegative, Positive, Strict
from mrc.catalog.hardware import Link, Tier

SYSTEM_VERSION = 1
#: The capacity of a complete backing store that is rented by what it holds.
EVERYTHING = "all"
RECOMPUTE = "recompute"

Write = Literal["write-back", "write-through", "selective"]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=60_000)]


class TierConfig(Strict, frozen=True, kw_only=True):
    """One tier of the stack. What it leaves unset follows the system."""

    name: str
    hardware: Tier
    #: Of one node's tier, or of the whole where nodes share it. For `hbm`, what the weights leave by default.
    capacity: str | int | None = None
    #: Further room that is filled once with entries of the `pinned_classes`, and never evicted.
    pinned: str | int | None = None
    pinned_classes: tuple[str, ...] = ("weight",)
    policy: str | None = None
    write: Write | None = None
    selective_uses: Annotated[int, Meta(ge=1, le=255)] = 2
    ttl_s: Positive | None = None
    compression: Annotated[float, Meta(ge=1, le=1000)] = 1
    #: It holds everything that was ever computed.
    backing: bool = False


class Scheduler(Strict, frozen=True, kw_only=True):
    chunk_tokens: Annotated[int, Meta(ge=1, le=2**31)] = 8192
    max_batch: Count = 256
    group_delay_s: NotNegative = 0
    class_order: tuple[str, ...] = ()
    prefetch_lead_s: NotNegative = 0
    timeout_s: NotNegative = 0
    retries: Annotated[int, Meta(ge=0, le=20)] = 0
    backoff_s: NotNegative = 1
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 0
    draft_acceptance: Share = 0.7
    #: Of an object trace: what a step takes once its objects are there.
    step_compute_s: NotNegative = 0


class Budget(Strict, frozen=True, kw_only=True):
    """What one class of traffic may suffer. `*` is all traffic."""

    class_name: str = field(name="class", default="*")
    #: By tier, or `recompute`: the largest share of the class's tokens or accesses that may come from there.
    shares: dict[str, Share] = field(default_factory=dict)
    #: Of the time to the first token, or of a step of an object trace.
    p50_s: Positive | None = None
    p99_s: Positive | None = None


class Accounting(Strict, frozen=True, kw_only=True):
    """Which GPU time counts as cost, and which tokens it is spread over."""

    idle: bool = True
    warmup: bool = False
    failed_retries: bool = True
    wasted_speculation: bool = True
    billable: Literal["all", "uncached", "output", "on-time"] = "all"


class Ownership(Strict, frozen=True, kw_only=True):
    """GPUs that are bought, in place of rented."""

    #: With its share of the server.
    usd_per_gpu: Positive
    years: Positive = 4
    usd_per_kwh: NotNegative = 0.10
    #: The power drawn at the wall, cooling included, over the GPU's rated power.
    power_factor: NotNegative = 1.2


class System(Strict, frozen=True, kw_only=True):
    version: int = SYSTEM_VERSION
    name: str = "flags"
    summary: str = ""
    #: By default 1, or with the `recorded` router, as many as the trace names.
    nodes: Count | None = None
    rack_nodes: Count = 4
    model: str | None = None
    gpu: str | None = None
    gpus: Count | None = None
    kv_dtype: str | None = None
    weight_bits: Positive | None = None
    gpu_price: Positive | None = None
    router: str = "round-robin"
    policy: str = "lru"
    #: By default write-back, but write-through for a tier that several nodes share.
    write: Write | None = None
    ttl_s: Positive | None = None
    #: How long a node is paid for before it serves.
    startup_s: NotNegative = 0
    levels: tuple[TierConfig, ...] = field(name="tier", default=())
    links: dict[str, Link] = field(name="link", default={})
    scheduler: Scheduler = Scheduler()
    budgets: tuple[Budget, ...] = field(name="budget", default=())
    accounting: dict[str, Accounting] = field(default_factory=dict)
    ownership: Ownership | None = None
