"""The rows that describe one replay."""

from typing import NotRequired, TypedDict


class TierSize(TypedDict):
    name: str
    size: str | None
    capacity: int | None
    capacity_unit: str | None
    capacity_bytes: int | None
    instances: int
    policy: str | None
    write: str | None
    ttl_s: float | None


class TierRow(TierSize):
    hits: int
    hit_ratio: float | None
    #: Of one copy. The other bytes are as stored, with the `kv_copies` that tensor parallelism makes.
    hit_bytes: int | None
    kv_copies: float
    read_bytes: float | None
    written_bytes: float | None
    evictions: int
    expiries: int
    mean_matched_tokens: float | None
    drive_writes_per_day: float | None
    lifetime_years: float | None
    prefetch_read_bytes: int
    prefetched: int
    prefetched_unused: int
    steps_not_written: int


class LinkRow(TypedDict):
    name: str
    read_bytes: float
    written_bytes: float
    bytes_per_output_token: float | None
    mean_use: float | None
    peak_use: float | None
    joules: float


class NodeGroupRow(TypedDict):
    role: str
    nodes: int
    #: Of each node.
    gpus: int
    #: The share of time in iterations, however small their batch.
    busy_share: float
    stalled_share: float


class Bottleneck(TypedDict):
    """What is nearest to its limit, or else the limit that makes requests queue."""

    #: "prefill", "decode", "link", "max-batch", "kv-room" or "max-batch-and-kv-room".
    kind: str
    #: The greater of `gpu_use` and the `mean_use` of the busiest link.
    use: float
    #: The share of their time that computing takes in full batches. With two roles, of the nodes of `gpu_role`.
    gpu_use: float
    gpu_role: str | None
    busiest_link: str | None
    #: For the last three kinds, in a replay with that limit raised.
    raised_ttft_p99_s: float | None


class MissCount(TypedDict):
    name: NotRequired[str]
    count: int
    bytes: int | None


class Misses(MissCount):
    what: list[MissCount]
    path: list[MissCount]
    why: list[MissCount]


class GroupRow(TypedDict):
    steps: int
    hit_ratio: float | None
    p50_s: float | None
    p99_s: float | None


class ClassRow(GroupRow):
    name: str | None
    hits: int
    total: int
    tpot_p99_s: float | None


class WindowRow(GroupRow):
    start_s: float
    top_hit_ratio: float | None
    remote_fetches: int
    remote_bytes: int | None
    queue_depth: float | None


BudgetRow = TypedDict(
    "BudgetRow", {"class": str, "measure": str, "unit": str, "limit": float, "value": float | None, "met": bool}
)


class CostPart(TypedDict):
    part: str
    provisioned_usd: float | None
    elastic_usd: float | None


class Tokens(TypedDict):
    cached_input: int
    #: Not cached.
    input: int
    output: int


class Prices(TypedDict):
    """In dollars per million tokens."""

    cached_input: float | None
    input: float | None
    output: float | None


class BillRow(TypedDict):
    name: str | None
    requests: int
    cached_input_tokens: int
    #: Not cached.
    input_tokens: int
    output_tokens: int
    usd: float | None
    usd_per_month: float | None
    share: float | None
