"""Each node's clock. Its ranks iterate in lockstep, and like iterations of decoding are summed as one stretch."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.params import PREFILLS, FleetParams
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.pricing.step_time import StepTime

#: A stretch is `planned_iterations` iterations, each `growth_s` longer than the one before. A node is stalled while it
#: has work, but waits for a fetch. The totals leave out the time before `scored_from_s`.
NODE = record(
    i8="is_prefill planned_iterations is_waiting",
    f8="stretch_start_s iteration_s growth_s stretch_stall_s busy_s stalled_s iterations",
)


@struct(inlined=False)
class Iterations(NamedTuple):
    nodes: Array
    #: The scheduler's.
    ranks: Array
    attention_ranks: int
    tokens_per_iteration: float
    timing: StepTime

    @classmethod
    def of(cls, params: FleetParams, ranks: Array) -> Self:
        nodes = np.zeros(params.nodes, NODE)
        nodes["is_prefill"] = params.role == PREFILLS
        return cls(nodes, ranks, params.attention_ranks, float(params.scheduling.tokens_per_iteration), params.timing)

    def plan(self, node: int, now_s: float) -> float:
        """Start on the batches that the node's ranks have formed. Returns when it is next due."""
        clock, first_rank = self.nodes[node], node * self.attention_ranks
        decoding = chunk_tokens = 0.0
        iterations, fetched_s, joins_s = 2**31, now_s, np.inf
        for rank in range(first_rank, first_rank + self.attention_ranks):
            batch = self.ranks[rank]
            decoding, chunk_tokens = decoding + batch["batch_decoding"], chunk_tokens + batch["chunk_tokens"]
            iterations, joins_s = min(iterations, batch["most_iterations"]), min(joins_s, batch["joins_s"])
            fetched_s = max(fetched_s, batch["fetched_s"])
        clock["stretch_start_s"], clock["stretch_stall_s"], clock["growth_s"] = now_s, 0.0, 0.0
        clock["planned_iterations"], clock["is_waiting"] = 0, joins_s < np.inf
        if decoding + chunk_tokens == 0:
            return joins_s
        first_s = self._iteration_s(first_rank, 0, decoding, chunk_tokens)
        # Windows fill up and other ranks become the slowest, so a stretch is cut until its times lie on one line.
        while iterations > 1:
            growth_s = (self._iteration_s(first_rank, iterations - 1, decoding, chunk_tokens) - first_s) / (
                iterations - 1
            )
            middle_s = self._iteration_s(first_rank, iterations // 2, decoding, chunk_tokens)
            if not abs(first_s + iterations // 2 * growth_s - middle_s) > 1e-12 * first_s:
                clock["growth_s"] = growth_s
                break
            iterations //= 2
        clock["iteration_s"], clock["planned_iterations"] = max(first_s, fetched_s - now_s), iterations
        clock["stretch_stall_s"] = clock["iteration_s"] - first_s
        return self.interrupt(node, joins_s)

    def _iteration_s(self, first_rank: int, later: int, decoding: float, chunk_tokens: float) -> float:
        """Of the iteration so many after the first."""
        longest_s = 0.0
        for rank in range(first_rank, first_rank + self.attention_ranks):
            batch = self.ranks[rank]
            own, prefilling, tokens = batch["batch_decoding"], batch["prefilling"], batch["chunk_tokens"]
            context_tokens = batch["context_tokens"] + later * own * self.tokens_per_iteration
            rank_s = self.timing.rank_s(own, prefilling, tokens, batch["pairs"], context_tokens, decoding, chunk_tokens)
            longest_s = max(longest_s, rank_s)
        return longest_s

    def started(self, node: int, at_s: float) -> int:
        """How many iterations of the stretch it takes to reach `at_s`."""
        low, high = 1, as_int(self.nodes[node]["planned_iterations"])
        while low < high and at_s < np.inf:
            middle = (low + high) // 2
            if self._end_s(node, middle) >= at_s:
                high = middle
            else:
                low = middle + 1
        return high

    def grown_tokens(self, rank: int, now_s: float) -> float:
        """What the rank has decoded in the stretch under way, which is booked only when that ends."""
        made = max(0, self.started(rank // self.attention_ranks, now_s) - 1)
        return float(made * self.ranks[rank]["batch_decoding"] * self.tokens_per_iteration)

    def interrupt(self, node: int, at_s: float) -> float:
        """End the stretch with the first iteration that ends at or after `at_s`. Returns when that is."""
        self.nodes[node]["planned_iterations"] = iterations = self.started(node, at_s)
        return self._end_s(node, iterations) if iterations else at_s

    def _end_s(self, node: int, iterations: int) -> float:
        clock = self.nodes[node]
        growth_s = clock["growth_s"] * (iterations * (iterations - 1) // 2)
        return float(clock["stretch_start_s"] + iterations * clock["iteration_s"] + growth_s)

    def close(self, node: int, scored_from_s: float, now_s: float) -> int:
        """Book the time since the node was last due, and return the iterations that it made."""
        clock, iterations = self.nodes[node], as_int(self.nodes[node]["planned_iterations"])
        elapsed_s = max(0.0, now_s - max(clock["stretch_start_s"], scored_from_s))
        stalled_s = min(clock["stretch_stall_s"], elapsed_s) if iterations else elapsed_s * clock["is_waiting"]
        clock["stalled_s"] += stalled_s
        clock["busy_s"] += elapsed_s - stalled_s if iterations else 0.0
        clock["iterations"] += iterations * (elapsed_s > 0)
        clock["planned_iterations"] = 0
        return iterations
