"""What one pass over the trace says that no fleet can beat."""

from functools import cached_property

import numpy as np

from mrc.fleet.closed_loop import Waits
from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import SELECTIVE, WRITE_THROUGH
from mrc.fleet.overload import backlog_limit_s
from mrc.fleet.work import paid_nodes
from mrc.jit.arrays import Array
from mrc.options.serving import SchedulerOptions
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import PROVISIONED, Bill, NodeTime
from mrc.pricing.step_time import attention_pairs
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s

# Queues can hold back a little of the work until after the trace, and timing reorders a few writes.
_SLACK, _HELD_BACK_S = 0.9, 60


class Bounds:
    """For fleets with these scheduler `options`. Arrays are of the scored requests that are not refused."""

    def __init__(self, runner: Runner, options: SchedulerOptions) -> None:
        assert isinstance(runner.workload, PrefixWorkload)
        self.workload, self._options = runner.workload, options
        steps, outputs = self.workload.steps, self.workload.trace.numbers("output_tokens", np.int64)
        self._is_accepted = steps.input_tokens + outputs <= (options.max_context or np.inf)
        self._rows = rows = np.flatnonzero(self._is_accepted & (np.arange(len(steps)) >= self.workload.first_scored))
        self.duration_s = scored_duration_s(self.workload) or 0.0
        self.input_tokens, self._output_tokens = steps.input_tokens[rows], outputs[rows]
        self.ceiling = runner.reuse().seen_before[rows]
        self.cold_tokens = self.input_tokens - self.ceiling
        self.blocks = int(steps.stored_blocks.sum())
        self._least_durations_s: dict[object, float] = {}

    def least_nodes(self, layout: Layout) -> int:
        """Fewer could not do even the prefill that an unbounded cache leaves, while new work still comes."""
        waits = Waits.of(layout.params, self.workload)
        is_open, logged_s = waits.is_open[self._rows], waits.logged_s[self._rows]
        if layout.prefill or not is_open.any():
            return 1
        assert layout.work is not None
        span_s, is_due = logged_s[is_open].max() - logged_s[is_open].min(), logged_s <= logged_s[is_open].max()
        uncached_s = layout.work.prefill_s(np.zeros(len(is_open)), self.input_tokens) * layout.params.attention_ranks
        slowest_s = uncached_s / len(is_open) + layout.params.timing.decode_s(0, 1)
        if not is_open.all() and span_s <= backlog_limit_s(slowest_s):
            return 1
        work_s = layout.work.prefill_s(self.ceiling[is_due], self.input_tokens[is_due])
        return max(1, int(np.ceil(_SLACK * work_s / (logged_s[is_open].max() - logged_s[0] + _HELD_BACK_S))))

    def idle_ttft_s(self, layout: Layout) -> Array:
        """Each request's time to its first token on an idle node that has all that was ever computed."""
        tokens = self.cold_tokens.astype(float)
        pairs, timing = attention_pairs(self.ceiling, tokens), layout.params.timing
        return np.asarray(timing.rank_s(0, 1, tokens, pairs, 0, 0, tokens) + timing.request_s(self.input_tokens))

    def least_duration_s(self, layout: Layout) -> float:
        """From the first scored send until the last reply would end, if each request had a node to itself."""
        if (key := (layout.params.timing, layout.decode.params.timing)) not in self._least_durations_s:
            self._least_durations_s[key] = self._alone_duration_s(layout)
        return self._least_durations_s[key]

    def _alone_duration_s(self, layout: Layout) -> float:
        workload, options, scored = self.workload, self._options, self.workload.scored_steps
        waits, alone_s = Waits.of(layout.params, workload), np.zeros(len(workload.steps))
        # A request that times out may end at any time.
        if not options.timeout_s:
            token_s = layout.decode.params.timing.decode_s(self.input_tokens, 1) / options.tokens_per_iteration
            alone_s[self._rows] = self.idle_ttft_s(layout) + (self._output_tokens - 1).clip(0) * token_s
        ends_s = waits.earliest_ends_s(alone_s)
        if options.clients:
            spans_s = np.zeros(workload.clients_of.max() + 1)
            np.maximum.at(spans_s, workload.clients_of, ends_s)
            spans_s[workload.clients_of[: workload.first_scored]] = 0
            return float(max(spans_s.max(), spans_s.sum() / options.clients))
        # Turns that wait for the warm-up may be sent at any time, so the clock is sure to run only from an open one.
        starts_s = waits.logged_s[scored][waits.is_open[scored]]
        return float(ends_s[scored].max() - starts_s[0]) if len(starts_s) else 0.0

    def least_usd(self, layout: Layout, *factors: float, late_s: float = 0.0) -> float:
        """The GPUs and the rent, which wear and fees can only raise. `factors` scale the prices of the two."""
        duration_s, tiers = self.least_duration_s(layout) + late_s, list(layout.rented_tiers().values())
        time = NodeTime(provisioned_s=duration_s * paid_nodes(layout))
        bill = Bill(layout.node, time, tiers, (), duration_s, rule=PROVISIONED, ownership=layout.system.ownership)
        return bill.usd_at(*factors)

    @cached_property
    def _new_blocks(self) -> tuple[int, int, int]:
        """Blocks first computed after the warm-up, those of them in prompts, and those that are used again."""
        workload, rows = self.workload, self._rows
        runs, known = workload.runs, workload.lineage.known_blocks
        counts = np.isin(runs.previous_step, rows) & self._is_accepted[runs.step]
        again = np.clip(runs.depth + runs.length - known[runs.previous_step], 0, runs.length)[counts]
        in_prompts = (workload.blocks.lookup_blocks - known)[rows].clip(0)
        return int(workload.new_keys[rows].sum()), int(in_prompts.sum()), int(again.sum())

    def wears_out(self, layout: Layout) -> bool:
        """Whether some drive takes more than its rating from new blocks alone. Clients set a pace of their own."""
        if self._options.clients:
            return False
        (new_blocks, in_prompts, used_again), above_blocks = self._new_blocks, 0
        for tier in layout.tiers:
            params, rating = tier.params, tier.hardware.rated_drive_writes_per_day
            if rating and params.policy and params.policy.is_plain_lru and params.selective_uses <= 2:
                has_replies = params.stores_replies and not layout.prefill
                least = new_blocks if has_replies else in_prompts
                if params.write == SELECTIVE:
                    # A tier that counts uses of only its latest blocks may have forgotten the first.
                    least = used_again * (has_replies and not params.tracked_blocks)
                elif params.write != WRITE_THROUGH:
                    least = 0 if params.ttl_us else least - above_blocks
                written_bytes = _SLACK * least * layout.params.block_bytes * params.bytes_factor
                if written_bytes > rating * tier.total_bytes * self.duration_s / 86400:
                    return True
            above_blocks += params.capacity * tier.caches
        return False
