"""What one pass over the trace says that no fleet can beat."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrc.catalog.system import System
from mrc.fleet.closed_loop import Waits
from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import SELECTIVE, WRITE_THROUGH, FleetParams
from mrc.fleet.loop.schedule import HOUR_S
from mrc.fleet.overload import backlog_limit_s
from mrc.fleet.work import Served
from mrc.jit.arrays import Array
from mrc.planning.targets import TPOT, TTFT, Latencies, Percentile, limits_of
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.step_time import StepTime, attention_pairs
from mrc.replay.runner import Runner
from mrc.replay.scoring import scored_duration_s
from mrc.trace.entries import Entries
from mrc.trace.transform import common_tokens

#: Timing reorders a few hits and writes, and a few requests may time out.
_SLACK = 0.9
#: The largest fleet that is tried could do twice the work of the busiest minute without any cache.
_PEAK_S, _PEAK_FACTOR, _LEAST_MOST_NODES = 60, 2, 32


class Idle(NamedTuple):
    """Were each request to have a node to itself, with all that was ever computed."""

    ttfts_s: Array
    tpots_s: Array
    floors_s: Latencies
    #: The first scored send, and from then until the last reply ends.
    start_s: float
    duration_s: float


class Bounds:
    """For fleets with the scheduler and budgets of `system`. Arrays are of the scored requests that are not refused."""

    def __init__(self, runner: Runner, system: System) -> None:
        assert isinstance(runner.workload, PrefixWorkload)
        self.workload, self._options = runner.workload, system.scheduler
        steps, outputs = self.workload.steps, self.workload.trace.numbers("output_tokens", np.int64)
        self._is_accepted = steps.input_tokens + outputs <= (self._options.max_context or np.inf)
        self.rows = rows = np.flatnonzero(self._is_accepted & (np.arange(len(steps)) >= self.workload.first_scored))
        self.duration_s = scored_duration_s(self.workload) or 0.0
        self.input_tokens, self.output_tokens = steps.input_tokens[rows], outputs[rows]
        self.longest_tokens = int((steps.input_tokens + outputs)[self._is_accepted].max(initial=0))
        self.ceiling = runner.reuse().seen_before[rows]
        self.cold_tokens = self.input_tokens - self.ceiling
        self.busiest_hour = self._busiest(HOUR_S) if self.duration_s >= 2 * HOUR_S else None
        #: The requests that each percentile is taken over: in the whole trace, and in its busiest hour.
        self.groups = {key: self._groups(key) for key in (TTFT, TPOT, *limits_of(system))}
        self._idle: dict[tuple[StepTime, StepTime], Idle] = {}
        self._waits: Waits | None = None

    def _busiest(self, span_s: float) -> Array | None:
        """The requests of the span with the most tokens, as logged. Clients keep their load steady."""
        if self.workload.time_us is None or self._options.clients or not len(self.rows):
            return None
        logged_s = self.workload.time_us[self.rows] / 1e6
        before = np.append(0, np.cumsum(self.input_tokens + self.output_tokens))
        start_s = logged_s[np.argmax(before[np.searchsorted(logged_s, logged_s + span_s)] - before[:-1])]
        return np.asarray((logged_s >= start_s) & (logged_s < start_s + span_s))

    def of_class(self, class_name: str) -> Array:
        codes, names = self.workload.trace.labels("class")
        return np.asarray(np.array([class_name in (name, "*") for name in names])[codes[self.rows]])

    def _groups(self, key: Percentile) -> list[Array]:
        chosen = self.of_class(key.class_name) & ((self.output_tokens > 1) | (key.measure == "ttft"))
        groups = [chosen] if self.busiest_hour is None else [chosen, chosen & self.busiest_hour]
        return [np.flatnonzero(group) for group in groups if group.any()]

    def percentiles_s(self, ttfts_s: Array, tpots_s: Array) -> Latencies:
        """Each in the worse of its groups. A request that failed has no TPOT."""
        found = {}
        for key, groups in self.groups.items():
            values = [(ttfts_s if key.measure == "ttft" else tpots_s)[group] for group in groups]
            known = (part[~np.isnan(part)] for part in values)
            found[key] = max((float(np.percentile(part, key.percent)) for part in known if len(part)), default=0.0)
        return found

    def _waits_of(self, params: FleetParams) -> Waits:
        self._waits = self._waits or Waits.of(params, self.workload)
        return self._waits

    def idle(self, params: FleetParams) -> Idle:
        if (key := (params.timing, (params.decode or params).timing)) not in self._idle:
            self._idle[key] = self._alone(*key, self._waits_of(params))
        return self._idle[key]

    def _alone(self, prefill: StepTime, decode: StepTime, waits: Waits) -> Idle:
        workload, options, scored = self.workload, self._options, self.workload.scored_steps
        warm_tokens, alone_s = (
            self.ceiling if waits.is_open.all() else self._in_any_order,
            np.zeros(len(workload.steps)),
        )
        tokens = (self.input_tokens - warm_tokens).astype(float)
        ttfts_s = prefill.rank_s(0, 1, tokens, attention_pairs(warm_tokens, tokens), 0, 0, tokens)
        ttfts_s = ttfts_s + prefill.request_s(self.input_tokens)
        tpots_s = decode.decode_s(self.input_tokens, 1) / options.tokens_per_iteration
        # A request that times out may end at any time.
        if not options.timeout_s:
            alone_s[self.rows] = ttfts_s + (self.output_tokens - 1).clip(0) * tpots_s
        ends_s = waits.earliest_ends_s(alone_s)
        if options.clients:
            spans_s = np.zeros(workload.clients_of.max() + 1)
            np.maximum.at(spans_s, workload.clients_of, ends_s)
            spans_s[workload.clients_of[: workload.first_scored]] = 0
            duration_s = float(max(spans_s.max(), spans_s.sum() / options.clients))
        else:
            # Turns that wait for the warm-up may be sent at any time, so only an open one surely starts the clock.
            starts_s = waits.logged_s[scored][waits.is_open[scored]]
            duration_s = float(ends_s[scored].max() - starts_s[0]) if len(starts_s) else 0.0
        start_s = float((ends_s - alone_s)[self.rows].min(initial=math.inf))
        return Idle(ttfts_s, tpots_s, self.percentiles_s(ttfts_s, tpots_s), start_s, duration_s)

    @cached_property
    def _in_any_order(self) -> Array:
        """The ceiling in a closed loop, where another conversation may compute first what it was logged to reuse."""
        shared = common_tokens(Entries.of(self.workload.trace), self.workload.lineage.conversations, 2)
        return np.asarray(np.maximum(self.ceiling, np.minimum(shared[self.rows], self.input_tokens - 1)))

    def least_nodes(self, layout: Layout, params: FleetParams) -> int:
        """Of the role that has those `params`. Fewer would be overloaded even with an unbounded cache."""
        waits = self._waits_of(layout.params)
        is_open, logged_s = waits.is_open[self.rows], waits.logged_s[self.rows]
        if not is_open.any():
            return 1
        front = layout.params
        uncached_s = front.timing.marginal_s(self.input_tokens, attention_pairs(0, self.input_tokens), 0)
        limit_s = backlog_limit_s(float(uncached_s.mean()) * front.attention_ranks + front.timing.decode_s(0, 1))
        last_s = logged_s[is_open].max()
        if not is_open.all() and last_s - logged_s[is_open].min() <= limit_s:
            return 1
        work_s = self._node_s(params, self.ceiling, logged_s <= last_s)
        return max(1, math.ceil(_SLACK * work_s / (last_s - self.idle(front).start_s + limit_s)))

    def most_nodes(self, params: FleetParams) -> int:
        """No bound, but where a search ends."""
        if (peak := self._busiest(_PEAK_S)) is None:
            return max(_LEAST_MOST_NODES, min(self._options.clients or 0, len(self.rows)))
        work_s = self._node_s(params, np.zeros_like(self.ceiling), peak)
        return max(_LEAST_MOST_NODES, math.ceil(_PEAK_FACTOR * work_s / _PEAK_S))

    def least_work_s(self, params: FleetParams) -> float:
        """The time that one node of that role would take for the whole trace."""
        return self._node_s(params, self.ceiling, np.ones(len(self.rows), bool))

    def _node_s(self, params: FleetParams, cached_tokens: Array, chosen: Array) -> float:
        served = Served(self.input_tokens, cached_tokens, self.output_tokens).where(chosen)
        return served.least_s(params, self.workload.steps.block_tokens) * params.nodes

    @cached_property
    def _new_blocks(self) -> tuple[int, int, int]:
        """Blocks first computed after the warm-up, those of them in prompts, and those that are used again."""
        workload, rows = self.workload, self.rows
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
