"""What `mrc plan` returns."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from mrc.analysis.simulation.result import FleetResult
from mrc.fleet.rows import TierRow
from mrc.pricing.bill import Parts
from mrc.results import Row, Table


class FleetRow(TypedDict):
    nodes: int
    gpu: str
    gpus: int
    prefill_nodes: int
    prefill_gpus: int | None
    router: str
    tiers: list[TierRow]
    hit_ratio: float | None
    ttft_p50_s: float | None
    ttft_p99_s: float
    busiest_hour_ttft_p99_s: float | None
    conversation_mean_s: float | None
    overloaded: bool
    usd: float | None
    usd_per_mtok: float | None
    usd_per_output_mtok: float | None
    usd_per_month: float | None
    cost_parts: Parts
    work_node_s: float


class PlannedFleet(FleetRow):
    meets_target: bool
    broken: list[str]
    simulate_args: list[str]


class Target(TypedDict):
    ttft_p99_s: float | None
    is_knee: bool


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
    hit_ratio: NotRequired[float | None]
    usd_per_mtok: NotRequired[float | None]
    overloaded: NotRequired[bool]


class OtherGpu(StressCase):
    gpu: str
    plan: FleetRow


class Opportunity(StressCase):
    policy: str
    saving_usd_per_month: float


class PlanResult(FleetResult):
    target: Target
    meets_target: bool
    binds: Bottleneck | None
    best: PlannedFleet
    baseline: PlannedFleet
    hbm_kv_router: PlannedFleet | None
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


class PlanReport(PlanResult):
    """With what --html shows beside the plan: its simulation, the trace's curves, and why the baseline misses."""

    simulation: Row
    analysis: Row
    explorer: Row | None
    findings: Table[Mapping[str, Any]]
