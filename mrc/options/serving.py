"""Options that describe a fleet. Those of a node, the routing and the scheduler are also keys of a system file."""

from typing import Literal, get_args

from mrc.errors import MrcError
from mrc.options.counting import CountingOptions, ForwardPassOptions, TtlOption
from mrc.options.kinds import (
    SWITCH,
    duration,
    listed,
    logged_whole,
    number,
    one_of,
    repeated,
    share,
    text,
    whole,
    wholes,
)
from mrc.options.policies import POLICY, PolicyOption
from mrc.options.reading import ReadingOptions
from mrc.options.structs import ListOption, Option, Options, option

DEFAULT_MODEL, DEFAULT_GPU, DEFAULT_GPU_COUNT = "llama-3.1-70b", "h100", 8
ENGINES, DEFAULT_ENGINE = ("vllm", "sglang", "trtllm"), "vllm"
KV_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4}
#: How a tier is filled: with what the tier above evicts, with every request, or with what has been used before.
Write = Literal["write-back", "write-through", "selective"]
WRITES: tuple[str, ...] = get_args(Write)
ARRIVALS = ("logged", "think", "closed")
MOST_NODES = 60_000
#: Each number of nodes, and the option that gives it by hour. Where both are given, it is the largest of those.
SCHEDULES = {"nodes": "nodes_by_hour", "prefill_nodes": "prefill_nodes_by_hour"}
COUNT = whole(1, MOST_NODES)
KV_TOKENS = logged_whole(1, 10**12)
DELAY = duration(allow_zero=True, most_s=10_000 * 86400)


class CatalogOption(Options):
    section = "Model and GPUs"

    catalog: Option[str | None] = option(text("FILE"), "A TOML file of your own models, GPUs and prices.", default=None)


class ModelOptions(Options):
    section = "Model and GPUs"

    model: Option[str | None] = option(
        text(),
        "From `mrc list models`, a config.json, or a Hugging Face name.",
        default=None,
        default_text=DEFAULT_MODEL,
    )
    gpus: Option[int | None] = option(
        COUNT,
        "GPUs per node: one replica, which may span servers.",
        other_flags=("--tp",),
        default=None,
        default_text=f"{DEFAULT_GPU_COUNT}, or 1 for experts",
    )
    attention_dp: Option[int | None] = option(
        COUNT,
        "Split a node into N attention ranks, each with its own KV.",
        default=None,
        default_text="1: all in tensor parallel",
    )
    expert_parallel: Option[int | None] = option(
        COUNT,
        "Deal the experts out to N groups of a node's GPUs.",
        default=None,
        default_text="1: every GPU has a slice of each",
    )
    kv_dtype: Option[str | None] = option(
        one_of(KV_BITS), "The precision of the KV.", default=None, default_text="the model's"
    )
    weight_bits: Option[float | None] = option(
        number(0.1, 64, "N"), "Bits per weight.", default=None, default_text="the model's"
    )
    gpu_price: Option[float | None] = option(number(1e-6, 10**6, "USD"), "Dollars per GPU-hour.", default=None)
    engine: Option[str | None] = option(
        one_of(ENGINES),
        "Whose speed, scheduler, room for KV in HBM and copies in other tiers apply.",
        default=None,
        default_text=f"{DEFAULT_ENGINE}; one copy for analyze",
    )
    memory_share: Option[float | None] = option(
        share(0.01),
        "The engine's gpu-memory-utilization, mem-fraction-static or free_gpu_memory_fraction.",
        default=None,
        default_text="90%, or SGLang's own",
    )
    kv_tokens: Option[int | None] = option(
        KV_TOKENS, "One rank's KV capacity as its engine logs it.", default=None, default_text="estimated"
    )


class NodeOptions(ModelOptions):
    section = "Model and GPUs"

    gpu: Option[str | None] = option(text(), "From `mrc list gpus`.", default=None, default_text=DEFAULT_GPU)


class RoutingOptions(Options):
    section = "Fleet"

    nodes: Option[int | None] = option(
        COUNT, "Replicas, each with its own tiers.", default=None, default_text="1, or as recorded"
    )
    router: Option[str] = option(text(), "From `mrc list routers`.", default="round-robin")


class PrefillOptions(Options):
    section = "Fleet"

    prefill_nodes: Option[int] = option(
        whole(0, MOST_NODES), "Replicas that only prefill, and have the tiers. --nodes then only decode.", default=0
    )
    prefill_gpus: Option[int | None] = option(COUNT, "GPUs in each of those.", default=None, default_text="--gpus")
    prefill_attention_dp: Option[int | None] = option(
        COUNT, "Their attention ranks.", default=None, default_text="--attention-dp, or 1 with --prefill-gpus"
    )
    prefill_expert_parallel: Option[int | None] = option(
        COUNT, "Their groups of experts.", default=None, default_text="--expert-parallel, or 1 with --prefill-gpus"
    )
    prefill_kv_tokens: Option[int | None] = option(
        KV_TOKENS, "Their --kv-tokens.", default=None, default_text="estimated, or --kv-tokens in the same layout"
    )
    prefill_router: Option[str | None] = option(text(), "Their router.", default=None, default_text="--router")


