"""Cells with a system: a replay of the fleet, with the cell's size and policy in its top tier."""

from msgspec.structs import replace

from mrc.analysis.simulation.result import run_warnings
from mrc.batch.cache_cells import with_seed
from mrc.batch.options import FleetCellOptions
from mrc.catalog.system import System
from mrc.fleet import latency as service
from mrc.fleet import layout as layouts
from mrc.fleet import traffic as paths
from mrc.fleet.costs import Ledger
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun, can_be_timed
from mrc.policies.spec import OPT, PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.latency import effective_latency
from mrc.pricing.node import Node
from mrc.replay.runner import Cell, Runner
from mrc.results import Row, ratio
from mrc.trace import Trace

_MONEY = ("usd", "usd_per_mtok", "usd_per_output_mtok", "usd_per_month", "elastic_usd", "elastic_usd_per_mtok")


def choose_system(given: str, options: FleetCellOptions) -> tuple[FleetCellOptions, System]:
    """The system as the options change it. It stands for itself, whichever file it came from."""
    chosen = FleetSetup(options.changed(system=given))
    Node.choose(chosen.catalog, chosen.system)
    return options, chosen.system


class FleetBench:
    def __init__(self, trace: Trace, options: FleetCellOptions, system: System | None) -> None:
        self._given, self._load = FleetSetup(options, system), options.load_factor
        self._runner, self._warnings = self._given.prepare(trace)
        self._is_timed = can_be_timed(self._runner.workload) and not options.untimed

    def measure(self, policy: str, size: str, seed: int) -> Row:
        given, (top, *others) = self._given, self._given.system.levels
        top = replace(top, capacity=size, policy="lru" if policy == OPT else policy)
        system, runner = given.system.changed(levels=(top, *others)), with_seed(self._runner, seed)
        layout = given.lay_out(system, runner)
        service.check_budgets(layout, timed=self._is_timed)
        warnings = [*self._warnings, *layout.warnings]
        if policy == OPT:
            row = _bound(runner, layout)
        else:
            trial = SimulationRun(runner, layout, timed=self._is_timed, load=self._load)
            tiers = paths.describe_tiers(trial)
            row = _row(trial, tiers)
            warnings = [text for text in warnings if not (trial.duration_s and "duration is unknown" in text)]
            warnings += run_warnings(trial, tiers, [])
        rules = given.rules.describe(runner.workload) | {"timed": self._is_timed, "ttl_s": system.ttl_s}
        assumptions = layouts.describe(layout) | {"load_factor": self._load}
        assumptions |= given.loop.describe() if given.loop else {}
        return {"row": row, "rules": rules, "assumptions": assumptions, "warnings": warnings, "no_cache_usd": None}


def _counts(layout: layouts.Layout, hits: int, total: int) -> Row:
    capacity = layout.placed[0].capacity
    assert capacity is not None
    return capacity.with_hits(hits, total) | {"nodes": layout.design.nodes}


def _bound(runner: Runner, layout: layouts.Layout) -> Row:
    """One cache as large as all the top tiers, their pinned parts included, can do whatever they can."""
    top, workload = layout.placed[0], runner.workload
    capacity = min(2**61, top.instances * sum(layout.design.tiers[number].capacity for number in top.numbers))
    scored = workload.scored_rows
    hits = runner.run(Cell(PolicySpec.parse(OPT), capacity, layout.design.in_bytes)).hits[scored]
    total = workload.steps.input_tokens[scored].sum() if isinstance(workload, PrefixWorkload) else len(hits)
    return _counts(layout, int(hits.sum()), int(total))


def _row(trial: SimulationRun, tiers: list[Row]) -> Row:
    layout, top, money = trial.layout, tiers[0], Ledger(trial).describe()
    shares = [ratio(tier["hits"], trial.hits) or 0.0 for tier in tiers]
    latency_ns = effective_latency([own.tier for own in layout.placed], shares)["effective_latency_ns"]
    prefetched_bytes = sum(tier["prefetch_read_bytes"] for tier in tiers) if trial.has_bytes else None
    return (
        _counts(layout, top["hits"], trial.total)
        | {
            "miss_bytes_per_token": paths.miss_bytes_per_token(trial),
            "read_bytes": top["read_bytes"],
            "written_bytes": top["written_bytes"],
            "system_hits": trial.hits,
            "system_hit_ratio": ratio(trial.hits, trial.total),
        }
        | {f"tier_{tier['name']}_hit_ratio": tier["hit_ratio"] for tier in tiers}
        | {
            "effective_latency_ns": latency_ns if trial.hits else None,
            "prefetched_bytes": prefetched_bytes,
            "prefetch_unused_share": ratio(top["prefetched_unused"], top["prefetched"]),
            "overloaded": trial.is_overloaded,
            "budgets_met": all(row["met"] for row in service.judge_budgets(trial)),
        }
        | service.describe_latency(trial)
        | {field: money[field] for field in _MONEY}
    )
