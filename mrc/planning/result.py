"""What `mrc plan` returns."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from mrc.analysis.simulation.result import FleetResult
from mrc.fleet.rows import BillRow, Prices, TierRow, Tokens
from mrc.planning.autoscaling import Autoscaling
from mrc.pricing.bill import Parts
from mrc.results import Row, Table


class FleetRow(TypedDict):
    nodes: int
    gpu: str
    gpus: int
    attention_dp: int
    expert_parallel: int
    kv_bits: float
    prefill_nodes: int
    prefill_gpus: int | None
    prefill_attention_dp: int | None
    total_gpus: int
    router: str
    tiers: list[TierRow]
    hit_ratio: float | None
    ttft_p50_s: float | None
    ttft_p99_s: float
    tpot_p50_s: float | None
    tpot_p99_s: float | None
    busiest_hour_ttft_p99_s: float | None
    busiest_hour_tpot_p99_s: float | None
    conversation_mean_s: float | None
    overloaded: bool
    usd: float | None
    usd_per_mtok: float | None
    usd_per_output_mtok: float | None
    usd_per_month: float | None
    prices: Prices
    tokens: Tokens
    cost_parts: Parts
    work_node_s: float


class PlannedFleet(FleetRow):
    meets_target: bool
    broken: list[str]
    simulate_args: list[str]


class Target(TypedDict):
    ttft_p99_s: float | None
    tpot_p99_s: float | None
    is_knee: bool


class Limit(TypedDict):
    """A target or a budget on latency, with the fleet's figure: the worse of the trace and its busiest hour."""

    measure: str
    percent: int
    class_name: str
    limit_s: float
    value_s: float


class Margin(TypedDict):
    """Of `recommended` over `best`."""

    confidence: float
    spare_nodes: int
    samples: int
    meeting_target: int
    #: It met the targets on every resampling.
    holds: bool
    #: The worst over the resamplings, with the spare nodes lost.
    ttft_p99_s: float
    tpot_p99_s: float | None
    #: If a search for it was cut short, how much less an untried fleet could cost. None if that search found none.
    gap_share: float | None
    usd_per_month: float
    share: float | None


class Comparison(TypedDict):
    """Of `recommended` with a fleet that meets the targets and that someone would run."""

    #: The field of the result that holds that fleet.
    against: Literal["baseline", "hbm_recommended", "hbm_kv_router"]
    #: Of a current fleet, the resamplings on which it meets the targets. None with --no-trust.
    other_meeting_target: int | None
    usd_per_month: float
    share: float | None
    purchase_usd: float | None
    payback_months: float | None


class SlowerCase(TypedDict):
    """`recommended` on GPUs that are as much slower as the model was wrong on measured fleets."""

    error: Literal["median", "p90"]
    slower_share: float
    ttft_p99_s: float
    tpot_p99_s: float | None
    meets_target: bool
    #: Of the same fleet at the size that then meets the targets. None if there is none, or with --no-trust.
    needed_gpus: int | None
    needed_usd_per_month: float | None


class Bottleneck(TypedDict):
    kind: str
    message: str
    floor_ttft_p99_s: float


class EngineSettings(TypedDict):
    engine: str
    commands: list[str]
    #: For each command, the servers that run it, such as 1-3,5.
    servers: list[str]
    lacks: list[str]
    notes: list[str]


class NextTib(TypedDict):
    tier: str
    hit_ratio_gain: float
    ttft_p99_s: float
    worth_usd_per_month: float
    wear_usd_per_month: float
    rent_usd_per_month: float
    #: Its worth, less rent and wear.
    net_usd_per_month: float
    break_even_usd_per_gb_month: float
    usd_per_gb_month: float | None


class PriceCase(TypedDict):
    case: str
    usd_per_mtok: float | None
    regret: float
    best_then: FleetRow


class StressCase(TypedDict):
    case: str
    nodes: int
    ttft_p99_s: float | None
    meets_target: bool
    prefill_nodes: NotRequired[int | None]
    tpot_p99_s: NotRequired[float | None]
    hit_ratio: NotRequired[float | None]
    usd_per_mtok: NotRequired[float | None]
    overloaded: NotRequired[bool]


class OtherGpu(StressCase):
    gpu: str
    plan: FleetRow


class Opportunity(StressCase):
    policy: str
    saving_usd_per_month: float


class PluginFleet(TypedDict):
    """Cheaper than `recommended`, and holding with its margin only under mrc's eviction plug-in for vLLM."""

    fleet: PlannedFleet
    #: Of the same hardware without the plug-in.
    lru_hit_ratio: float
    saving_usd_per_month: float
    settings: EngineSettings


class PlanResult(FleetResult):
    target: Target
    meets_target: bool
    binds: Bottleneck | None
    best: PlannedFleet
    #: None, like the margin, if no fleet meets the targets, or none does with the spare nodes lost.
    recommended: PlannedFleet | None
    margin: Margin | None
    comparison: Comparison | None
    # These are of the headline fleet: `recommended`, or else `best`.
    limits: Table[Limit]
    by_tenant: Table[BillRow]
    by_class: Table[BillRow]
    if_slower: Table[SlowerCase]
    autoscaling: Autoscaling | None
    baseline: PlannedFleet
    #: The cheapest HBM-only fleet behind a cache-aware router, and the same with the margin of `recommended`.
    hbm_kv_router: PlannedFleet | None
    hbm_recommended: PlannedFleet | None
    frontier: Table[PlannedFleet]
    saving: dict[str, float | None] | None
    settings: Table[EngineSettings]
    search: Row
    expected_error: Row
    # The sensitivity checks. They are empty with --no-trust, or if no fleet meets the target.
    next_tib: Table[NextTib]
    stress: Table[StressCase]
    prices: Table[PriceCase]
    other_gpus: Table[OtherGpu]
    resampled: Row | None
    opportunity: Opportunity | None
    plugin: PluginFleet | None


class PlanReport(PlanResult):
    """With what --html shows beside the plan: its simulation, the trace's curves, and why the baseline misses."""

    simulation: Row
    analysis: Row
    explorer: Row | None
    findings: Table[Mapping[str, Any]]