class WriteOption(Options):
    section = "Fleet"

    write: Option[str | None] = option(
        one_of(WRITES),
        "How tiers behind the top one are filled.",
        default=None,
        default_text="that of a given --engine; else write-back, or write-through where nodes share the tier",
    )


class ScheduleOptions(Options):
    section = "Fleet"

    nodes_by_hour: ListOption[int] = option(
        wholes(1, MOST_NODES), "In place of --nodes: those of each hour. The last number holds on.", default=()
    )
    prefill_nodes_by_hour: ListOption[int] = option(
        wholes(1, MOST_NODES), "The same in place of --prefill-nodes.", default=()
    )
    startup_s: Option[float] = option(
        DELAY, "How long a node is paid for before it serves.", alias="startup", default=0.0
    )


class SystemSettings(NodeOptions, RoutingOptions, PrefillOptions, ScheduleOptions, WriteOption, TtlOption):
    section = "Fleet"

    policy: PolicyOption = option(POLICY, "The policy of every tier. From Python, also a class.", default="lru")

    def check(self) -> None:
        super().check()
        for key, by_hour in SCHEDULES.items():
            nodes, counts = getattr(self, key), getattr(self, by_hour)
            if counts and key in self.given and nodes != max(counts):
                flag, other = self.declared[key].flag, self.declared[by_hour].flag
                raise MrcError(f"{flag} is {nodes:,}, while {other} goes up to {max(counts):,}. Give one of them.")


class SystemOption(Options):
    section = "Fleet"

    system: Option[str | None] = option(text("NAME|FILE"), "From `mrc list systems`, or a TOML file.", default=None)


class SchedulerOptions(Options):
    section = "Scheduler"

    chunk_tokens: Option[int] = option(whole(1, 2**31), "Prompt tokens per iteration.", default=8192)
    max_batch: Option[int | None] = option(
        COUNT, "Running requests per attention rank.", default=None, default_text="the engine's"
    )
    max_context: Option[int | None] = option(
        logged_whole(1, 2**31), "Refuse requests with more tokens of prompt and reply.", default=None
    )
    arrivals: Option[str | None] = option(
        one_of(ARRIVALS),
        "Which turns wait for the reply before them: none, those with a think time, or all.",
        default=None,
        default_text="think, or closed with --clients",
    )
    clients: Option[int | None] = option(
        whole(1, 10**9), "Run N conversations at once, each starting when another ends.", default=None
    )
    group_delay_s: Option[float] = option(
        DELAY,
        "Of the 64 oldest requests, serve cached prefixes first, until one has waited T.",
        alias="group_delay",
        default=0.0,
    )
    class_order: ListOption[str] = option(listed(), "Serve these classes first, in this order.", default=())
    prefetch_lead_s: Option[float] = option(
        DELAY, "Load a paused conversation into HBM T before it returns.", alias="prefetch_lead", default=0.0
    )
    timeout_s: Option[float] = option(
        DELAY, "Give up on a request that has no first token after T. 0 never does.", alias="timeout", default=0.0
    )
    retries: Option[int] = option(whole(0, 20), "Send it again up to N times.", default=0)
    backoff_s: Option[float] = option(DELAY, "The wait before the first retry.", alias="backoff", default=1.0)
    draft_tokens: Option[int] = option(whole(0, 64), "Speculative tokens per decode iteration.", default=0)
    draft_acceptance: Option[float] = option(share(), "The chance that a draft token is accepted.", default=0.7)
    step_compute_s: Option[float] = option(
        DELAY, "What a step of an object trace takes once its objects are there.", alias="step_compute", default=0.0
    )

    @property
    def arrival_rule(self) -> str:
        return self.arrivals or ("closed" if self.clients else "think")

    @property
    def tokens_per_iteration(self) -> float:
        """What a sequence gains in a decode iteration: one token, and each draft token up to the first rejected."""
        return sum(self.draft_acceptance**accepted for accepted in range(self.draft_tokens + 1))


class WorkloadOptions(ModelOptions, CatalogOption, CountingOptions, ForwardPassOptions, ReadingOptions):
    """All that it takes to make a trace ready to replay, the GPU aside."""


class ServiceOptions(SchedulerOptions, WorkloadOptions):
    section = "Fleet"

    budget: ListOption[str] = option(
        repeated("CLASS:LIMITS"), "Such as chat:nvme=0.5%,p99=2s,tpot_p99=50ms.", default=()
    )


class FleetOptions(SystemOption, SystemSettings, ServiceOptions):
    section = "Fleet"

    tier: ListOption[str] = option(
        repeated("NAME=SIZE"), "From `mrc list tiers`, such as dram=1TiB or nvme=4TiB,write=selective.", default=()
    )


class ArrivalOptions(Options):
    section = "Arrivals"

    untimed: Option[bool] = option(SWITCH, "Serve one request at a time, by the counting rules.", default=False)
    load_factor: Option[float] = option(number(0.001, 10_000), "Replay the arrivals X times as fast.", default=1.0)
