"""Options of an analysis of one cache."""

from mrc.options.counting import MOST_TOKENS, HitRuleOption, TtlOption
from mrc.options.kinds import SIZES, SWITCH, number, share, text, whole
from mrc.options.policies import POLICIES
from mrc.options.serving import NodeOptions, RoutingOptions, WorkloadOptions
from mrc.options.structs import ListOption, Option, Options, option
from mrc.units import Size

THREADS = whole(1, 4096)


class OffloadOptions(Options):
    section = "Traces of experts or decode-time KV"

    target_tokens_per_s: Option[float | None] = option(
        number(0.001, 10**9, "N"), "Find the GPU memory that experts need for this speed.", default=None
    )
    cpu_gb_s: Option[float] = option(
        number(0.001, 10**6, "N"), "How fast the CPU reads the experts that it computes.", default=60.0
    )


class CacheOptions(RoutingOptions, NodeOptions, TtlOption, HitRuleOption, OffloadOptions, WorkloadOptions):
    section = "Cache"

    tier_price: Option[float | None] = option(
        number(0, 10**6, "USD"), "Dollars per GB-month of the cache's tier.", default=None
    )
    backing: Option[str | None] = option(
        text(), "A tier that serves misses.", default=None, default_text="recompute; nvme for objects; dram behind hbm"
    )
    decode_batch: Option[int | None] = option(
        whole(1, MOST_TOKENS),
        "Sequences per decode iteration.",
        default=None,
        default_text="what fits, up to the engine's limit",
    )
    stream: Option[bool | None] = option(
        SWITCH, "Read a Parquet trace in pieces: exact LRU in little memory.", default=None, default_text="if large"
    )
    sample: Option[float | None] = option(
        share(1e-6), "Estimate from this share of the keys or conversations.", default=None
    )


class AnalysisOptions(CacheOptions):
    section = "Cache"

    policy: ListOption[str] = option(
        POLICIES,
        "From `mrc list policies`, or files. ours:=./mine.py gives a label. From Python, also classes, or a dict by "
        "label.",
        default=("lru,opt",),
    )
    sizes: ListOption[Size] = option(
        SIZES, "Such as 6553,1TiB,3Mtok,10%.", default=(), default_text="round sizes up to the working set"
    )
    tier: Option[str | None] = option(
        text(), "Where the cache lies.", default=None, default_text="dram; hbm for experts and decode-time KV"
    )
    threads: Option[int | None] = option(THREADS, "Sizes to replay at once.", default=None, default_text="all cores")
    debug: Option[bool] = option(SWITCH, "Run policies uncompiled, for a debugger.", default=False)
