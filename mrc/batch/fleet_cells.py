"""Cells with a system: a replay of the fleet, with the cell's size and policy in its top tier."""

from msgspec.structs import replace

from mrc.analysis.simulation.describe import run_warnings
from mrc.batch.cache_cells import with_seed
from mrc.batch.options import FleetCellOptions
from mrc.catalog.system import System
from mrc.fleet.costs import Ledger
from mrc.fleet.latency import check_budgets, describe_budgets, describe_latency
from mrc.fleet.layout import Layout
from mrc.fleet.rows import TierRow
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun, can_be_timed
from mrc.fleet.traffic import describe_tiers, miss_bytes_per_token
from mrc.policies.spec import OPT, PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.latency import effective_latency
from mrc.pricing.node import Node
from mrc.replay.runner import Cell, Runner
from mrc.results import Row, ratio
from mrc.trace import Trace


def choose_system(given: str, options: FleetCellOptions) -> tuple[FleetCellOptions, System]:
    """The system as the options change it. It stands for itself, whichever file it came from."""
    chosen = FleetSetup(options.changed(system=given))
    Node.choose(chosen.catalog, chosen.system)
    return options, chosen.system


class FleetBench:
    def __init__(self, trace: Trace, options: FleetCellOptions, system: System | None) -> None:
        self._simulator, self._load = FleetSetup(options, system).prepare(trace), options.load_factor
        self._is_timed = can_be_timed(self._simulator.workload) and not options.untimed

    def measure(self, policy: str, size: str, seed: int) -> Row:
        simulator, setup = self._simulator, self._simulator.setup
        top, *others = setup.system.tiers
        top = replace(top, capacity=size, policy="lru" if policy == OPT else policy)
        system, runner = setup.system.changed(tiers=(top, *others)), with_seed(simulator.runner, seed)
        layout = simulator.lay_out(system, runner)
        check_budgets(system, timed=self._is_timed)
        warnings = [*simulator.warnings, *layout.warnings]
        if policy == OPT:
            row = _bound(runner, layout)
        else:
            run = SimulationRun(layout, timed=self._is_timed, load=self._load)
            tiers = describe_tiers(run)
            row = _row(run, tiers)
            warnings = run_warnings(run, tiers, [], simulator.warnings)
        rules = setup.rules.describe(runner.workload) | {"timed": self._is_timed, "ttl_s": system.ttl_s}
        assumptions = layout.describe() | {"load_factor": self._load}
        assumptions |= simulator.loop.describe() if simulator.loop else {}
        return {"row": row, "rules": rules, "assumptions": assumptions, "warnings": warnings, "no_cache_usd": None}


def _counts(layout: Layout, hits: int, total: int) -> Row:
    capacity = layout.tiers[0].capacity
    assert capacity is not None
    return capacity.with_hits(hits, total) | {"nodes": layout.params.nodes}


def _bound(runner: Runner, layout: Layout) -> Row:
    """One cache as large as all the top tiers, their pinned parts included, can do whatever they can."""
    top, workload = layout.tiers[0], runner.workload
    capacity = min(2**61, top.instances * sum(layout.params.tiers[number].capacity for number in top.parts))
    scored = workload.scored_rows
    hits = runner.run(Cell(PolicySpec.parse(OPT), capacity, layout.params.in_bytes)).hits[scored]
    total = workload.steps.input_tokens[scored].sum() if isinstance(workload, PrefixWorkload) else len(hits)
    return _counts(layout, int(hits.sum()), int(total))


def _row(run: SimulationRun, tiers: list[TierRow]) -> Row:
    layout, top, money = run.layout, tiers[0], Ledger(run).totals()
    shares = [ratio(tier["hits"], run.hits) or 0.0 for tier in tiers]
    latency_ns = effective_latency([tier.hardware for tier in layout.tiers], shares)["effective_latency_ns"]
    prefetched_bytes = sum(tier["prefetch_read_bytes"] for tier in tiers) if run.has_bytes else None
    return (
        _counts(layout, top["hits"], run.total)
        | {
            "miss_bytes_per_token": miss_bytes_per_token(run),
            "read_bytes": top["read_bytes"],
            "written_bytes": top["written_bytes"],
            "system_hits": run.hits,
            "system_hit_ratio": ratio(run.hits, run.total),
        }
        | {f"tier_{tier['name']}_hit_ratio": tier["hit_ratio"] for tier in tiers}
        | {
            "effective_latency_ns": latency_ns if run.hits else None,
            "prefetched_bytes": prefetched_bytes,
            "prefetch_unused_share": ratio(top["prefetched_unused"], top["prefetched"]),
            "overloaded": run.is_overloaded,
            "budgets_met": all(row["met"] for row in describe_budgets(run)),
        }
        | describe_latency(run)
        | money
    )
