"""What `mrc compare` returns."""

from typing import TypedDict

from mrc.results import Result, Row, Table
from mrc.warnings import ResultWarning

MIX, SHARING, CACHE, UNEXPLAINED = "traffic-mix", "prompt-sharing", "cache", "prompts-or-cache"
REPLAYED, REPORTED = "hit_ratio", "reported_hit_ratio"


class Figures(TypedDict):
    requests: int | None
    input_tokens: int | None
    output_tokens: int | None
    #: Of the replay, or else the reported one.
    hit_ratio: float | None
    ceiling_hit_ratio: float | None
    reported_hit_ratio: float | None
    mean_input_tokens: float | None
    p99_input_tokens: float | None
    mean_output_tokens: float | None
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    usd: float | None
    usd_per_mtok: float | None
    usd_per_month: float | None


class SideSummary(Figures):
    name: str
    #: "log" or "counters".
    source: str
    duration_s: float | None
    hits_by_tier: dict[str, int] | None


class Split(TypedDict):
    """The parts add up to `change`. `unexplained` stands for the last two where a side shows no prompts."""

    of: str
    change: float
    mix: float | None
    sharing: float | None
    cache: float | None
    unexplained: float | None


class Finding(TypedDict):
    kind: str
    message: str
    remedy: str | None
    #: In the hit ratio. Below zero it fell.
    change: float
    tokens_lost: int | None
    usd: float | None
    since_s: float | None


class ComparisonResult(Result):
    before: SideSummary
    after: SideSummary
    #: The ratio that the findings and the costs go by.
    basis: str | None
    split: Table[Split]
    findings: Table[Finding]
    groups: Table[Row]
    max_drop: float | None
    passed: bool
    rules: Row
    assumptions: Row
    warnings: list[ResultWarning]
