"""`mrc analyze --nodes`: a router splits the trace, and each node's part is analyzed by the usual rules."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from mrc.fleet.loop.build import steps_by_node
from mrc.fleet.loop.params import LOOKING_INSIDE, FleetParams, LinkParams, TierParams
from mrc.fleet.loop.run import LRU, replay_fleet
from mrc.fleet.routing import choose_router
from mrc.jit import uncompiled
from mrc.jit.arrays import Array
from mrc.policies.setup import Setup
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.pricing.step_time import StepTime
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import Outcome
from mrc.replay.streams import open_stream
from mrc.trace.accesses import group_into_steps
from mrc.trace.blocks import cut_into_blocks


class SplitRunner(Runner):
    """A policy sees the whole trace's facts, as in a fleet: its conversations, numbers of steps and names of blocks."""

    def __init__(self, whole: Runner, router: str, nodes: int | None, *, partial_block: bool) -> None:
        super().__init__(whole.workload, whole.ttl_us, whole.seed, debug=whole.debug)
        # Neither depends on the routing.
        self._reuses, self._pools = whole._reuses, whole._pools
        self._partial_block = partial_block
        self.router, self.nodes, self._placement = choose_router(router, nodes, whole.workload)
        if self.router.name == "round-robin" or self.nodes == 1:
            self._placement = np.arange(len(whole.workload.steps)) % self.nodes
        self._looks_inside = self._placement is None and self.router.name in LOOKING_INSIDE
        # Other routers go by the requests alone, which differ only for an engine.
        self._by_engine: dict[bool, list[Array]] = {}
        self._parts: list[tuple[Array, Runner]] = []

    def prepare(self, cells: list[Cell], threads: int) -> int:
        for cell in cells:
            if not self.pool(cell.policy):
                self.workload_for([cell])
        if self._looks_inside:
            # Each cell then holds the caches of all nodes at once.
            return super().prepare(cells, 1)
        kinds = {cell.policy.is_engine: cell for cell in cells}
        self._by_engine = {is_engine: self._route(cell) for is_engine, cell in kinds.items()}
        self._parts = self._cut(self._by_engine[False]) if any(map(self._needs_no_facts, cells)) else []
        return super().prepare(cells, threads)

    def run(self, cell: Cell) -> Outcome:
        by_node = self._by_engine.get(cell.policy.is_engine) or self._route(cell)
        if pool := self.pool(cell.policy):
            return self.replay_pool(pool, cell, by_node)
        stream = open_stream(setup := self.setup(cell))
        if not self._needs_no_facts(cell):
            outcomes = [self.replay(cell.policy, replace(setup, served_steps=steps), stream) for steps in by_node]
            prefetched, unused = np.sum([(one.prefetched, one.prefetched_unused) for one in outcomes], 0).tolist()
            written = sum(outcome.written for outcome in outcomes)
            return Outcome(stream.hits, written, outcomes[0].stranded, None, prefetched, unused)
        written = 0
        for rows, part in self._parts or self._cut(by_node):
            outcome = part.run(cell)
            stream.hits[rows], written = outcome.hits, written + outcome.written
        return Outcome(stream.hits, written)

    def _is_one_pass(self, cell: Cell) -> bool:
        return super()._is_one_pass(cell) and self._needs_no_facts(cell)

    def _route(self, cell: Cell) -> list[Array]:
        """The steps of each node that has any to score. For `opt` and pools, a router looks into LRU caches."""
        placement = self._placement
        if placement is None:
            cell = cell._replace(policy=LRU) if self.pool(cell.policy) else cell
            policy = cell.policy if self._looks_inside and not cell.policy.needs_placement else LRU
            tier = TierParams(policy, cell.capacity, (0,), ttl_us=self.ttl_us, router_credit=1)
            # With one tier and no clock, no speed has any effect.
            link, timing = LinkParams(1, 1, 1), StepTime(token_s=1.0)
            fleet = FleetParams(
                self.nodes, (tier,), (link,), timing, self.router, in_bytes=cell.in_bytes, seed=self.seed
            )
            runner = self.for_part(self.workload_for([cell]) if policy is LRU else self.workload)
            with uncompiled() if self.debug else nullcontext():
                placement = replay_fleet(runner, fleet, timed=False).ranks
        by_node = steps_by_node(placement, self.nodes)
        return [by_node[node] for node in np.unique(placement[self.workload.first_scored :])]

    def _cut(self, by_node: list[Array]) -> list[tuple[Array, Runner]]:
        """Each node's rows, as a trace of their own."""
        parts = (self._part(self.workload, steps) for steps in by_node)
        return [(rows, self.for_part(part)) for rows, part in parts]

    def _part(self, workload: Workload, steps: Array) -> tuple[Array, Workload]:
        is_served = Setup(workload, 1, served_steps=steps).is_served()
        rows = np.flatnonzero(
            workload.steps.per_access(is_served) if isinstance(workload, ObjectWorkload) else is_served
        )
        time_us = None if workload.time_us is None else workload.time_us[is_served]
        first_scored, table = int(is_served[: workload.first_scored].sum()), workload.trace.table.take(rows)
        if isinstance(workload, PrefixWorkload):
            trace = replace(workload.trace, table=table)
            blocks = cut_into_blocks(trace, workload.steps.block_tokens, partial_block=self._partial_block)
            if workload.checkpoints:
                resumable = -(-self.reuse().seen_before[rows] // blocks.block_tokens)
                blocks = replace(blocks, lookup_blocks=resumable)
            return rows, PrefixWorkload(trace, blocks, time_us, first_scored, workload.cost_per_depth)
        if workload.steps.offsets is not None:
            # Two steps with one number must not merge where the steps between them went elsewhere.
            numbers = workload.steps.per_access(np.arange(len(is_served)))[rows]
            table = table.set_column(table.column_names.index("step"), "step", [numbers])
        elif workload.trace.has("step"):
            table = table.drop_columns("step")
        part = ObjectWorkload(*group_into_steps(replace(workload.trace, table=table)), time_us, first_scored)
        is_in_phase = None if workload.is_in_phase is None else workload.is_in_phase[is_served]
        return rows, replace(part, is_in_phase=is_in_phase)

    def _needs_no_facts(self, cell: Cell) -> bool:
        """LRU and `opt` go by the order of keys alone, and one pass over a node's rows gives them.

        Checkpoints are placed by the whole trace, so with those only the bound is left to one pass.
        """
        has_checkpoints = isinstance(self.workload, PrefixWorkload) and self.workload.checkpoints
        return cell.policy.is_bound or (cell.policy.is_plain_lru and not has_checkpoints)
