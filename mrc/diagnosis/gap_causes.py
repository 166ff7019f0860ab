"""Which fault of a cache would report the hits that an engine did."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mrc.curves.lru import resident_blocks
from mrc.curves.runs import Runs, find_runs
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.trace import PrefixTrace
from mrc.trace.blocks import cut_into_blocks
from mrc.trace.entries import Entries
from mrc.trace.transform import common_tokens, isolate

OFF, RESTART, ROUTING, TTL, CAPACITY = "caching-off", "restart", "routing", "ttl", "capacity"
#: The share of the squared gap that a cause may leave unexplained.
_MOST_ERROR = 0.5
_NEXT_TO_NOTHING = 0.01
#: Causes fit alike if their errors are within this factor and this margin.
_ALIKE, _ALIKE_MARGIN = 1.3, 0.002
_GRID_POINTS, _GRID_ROUNDS, _ROWS_BEFORE_RESTART = 12, 4, 200
_NEAR_AN_END, _ALL_OR_NOTHING_SHARE = 0.2, 0.8


class Fit(NamedTuple):
    cause: str
    #: The share of the squared gap that it leaves.
    error: float
    #: The first row after a restart, a TTL in seconds, or a capacity in blocks.
    value: float = 0
    #: Whether it fits a cache on each logged node better than one for all.
    is_per_node: bool = False


class GapFitter:
    """Each fault is played on the reuses of `rows`. `got` and `expected` are theirs."""

    def __init__(
        self, workload: PrefixWorkload, node_runs: Runs | None, rows: Array, got: Array, expected: Array
    ) -> None:
        self._workload, self._rows, self._got, self._expected = workload, rows, got, expected
        self._weights = 1 / np.maximum(workload.steps.input_tokens[rows], 1)
        self._runs = self._own(workload.runs)
        self._node_runs = node_runs and self._own(node_runs)

    def fits(self, *, has_begun: bool) -> list[Fit]:
        """The best, and those that fit alike. Of those, the one that needs least luck comes first."""
        if self._got.sum() <= _NEXT_TO_NOTHING * self._expected.sum():
            return [Fit(OFF, self._error(np.zeros(len(self._rows))))]
        # No node hits what only another has seen. The other faults would include that on each node, so it goes first.
        found = [Fit(ROUTING, self._error(self._hits(self._node_runs)))] if self._node_runs else []
        if found and found[0].error <= _MOST_ERROR / 2:
            return found
        faults = [self._restart] * has_begun + [self._ttl] * (self._workload.time_us is not None) + [self._capacity]
        for fault in faults:
            per_node = [] if self._node_runs is None else [fault(self._node_runs)._replace(is_per_node=True)]
            found.append(min([fault(self._runs), *per_node], key=lambda fit: fit.error))
        least = min(fit.error for fit in found)
        if (scattered := self._scattered()) and scattered.error < least - _ALIKE_MARGIN:
            return [scattered]
        alike = [fit for fit in found if fit.error <= min(_MOST_ERROR, least * _ALIKE + _ALIKE_MARGIN)]
        return sorted(alike, key=_rank)

    def _own(self, runs: Runs) -> Runs:
        runs = runs.in_prompts(self._workload.blocks.lookup_blocks)
        return runs.where(np.isin(runs.step, self._rows))

    def _hits(self, runs: Runs, capacity_blocks: float = 2**60) -> Array:
        blocks = self._workload.blocks
        return blocks.hit_tokens(resident_blocks(runs, len(blocks), int(capacity_blocks)))[self._rows]

    def _error(self, hits: Array) -> float:
        """A fault comes on top of what the cache missed anyway."""
        left, gap = (
            np.square(self._got - each) @ self._weights for each in (np.minimum(hits, self._expected), self._expected)
        )
        return float(left / gap)

    def restart_at(self, row: int) -> Fit:
        return Fit(RESTART, self._error(self._after_restart(self._node_runs or self._runs, row)), row)

    def _after_restart(self, runs: Runs, row: float) -> Array:
        return self._hits(runs.where((runs.previous_step >= row) | (runs.step < row)))

    def _restart(self, runs: Runs) -> Fit:
        after = partial(self._after_restart, runs)
        first, last = self._rows[[0, len(self._rows) // 4]].tolist()
        error, row = self._search(after, max(1, first - _ROWS_BEFORE_RESTART), last + 1, np.linspace)
        return Fit(RESTART, error, np.ceil(row))

    def _scattered(self) -> Fit | None:
        """With no nodes logged: shared prefixes hit, and a conversation's own part by chance, whole or not at all."""
        workload, runs = self._workload, self._runs
        if self._node_runs is not None:
            return None
        conversations = workload.lineage.conversations
        shared = np.minimum(common_tokens(Entries.of(workload.trace), conversations)[self._rows], self._hits(runs))
        own = (self._expected - shared).clip(0)
        if not len(rows := np.flatnonzero(own > workload.blocks.block_tokens)):
            return None
        shares = ((self._got - shared)[rows] / own[rows]).clip(0, 1)
        is_whole, is_none = shares > 1 - _NEAR_AN_END, shares < _NEAR_AN_END
        if not is_whole.any() or np.mean(is_whole | is_none) < _ALL_OR_NOTHING_SHARE:
            return None
        return Fit(ROUTING, self._error(shared + own * np.average(shares, weights=own[rows])))

    def _ttl(self, runs: Runs) -> Fit:
        time_us = self._workload.time_us
        assert time_us is not None
        ages_s = (time_us[runs.step] - time_us[runs.previous_step]) / 1e6
        return Fit(TTL, *self._search(lambda ttl_s: self._hits(runs.where(ages_s < ttl_s)), 0.5, ages_s.max(initial=1)))

    def _capacity(self, runs: Runs) -> Fit:
        most = float((runs.distance + runs.length).max(initial=1))
        return Fit(CAPACITY, *self._search(lambda blocks: self._hits(runs, blocks), 1, most))

    def _search(
        self, hits_at: Callable[[float], Array], low: float, high: float, space: Callable[..., Array] = np.geomspace
    ) -> tuple[float, float]:
        """The least error, and the middle of the values that have it."""
        best = np.inf, low
        for _ in range(_GRID_ROUNDS):
            grid = space(low, high, _GRID_POINTS)
            errors = np.array([self._error(hits_at(value)) for value in grid])
            ties = np.flatnonzero(errors == errors.min())
            best = min(best, (float(errors.min()), float(grid[ties[len(ties) // 2]])), key=lambda pair: pair[0])
            low, high = grid[max(0, ties[0] - 1)], grid[min(ties[-1] + 1, _GRID_POINTS - 1)]
        return best


def runs_by_node(workload: PrefixWorkload) -> Runs | None:
    """With one node's requests after another's, a distance counts only the node's own blocks."""
    if not workload.trace.labels("node")[1][1:]:
        return None
    apart, order = isolate(workload.trace, "node"), np.argsort(workload.trace.labels("node")[0], kind="stable")
    assert isinstance(apart, PrefixTrace)
    runs = find_runs(cut_into_blocks(replace(apart, table=apart.table.take(order)), workload.blocks.block_tokens))
    return runs._replace(step=order[runs.step], previous_step=order[runs.previous_step])


def _rank(fit: Fit) -> tuple[bool, float]:
    """A TTL and a capacity have a value to choose freely, so they can mimic the others."""
    return fit.cause in (TTL, CAPACITY), fit.error
