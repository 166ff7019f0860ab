"""Cells with a system: a replay by `simulate`, with the cell's size and policy in the top tier."""

import copy

from msgspec.structs import replace

from mrc.analysis.simulation.describe import describe_run, rules_of
from mrc.catalog.system import System
from mrc.fleet.latency import describe_latency
from mrc.fleet.layout import Layout
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.options.serving import ArrivalOptions, FleetOptions
from mrc.policies.spec import OPT, PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.node import Node
from mrc.replay.runner import Cell
from mrc.results import Result, Row, ratio
from mrc.trace import Trace

_AS_SIMULATED = (
    *("miss_bytes_per_token", "effective_latency_ns", "overloaded", "budgets_met"),
    *("refused_requests", "preempted_requests", "output_tokens_per_s"),
    *("usd", "usd_per_mtok", "usd_per_output_mtok", "usd_per_month", "elastic_usd", "elastic_usd_per_mtok"),
)


class FleetCellOptions(ArrivalOptions, FleetOptions):
    pass


def choose_system(name_or_path: str, options: FleetCellOptions) -> System:
    """The system as the options change it. It stands for itself, whichever file it came from."""
    setup = FleetSetup(options.changed(system=name_or_path))
    Node.choose(setup.catalog, setup.system)
    return setup.system


class FleetCells:
    def __init__(self, trace: Trace, options: FleetCellOptions, system: System | None) -> None:
        self._simulator, self._load = FleetSetup(options, system).prepare(trace), options.load_factor
        self._is_timed = self._simulator.is_timed(untimed=options.untimed)

    def measure(self, policy: str, size: str, seed: int) -> Row:
        simulator, setup = self._simulator, self._simulator.setup
        top = replace(setup.system.tiers[0], capacity=size, policy="lru" if policy == OPT else policy)
        # The copy shares the reuse distances, which no seed changes.
        runner = copy.copy(simulator.runner)
        runner.seed = seed
        layout = simulator.lay_out(setup.system.changed(tiers=(top, *setup.system.tiers[1:])), runner)
        if policy == OPT:
            row, warnings = _bound(layout), [*simulator.warnings, *layout.warnings]
        else:
            run = SimulationRun(layout, timed=self._is_timed, load=self._load)
            result = describe_run(simulator, run, tipping=False, queueing=False, warnings=simulator.warnings)
            row, warnings = _row(run, result), result.warnings
        rules = rules_of(simulator, layout, timed=self._is_timed)
        assumptions = layout.describe() | {"load_factor": self._load}
        assumptions |= simulator.loop.describe() if simulator.loop else {}
        return {"row": row, "rules": rules, "assumptions": assumptions, "warnings": warnings, "no_cache_usd": None}


def _counts(layout: Layout, hits: int, total: int) -> Row:
    capacity = layout.tiers[0].capacity
    assert capacity is not None
    return capacity.with_hits(hits, total) | {"nodes": layout.nodes}


def _bound(layout: Layout) -> Row:
    """One cache as large as all the top tiers, their pinned parts included, can do whatever they can."""
    top, workload, scored = layout.tiers[0], layout.runner.workload, layout.runner.workload.scored_rows
    capacity = min(2**61, top.caches * sum(layout.params.tiers[number].capacity for number in top.parts))
    hits = layout.runner.run(Cell(PolicySpec.parse(OPT), capacity, layout.params.in_bytes)).hits[scored]
    total = workload.steps.input_tokens[scored].sum() if isinstance(workload, PrefixWorkload) else len(hits)
    return _counts(layout, int(hits.sum()), int(total))


def _row(run: SimulationRun, result: Result) -> Row:
    tiers, top = result["tiers"], result["tiers"][0]
    row = _counts(run.layout, top["hits"], run.total) | {field: top[field] for field in ("read_bytes", "written_bytes")}
    row |= {"system_hits": run.hits, "system_hit_ratio": ratio(run.hits, run.total)}
    row |= {f"tier_{tier['name']}_hit_ratio": tier["hit_ratio"] for tier in tiers}
    row["prefetched_bytes"] = sum(tier["prefetch_read_bytes"] for tier in tiers) if run.has_bytes else None
    row["prefetch_unused_share"] = ratio(top["prefetched_unused"], top["prefetched"])
    return row | describe_latency(run) | {field: result[field] for field in _AS_SIMULATED}
