"""What `mrc diagnose` returns."""

from typing import TypedDict

from mrc.analysis.simulation.result import FleetResult
from mrc.results import Row, Table

REPORTED_GAP = "reported-gap"


class Interval(TypedDict):
    #: Between checkpoints. 0 stands for none but the engine's own.
    interval_tokens: int
    chunk_tokens: int
    hit_ratio: float


class Evidence(TypedDict, total=False):
    """What some kinds of finding add."""

    is_upper_bound: bool
    depth_tokens: int
    span_tokens: int
    fan_out: int
    requests: int
    at_s: float | None
    text: Row | None
    link: str
    mean_use: float
    peak_use: float
    interval_tokens: int | None
    intervals: list[Interval]
    until_s: float | None
    #: None where all are concerned alike.
    nodes: list[str | None] | None
    models: list[str | None] | None
    tenants: list[str | None] | None
    cause: str | None
    causes_alike: list[str]
    ttl_s: float | None
    capacity_tokens: int | None


class Finding(Evidence):
    kind: str
    message: str
    remedy: str
    #: What the remedy gains, once those of `after` are followed.
    tokens_lost: int
    after: list[str]
    #: What the cause's absence would gain, where no remedy can reach that.
    oracle_tokens: int | None
    share: float | None
    usd: float | None
    usd_per_month: float | None
    since_s: float | None
    #: The replay with the remedy. None where it takes other prompts or labels.
    simulate_args: list[str] | None


class ColdMisses(TypedDict):
    tokens: int
    share: float | None
    usd: float | None
    usd_per_month: float | None


class CheckedCause(TypedDict):
    kind: str
    tokens_lost: int | None
    oracle_tokens: int | None
    raised: bool


class ReportedWindow(TypedDict):
    start_s: float
    reported_hit_ratio: float | None
    ceiling_hit_ratio: float | None


class DiagnosisResult(FleetResult):
    hit_ratio: float | None
    ceiling_hit_ratio: float | None
    #: With every remedy that could be replayed.
    mended_hit_ratio: float | None
    findings: Table[Finding]
    cold_misses: ColdMisses | None
    checked: Table[CheckedCause]
    locality: Row | None
    observed: dict[str, float | None] | None
    over_time: Table[ReportedWindow]
    #: Only with --html.
    explorer: Row | None
