"""A system as a file describes it: nodes, tiers, routing, scheduling, budgets and accounts."""

from typing import Annotated, Literal

from msgspec import Meta, field

from mrc.catalog.entry import NotNegative, Positive, Share, Strict, doc
from mrc.catalog.hardware import Link, Tier
from mrc.options.kinds import OBJECT, text
from mrc.options.serving import COUNT, SchedulerOptions, SystemSettings, Write
from mrc.options.structs import Option, option

SYSTEM_VERSION = 1
#: The capacity of a complete backing store that is rented by what it holds.
EVERYTHING = "all"
RECOMPUTE = "recompute"

Size = str | Annotated[int, Meta(ge=0, le=2**61)]
Rules = Literal["vllm", "sglang", "trtllm", "lmcache", "plain"]
Billable = Literal["all", "uncached", "output", "on-time"]


class TierConfig(Strict, frozen=True, kw_only=True):
    """One tier of the stack. What it leaves unset follows the system."""

    name: Annotated[str, doc("A tier of the catalog, or a name of your own.")]
    #: No key of a file: there, the keys of a `Tier` stand beside the others, and `like` names one to copy.
    hardware: Tier
    capacity: Annotated[Size | None, doc("Of one instance, or `all`. For hbm, what the engine leaves.")] = None
    pinned: Annotated[Size | None, doc("Further room that is filled once and never evicted.")] = None
    pinned_classes: Annotated[tuple[str, ...], doc("The classes that fill the pinned room.")] = ("weight",)
    policy: Annotated[str | None, doc("Its eviction policy.")] = None
    write: Annotated[Write | None, doc("How it is filled.")] = None
    rules: Annotated[Rules | None, doc("Whose rules it follows, if not those of a given `engine`.")] = None
    selective_uses: Annotated[int, Meta(ge=1, le=255), doc("A selective write takes an entry at this use.")] = 2
    ttl_s: Annotated[Positive | None, doc("Drop an entry this long after its last use.")] = None
    compression: Annotated[float, Meta(ge=1, le=1000), doc("Entries are stored and moved this much smaller.")] = 1
    backing: Annotated[bool, doc("It holds everything that was ever computed.")] = False


class Budget(Strict, frozen=True, kw_only=True):
    """Limits for one class of traffic."""

    class_name: Annotated[str, doc("The class, or `*` for all traffic.")] = field(name="class", default="*")
    #: In a file, each tier is a key of the budget itself.
    shares: Annotated[dict[str, Share], doc("By tier, or `recompute`: the most of its tokens served there.")] = {}  # noqa: RUF012
    p50_s: Annotated[Positive | None, doc("The median TTFT, or time of a step of objects.")] = None
    p99_s: Annotated[Positive | None, doc("The p99 TTFT, or time of a step of objects.")] = None
    tpot_p50_s: Annotated[Positive | None, doc("The median TPOT.")] = None
    tpot_p99_s: Annotated[Positive | None, doc("The p99 TPOT.")] = None


class Accounting(Strict, frozen=True, kw_only=True):
    """Which GPU time counts as cost, and which tokens it is spread over."""

    idle: Annotated[bool, doc("Count the time that nodes are idle.")] = True
    warmup: Annotated[bool, doc("Count the start-up of nodes and the trace's warm-up.")] = False
    failed_retries: Annotated[bool, doc("Count the prefill of attempts that timed out.")] = True
    wasted_speculation: Annotated[bool, doc("Count draft tokens that were rejected.")] = True
    billable: Annotated[Billable, doc("The tokens that the cost is divided by.")] = "all"


class Ownership(Strict, frozen=True, kw_only=True):
    """GPUs that are bought, in place of rented."""

    usd_per_gpu: Annotated[Positive, doc("The price of a GPU, with its share of the server.")]
    years: Annotated[Positive, doc("How long it is written off over.")] = 4
    usd_per_kwh: Annotated[NotNegative, doc("The price of power.")] = 0.10
    power_factor: Annotated[NotNegative, doc("The power at the wall, with cooling, over the GPU's rating.")] = 1.2


class System(SystemSettings):
    """The keys that are no flag. Its parts are read from tables of their own."""

    version: Option[int] = option(COUNT, "The file's format version.", default=SYSTEM_VERSION)
    name: Option[str] = option(text(), "What results call it.", default="flags", default_text="the file's name")
    summary: Option[str] = option(text("TEXT"), "A line that describes it.", default="")
    rack_nodes: Option[int] = option(COUNT, "The nodes that share a tier or a link of scope rack.", default=4)
    tiers: Option[tuple[TierConfig, ...]] = option(OBJECT, "[[tier]]", default=())
    links: Option[dict[str, Link]] = option(OBJECT, "[link.NAME]", default={})
    scheduler: Option[SchedulerOptions] = option(OBJECT, "[scheduler]", default=SchedulerOptions())
    budgets: Option[tuple[Budget, ...]] = option(OBJECT, "[[budget]]", default=())
    accounting: Option[dict[str, Accounting]] = option(OBJECT, "[accounting.NAME]", default={})
    ownership: Option[Ownership | None] = option(OBJECT, "[ownership]", default=None)
