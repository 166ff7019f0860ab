"""What one pass over the trace says that no fleet can beat."""

from functools import cached_property

import numpy as np

from mrc.fleet.layout import Layout
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import PROVISIONED, Bill, NodeTime
from mrc.pricing.step_time import attention_pairs
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s

# Queues can hold back a little of the work until after the trace, and timing reorders a few writes.
_SLACK = 0.9


class Bounds:
    def __init__(self, runner: Runner) -> None:
        assert isinstance(runner.workload, PrefixWorkload)
        self._workload = runner.workload
        self._scored = slice(runner.workload.first_scored, None)
        self.duration_s = scored_duration_s(runner.workload) or 0.0
        self.ceiling = runner.reuse().seen_before[self._scored]
        self.inputs = runner.workload.steps.input_tokens[self._scored]
        self.blocks = int(runner.workload.steps.stored_blocks.sum())
        self.working_set_blocks = runner.workload.steps.key_count

    def least_nodes(self, layout: Layout) -> int:
        """Fewer could not do even the prefill that an unbounded cache leaves."""
        assert layout.work is not None
        return max(1, int(np.ceil(_SLACK * layout.work.prefill_s(self.ceiling) / (self.duration_s + 60))))

    def own_prefill_s(self, layout: Layout) -> np.ndarray:
        """Each request's time to its first token on an idle node that has all that was ever computed."""
        tokens = self.inputs.astype(float) - self.ceiling
        pairs = attention_pairs(self.ceiling, tokens)
        # A bound, so reading the weights is left out.
        return np.asarray(layout.design.timing.time_s(iterations=1, weight_reads=0, tokens=tokens, pairs=pairs))

    def least_usd(self, layout: Layout, factors: tuple[float, float]) -> float:
        """The GPUs and the rent, which wear and fees can only raise. `factors` scale the prices of the two."""
        time = NodeTime(provisioned_s=self.duration_s * layout.design.nodes)
        tiers = list(layout.rented_tiers().values())
        bill = Bill(layout.node, time, tiers, (), self.duration_s, rule=PROVISIONED, ownership=layout.system.ownership)
        return bill.usd_at(*factors)

    @cached_property
    def _new_blocks(self) -> tuple[int, int]:
        """Blocks first computed after the warm-up, and those of them that are used again."""
        runs, known = self._workload.runs, self._workload.lineage.known_blocks
        is_scored = runs.previous_step >= self._workload.first_scored
        again = np.clip(runs.depth + runs.length - known[runs.previous_step], 0, runs.length)[is_scored]
        return int((self._workload.steps.stored_blocks - known)[self._scored].sum()), int(again.sum())

    def wears_out(self, layout: Layout) -> bool:
        """Whether some drive takes more than its rating from new blocks alone."""
        new_blocks, used_again = self._new_blocks
        above_blocks = 0
        for placed in layout.placed:
            design, rating = layout.design.tiers[placed.numbers[-1]], placed.tier.rated_drive_writes_per_day
            if rating and design.choice and design.choice.is_plain_lru and design.selective_uses <= 2:
                least = (0 if design.ttl_us else new_blocks - above_blocks, new_blocks, used_again)[design.write]
                written_bytes = _SLACK * least * layout.design.block_bytes * design.bytes_factor
                if written_bytes > rating * placed.total_bytes * self.duration_s / 86400:
                    return True
            above_blocks += design.capacity * placed.instances
        return False
