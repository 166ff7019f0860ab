"""A fleet in the replay's own terms: counts, bytes and seconds, with no names from any catalog."""

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from mrc.catalog.entry import NotNegative, Share, Strict, Whole, WholeOrZero
from mrc.fleet.loop.schedule import Schedule
from mrc.jit import helper, struct
from mrc.jit.arrays import Array
from mrc.options.serving import SchedulerOptions
from mrc.policies.spec import PolicySpec
from mrc.pricing.step_time import StepTime, attention_pairs

# Declared here, so that pricing alone does not import Numba.
struct(StepTime)
helper(attention_pairs)

#: Microseconds are counted in 64 bits, with room to add a TTL.
LATEST_S = 2**62 / 1e6
#: A capacity that nothing reaches, with room to add another.
NO_LIMIT = 2**62
#: In the order of `mrc.options.serving.WRITES`.
WRITE_BACK, WRITE_THROUGH, SELECTIVE = range(3)
#: Why the top tier missed.
CAUSES = ("cold", "capacity", "expiry", "invalidation", "routing", "checkpoint")
COLD, CAPACITY, EXPIRY, INVALIDATION, ROUTING, CHECKPOINT = range(6)
ROUTERS = {
    "round-robin": "Each node in turn.",
    "random": "Any node, by lot.",
    "least-loaded": "The node with the fewest requests in flight.",
    "sticky": "The node of the conversation's first request, which went to the least loaded. Objects go by tenant.",
    "prefix-hash": "A hash of the first `hash_tokens` of the prompt.",
    "kv-aware": "Dynamo's: the fewest blocks to prefill, after credit for cached ones, plus distinct active blocks.",
    "cache-aware": "SGLang's: the first node to get the longest match in its history, unless short or load is uneven.",
    "llm-d": "llm-d's: the best weighted sum of the share of the prompt that is cached, a short queue and free KV.",
    "topology-aware": "The soonest first token, from the queue and the speed and backlog of the path to each block.",
    "recorded": "The node in the trace's `node` column.",
}
#: Those whose choice depends on what the caches hold.
LOOKING_INSIDE = ("kv-aware", "llm-d", "topology-aware")
#: What some nodes do.
SERVES, PREFILLS, DECODES = range(3)


@dataclass(frozen=True)
class LinkParams:
    read_bytes_per_s: float
    write_bytes_per_s: float
    #: Of the first transfer of a piece that does not follow the one before.
    random_bytes_per_s: float
    #: Pieces are rounded up to whole transfers.
    transfer_bytes: int = 1
    latency_s: float = 0
    #: How many ranks queue on one such link.
    sharing_ranks: int = 1
    #: While the link is busy, a read waits a further time drawn from each range: queue depth, coalescing, jitter.
    loaded_ranges_s: tuple[tuple[float, float], ...] = ((0, 0),) * 3


@dataclass(frozen=True)
class TierParams:
    #: None for a tier without a cache of its own: a complete store, or a view of other nodes.
    policy: PolicySpec | None
    #: Of one cache, in blocks or objects, or in bytes where the fleet counts those.
    capacity: int
    #: The links that it is reached over, its own first.
    route: tuple[int, ...]
    write: int = WRITE_BACK
    ttl_us: int | None = None
    sharing_ranks: int = 1
    #: The bytes stored and moved for each byte of an entry.
    bytes_factor: float = 1.0
    is_complete: bool = False
    #: It never evicts, so a step need not be cut to fit it.
    is_pinned: bool = False
    #: What `kv-aware` credits for a block here.
    router_credit: float = 0.0
    selective_uses: int = 2
    #: Each cache counts uses of so many of its latest blocks. With 0 the fleet counts them all.
    tracked_blocks: int = 0
    stores_replies: bool = True
    least_fetch_tokens: int = 0
    #: Once it is this full, it evicts that share of its blocks.
    evict_at: float = 1.0
    evict_share: float = 0.0


def _of(router: str, description: str) -> Meta:
    return Meta(description=description, extra={"router": router})


