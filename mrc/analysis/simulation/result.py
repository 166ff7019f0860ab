"""What `mrc simulate` returns."""

from typing import TypedDict

from mrc.fleet.rows import (
    BillRow,
    Bottleneck,
    BudgetRow,
    ClassRow,
    CostPart,
    LinkRow,
    Misses,
    NodeGroupRow,
    Prices,
    TierRow,
    Tokens,
    WindowRow,
)
from mrc.results import LargeTable, Result, Row, Table
from mrc.warnings import ResultWarning


class HitRatioRow(TypedDict):
    hit_ratio: float
    output_tokens_per_node_s: float | None
    stalled_share: float | None


class ContextRow(TypedDict):
    context_tokens: int
    prefill_share: float
    cold_prefill_share: float


class GapCause(TypedDict):
    cause: str
    message: str
    hit_ratio: float
    share_of_gap: float


class ObservedGap(TypedDict):
    hit_ratio: float
    gap: float
    ceiling_hit_ratio: float | None
    causes: list[GapCause]


class CalibrationError(TypedDict):
    """Over the held-out requests. A mean's error has a sign; a median is that of single requests' errors."""

    measure: str
    requests: int
    logged_mean_s: float
    default_mean_error: float
    held_out_mean_error: float
    default_median_error: float
    held_out_median_error: float


class Calibration(TypedDict):
    engine: str
    fitted_requests: int
    held_out_requests: int
    constants: dict[str, float]
    defaults: dict[str, float]
    errors: list[CalibrationError]
    output: str | None


class FleetResult(Result):
    """What the results of `simulate`, `diagnose` and `plan` start with."""

    trace: Row
    rules: Row
    assumptions: Row
    warnings: list[ResultWarning]


class SimulationResult(FleetResult):
    nodes: int
    hits: int
    total: int
    hit_ratio: float | None
    unserved: int
    refused_requests: int
    preempted_requests: int
    preemptions: int
    recomputed_node_s: float
    quicker_to_recompute: int
    tiers: Table[TierRow]
    links: Table[LinkRow]
    node_groups: Table[NodeGroupRow]
    misses: Misses
    miss_bytes_per_token: float | None
    duration_s: float | None
    overloaded: bool
    #: None without a duration.
    bottleneck: Bottleneck | None
    tipping_load: float | None
    misses_added_by_queueing: dict[str, int] | None
    ttft_mean_s: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    tpot_mean_s: float | None
    tpot_p50_s: float | None
    tpot_p90_s: float | None
    tpot_p99_s: float | None
    e2e_mean_s: float | None
    e2e_p50_s: float | None
    e2e_p90_s: float | None
    e2e_p99_s: float | None
    conversation_mean_s: float | None
    conversation_p50_s: float | None
    conversation_p90_s: float | None
    conversation_p99_s: float | None
    token_p50_s: float | None
    token_p90_s: float | None
    token_p99_s: float | None
    step_mean_s: float | None
    step_p50_s: float | None
    step_p90_s: float | None
    step_p99_s: float | None
    output_tokens_per_s: float | None
    expected_error: Row
    effective_latency_ns: float | None
    loaded_latency_ns: dict[str, float] | None
    latency_parts: Table[Row]
    usd: float | None
    usd_per_mtok: float | None
    usd_per_output_mtok: float | None
    usd_per_month: float | None
    elastic_usd: float | None
    elastic_usd_per_mtok: float | None
    gpu_hours: float | None
    cost_parts: Table[CostPart]
    prices: Prices
    tokens: Tokens
    by_tenant: Table[BillRow]
    by_class: Table[BillRow]
    #: Each has the keys of its accounting rule, and what that rule counts.
    accounts: Table[Row]
    node_time_s: dict[str, float | None]
    throughput: dict[str, float | None]
    classes: Table[ClassRow]
    budgets: Table[BudgetRow]
    budgets_met: bool
    over_time: Table[WindowRow]
    by_hit_ratio: Table[HitRatioRow]
    by_context: Table[ContextRow]
    observed: ObservedGap | None
    #: Only with --calibrate.
    calibration: Calibration | None
    #: Only with --html.
    explorer: Row | None
    #: What --requests-out writes. None for a trace of objects.
    requests: LargeTable
