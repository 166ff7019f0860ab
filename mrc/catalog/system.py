"""A system as a file describes it: nodes, tiers, routing, scheduling, budgets and accounts. See docs/systems.md."""

from typing import Annotated, Literal

from msgspec import Meta, field

from mrc.catalog.entry import NotNegative, Positive, Strict
from mrc.catalog.hardware import Link, Tier
from mrc.options.kinds import OBJECT, text
from mrc.options.serving import COUNT, DELAY, SchedulerOptions, SystemSettings, Write
from mrc.options.structs import Option, option

SYSTEM_VERSION = 1
#: The capacity of a complete backing store that is rented by what it holds.
EVERYTHING = "all"
RECOMPUTE = "recompute"

Share = Annotated[float, Meta(ge=0, le=1)]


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


class System(SystemSettings):
    """The keys that are no flag. Its parts are read from tables of their own."""

    version: Option[int] = option(COUNT, "The file's format version.", default=SYSTEM_VERSION)
    name: Option[str] = option(text(), "What results call it.", default="flags", default_text="the file's name")
    summary: Option[str] = option(text("TEXT"), "A line that describes it.", default="")
    rack_nodes: Option[int] = option(COUNT, "The nodes that share a tier or a link of scope rack.", default=4)
    startup_s: Option[float] = option(DELAY, "How long a node is paid for before it serves.", default=0.0)
    levels: Option[tuple[TierConfig, ...]] = option(OBJECT, "[[tier]]", default=())
    links: Option[dict[str, Link]] = option(OBJECT, "[link.NAME]", default={})
    scheduler: Option[SchedulerOptions] = option(OBJECT, "[scheduler]", default=SchedulerOptions())
    budgets: Option[tuple[Budget, ...]] = option(OBJECT, "[[budget]]", default=())
    accounting: Option[dict[str, Accounting]] = option(OBJECT, "[accounting.NAME]", default={})
    ownership: Option[Ownership | None] = option(OBJECT, "[ownership]", default=None)