class RouterParams(Strict, frozen=True):
    name: str = "round-robin"
    hash_tokens: Annotated[Whole, _of("prefix-hash", "How much of the prompt is hashed.")] = 1024
    prefill_scale: Annotated[NotNegative, _of("kv-aware", "A block to prefill, against one in decode.")] = 1.0
    match_share: Annotated[Share, _of("cache-aware", "A match counts if it is more of the prompt than this.")] = 0.3
    load_gap: Annotated[WholeOrZero, _of("cache-aware", "Load is uneven if nodes differ by more requests.")] = 64
    load_ratio: Annotated[NotNegative, _of("cache-aware", "They must also differ by more than this factor.")] = 1.5
    history_tokens: Annotated[Whole, _of("cache-aware", "What it remembers for each node.")] = 2**24
    prefix: Annotated[NotNegative, _of("llm-d", "The weight of the prefix scorer.")] = 3.0
    queue: Annotated[NotNegative, _of("llm-d", "The weight of the queue scorer.")] = 2.0
    kv_use: Annotated[NotNegative, _of("llm-d", "The weight of the KV use scorer.")] = 2.0
    offload_credit: Annotated[Share, _of("llm-d", "What a block outside the GPUs counts.")] = 0.8
    estimate_tokens: Annotated[
        WholeOrZero, _of("llm-d", "If not 0, match so much of the prompt in its own history, and not in the caches.")
    ] = 0
    estimate_history_tokens: Annotated[Whole, _of("llm-d", "What it then remembers for each node.")] = 500_000


@dataclass(frozen=True)
class FleetParams:
    #: With a `schedule`, its starts of nodes.
    nodes: int
    tiers: tuple[TierParams, ...]
    links: tuple[LinkParams, ...]
    timing: StepTime
    router: RouterParams = field(default_factory=RouterParams)
    scheduling: SchedulerOptions = field(default_factory=SchedulerOptions)
    #: The first tiers, which together are the top one. Their hits move nothing.
    top_tiers: int = 1
    #: The first tiers, which are the GPU's memory: running requests pin their blocks there.
    gpu_tiers: int = 1
    in_bytes: bool = False
    #: Of a prefix trace.
    block_bytes: int = 0
    seed: int = 0
    #: Of each node. A rank has its own queue, KV and caches, and is what a router picks.
    attention_ranks: int = 1
    #: Whether prompt chunks share an iteration with decoding, and the share of replies that admission leaves room for.
    mixes_prefill: bool = True
    reply_reserve: float = 0.0
    role: int = SERVES
    #: Of nodes that only prefill: those that decode, which have only tiers in the GPU.
    decode: "FleetParams | None" = None
    #: Of nodes that only decode: each request's rank, for the `recorded` router.
    placement: Array | None = field(default=None, compare=False)
    #: Between those: the links on this side, and what crosses for each token.
    transfer_route: tuple[int, ...] = ()
    transfer_token_bytes: float = 0.0
    #: Whether decode nodes are sent only the KV that they lack.
    decode_reuses_prefix: bool = True
    #: None where all nodes run throughout.
    schedule: Schedule | None = None

    def at_load(self, load: float) -> "FleetParams":
        decode = self.decode and self.decode.at_load(load)
        return replace(self, schedule=self.schedule and self.schedule.at_load(load), decode=decode)

    @property
    def ranks(self) -> int:
        return self.nodes * self.attention_ranks

    @property
    def cache_counts(self) -> list[int]:
        """Per tier."""
        return [-(-self.ranks // tier.sharing_ranks) * bool(tier.policy) for tier in self.tiers]


def as_record(values: dict[str, Any]) -> Array:
    """The numbers and switches among `values`, as one record that compiled code reads by name. None stands as 0."""
    fields = [(name, 0 if value is None else value) for name, value in values.items()]
    numbers = {name: value for name, value in fields if isinstance(value, Real)}
    kinds = [(name, type(value)) for name, value in numbers.items()]
    return np.array([tuple(numbers.values())], np.dtype(kinds, align=True))
