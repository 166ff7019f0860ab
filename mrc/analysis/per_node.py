"""`mrc analyze --nodes`: a router splits the trace, and each node's part is analyzed by the usual rules."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mrc.fleet.loop.params import LOOKING_INSIDE, FleetParams, LinkParams, TierParams
from mrc.fleet.loop.run import replay_fleet
from mrc.fleet.routing import choose_router
from mrc.jit.arrays import Array
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.pricing.step_time import StepTime
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import Outcome
from mrc.trace.accesses import group_into_steps
from mrc.trace.blocks import cut_into_blocks


class SplitRunner:
    def __init__(self, whole: Runner, router: str, nodes: int | None, *, partial_block: bool) -> None:
        self._whole, self._partial_block = whole, partial_block
        self.router, self.nodes, self._placement = choose_router(router, nodes, whole.workload)
        if self.router.name == "round-robin" or self.nodes == 1:
            self._placement = np.arange(len(whole.workload.steps)) % self.nodes

    def run_all(self, cells: list[Cell], threads: int | None = None) -> Iterator[Outcome]:
        """A router that looks into the caches is run for each cell. For `opt` it looks into LRU caches."""
        for cell in cells:
            self._whole.workload_for([cell])
        if self._placement is None and self.router.name in LOOKING_INSIDE:
            for cell in cells:
                yield from self._run([cell], self._route(cell), threads)
        else:
            yield from self._run(cells, self._route(cells[0]) if self._placement is None else self._placement, threads)

    def _route(self, cell: Cell) -> Array:
        choice = cell.choice if cell.choice.layers else PolicySpec.parse("lru")
        tier = TierParams(choice, cell.capacity, (0,), ttl_us=self._whole.ttl_us, router_credit=1)
        # With one tier and no clock, no speed has any effect.
        link, timing = LinkParams(1, 1, 1), StepTime(token_s=1.0)
        design = FleetParams(
            self.nodes, (tier,), (link,), timing, self.router, in_bytes=cell.in_bytes, seed=self._whole.seed
        )
        return replay_fleet(self._whole, design, timed=False).nodes

    def _run(self, cells: list[Cell], placement: Array, threads: int | None) -> Iterator[Outcome]:
        workload, parts = self._whole.workload, []
        for node in np.unique(placement[workload.first_scored :]):
            rows, part = self._part(workload, placement == node)
            parts.append((rows, list(self._whole.for_part(part).run_all(cells, threads))))
        for index in range(len(cells)):
            yield _joined([(rows, outcomes[index]) for rows, outcomes in parts], len(workload.trace))

    def _part(self, workload: Workload, is_own: Array) -> tuple[Array, Workload]:
        rows = np.flatnonzero(workload.steps.per_access(is_own) if isinstance(workload, ObjectWorkload) else is_own)
        time_us = None if workload.time_us is None else workload.time_us[is_own]
        first_scored, table = int(is_own[: workload.first_scored].sum()), workload.trace.table.take(rows)
        if isinstance(workload, PrefixWorkload):
            trace = replace(workload.trace, table=table)
            blocks = cut_into_blocks(trace, workload.steps.block_tokens, partial_block=self._partial_block)
            return rows, PrefixWorkload(trace, blocks, time_us, first_scored, workload.cost_per_depth)
        if workload.steps.offsets is not None:
            # Two steps with one number must not merge where the steps between them went elsewhere.
            numbers = workload.steps.per_access(np.arange(len(is_own)))[rows]
            table = table.set_column(table.column_names.index("step"), "step", [numbers])
        elif workload.trace.has("step"):
            table = table.drop_columns("step")
        part = ObjectWorkload(*group_into_steps(replace(workload.trace, table=table)), time_us, first_scored)
        return rows, part if workload.is_in_phase is None else replace(part, is_in_phase=workload.is_in_phase[is_own])


def _joined(parts: list[tuple[Array, Outcome]], row_count: int) -> Outcome:
    first = parts[0][1]
    hits = np.zeros(row_count, first.hits.dtype)
    stranded = None if first.stranded is None else np.zeros(row_count, np.int64)
    for rows, outcome in parts:
        hits[rows] = outcome.hits
        if stranded is not None and outcome.stranded is not None:
            stranded[rows] = outcome.stranded
    sums = {
        name: sum(getattr(outcome, name) or 0 for _, outcome in parts)
        for name in ("written", "prefetched", "prefetched_unused")
    }
    return Outcome(hits, sums["written"], stranded, None, sums["prefetched"], sums["prefetched_unused"])
