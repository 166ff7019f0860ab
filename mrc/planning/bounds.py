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
        self.workload = workload = runner.workload
        self.duration_s = scored_duration_s(workload) or 0.0
        self.ceiling = runner.reuse().seen_before[workload.scored_steps]
        self.cold_tokens = workload.steps.input_tokens[workload.scored_steps] - self.ceiling
        self.blocks = int(workload.steps.stored_blocks.sum())
        self._least_durations_s: dict[object, float] = {}

    def least_nodes(self, layout: Layout) -> int:
        """Fewer could not do even the prefill that an unbounded cache leaves."""
        assert layout.work is not None
        return max(1, int(np.ceil(_SLACK * layout.work.prefill_s(self.ceiling) / (self.duration_s + 60))))

    def idle_ttft_s(self, layout: Layout) -> np.ndarray:
        """Each request's time to its first token on an idle node that has all that was ever computed."""
        tokens = self.cold_tokens.astype(float)
        pairs, timing = attention_pairs(self.ceiling, tokens), layout.params.timing
        return np.asarray(timing.rank_s(0, 1, tokens, pairs, 0, 0, tokens))

    def least_duration_s(self, layout: Layout) -> float:
        """Until the last reply would end if each request had a node to itself."""
        timing, options, scored = layout.params.timing, layout.system.scheduler, self.workload.scored_steps
        if (timing, options) not in self._least_durations_s:
            assert self.workload.time_us is not None
            replies = (self.workload.trace.numbers("output_tokens", np.int64)[scored] - 1).clip(0)
            token_s = timing.decode_s(self.workload.steps.input_tokens[scored], 1) / options.tokens_per_iteration
            # A request that times out may end at any time.
            alone_s = 0 if options.timeout_s else self.idle_ttft_s(layout) + replies * token_s
            sent_s = self.workload.time_us[scored] / 1e6
            self._least_durations_s[timing, options] = float((sent_s + alone_s).max() - sent_s[0])
        return self._least_durations_s[timing, options]

    def least_usd(self, layout: Layout, *factors: float) -> float:
        """The GPUs and the rent, which wear and fees can only raise. `factors` scale the prices of the two."""
        duration_s, tiers = self.least_duration_s(layout), list(layout.rented_tiers().values())
        time = NodeTime(provisioned_s=duration_s * layout.nodes)
        bill = Bill(layout.node, time, tiers, (), duration_s, rule=PROVISIONED, ownership=layout.system.ownership)
        return bill.usd_at(*factors)

    @cached_property
    def _new_blocks(self) -> tuple[int, int]:
        """Blocks first computed after the warm-up, and those of them that are used again."""
        runs, known = self.workload.runs, self.workload.lineage.known_blocks
        is_scored = runs.previous_step >= self.workload.first_scored
        again = np.clip(runs.depth + runs.length - known[runs.previous_step], 0, runs.length)[is_scored]
        return int(self.workload.new_keys[self.workload.scored_steps].sum()), int(again.sum())

    def wears_out(self, layout: Layout) -> bool:
        """Whether some drive takes more than its rating from new blocks alone."""
        new_blocks, used_again = self._new_blocks
        above_blocks = 0
        for tier in layout.tiers:
            params, rating = tier.params, tier.hardware.rated_drive_writes_per_day
            if rating and params.policy and params.policy.is_plain_lru and params.selective_uses <= 2:
                least = (0 if params.ttl_us else new_blocks - above_blocks, new_blocks, used_again)[params.write]
                written_bytes = _SLACK * least * layout.params.block_bytes * params.bytes_factor
                if written_bytes > rating * tier.total_bytes * self.duration_s / 86400:
                    return True
            above_blocks += params.capacity * tier.caches
        return False
