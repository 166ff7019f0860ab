from typing import NamedTuple

import numpy as np

from mrc.jit.arrays import Array
from mrc.plugins.vllm_hazard import AGE_STARTS_US, BLOCK_RISK, SLACK
from mrc.policies import NONE, Cache, Setup, policy
from mrc.policies.cache import STARTS, WHOLE
from mrc.policies.inference.hazard.guard import LruGuard
from mrc.policies.inference.hazard.history import History
from mrc.policies.inference.hazard.ranking import Ranking

#: On a trace without times. A step then fills the first bucket of age, where a millisecond would tell nothing apart.
AGE_PER_UNTIMED_STEP_US = AGE_STARTS_US[1]


def turn_endings(setup: Setup, *, after_tool_result: bool, stops_for_tool: bool) -> Array:
    """Per request: its reply's tokens, and the two facts about tools. NaN where one is unknown or not wanted."""
    trace, endings = setup.workload.trace, np.full((len(setup.workload.steps), 3), np.nan, np.float32)
    endings[:, 0] = setup.column("output_tokens")
    if after_tool_result:
        endings[:, 1] = setup.column("after_tool_result", np.float32, np.nan)
    if stops_for_tool:
        # Providers write tool_use, toolUse, tool_calls or function_call.
        codes, reasons = trace.labels("stop_reason")
        is_call = [reason.lower().startswith(("tool", "function")) if reason else np.nan for reason in reasons]
        endings[:, 2] = np.array(is_call)[codes]
    return endings


@policy(kinds=("prefix",), sees_ends=True)
class VllmHazard(NamedTuple):
    """`hazard` with only what its vLLM plug-in knows: keys, lengths and times, but not why a reply stopped.

    Source: mrc/plugins/vllm_hazard.py. With `hints=true`, clients say whether a turn follows a tool result. The run
    that promises the least gives up its deepest block, and on a tie the earlier run. What is no longer remembered goes
    first, and a running request's blocks last.
    """

    history: History
    ranking: Ranking
    guard: LruGuard
    children: Array
    has_times: bool
    weighs_cost: bool

    @classmethod
    def create(cls, setup: Setup, hints: bool = False) -> "VllmHazard":
        return cls.knowing(setup, turn_endings(setup, after_tool_result=hints, stops_for_tool=False), weighs_cost=False)

    @classmethod
    def knowing(cls, setup: Setup, endings: Array, *, weighs_cost: bool) -> "VllmHazard":
        history, guard = History.empty(setup, endings), LruGuard.empty(setup, setup.queues(1), BLOCK_RISK, SLACK)
        has_times = setup.workload.time_us is not None
        return cls(history, Ranking.empty(setup, history), guard, setup.per_key(np.int32), has_times, weighs_cost)

    def begin(self, cache: Cache) -> None:
        if cache.stage() == WHOLE or cache.stage() == STARTS:
            self.guard.compare(cache, self.history.prompt_length(cache))
        now_us = max(
            self.ranking.now_us(), cache.now_us() if self.has_times else cache.step() * AGE_PER_UNTIMED_STEP_US
        )
        length = cache.step_length()
        worth = cache.cost(cache.step_key(length // 2)) if self.weighs_cost and length else 1.0
        self.history.show(cache, now_us, worth)
        self.ranking.update(cache, now_us)

    def hit(self, cache: Cache, key: int) -> None:
        self.guard.use(cache, key, 0)
        if self.children[key] == 0:
            self.ranking.add(key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.guard.held.victim(cache, 0)
        if victim == NONE:
            return NONE
        if not self.guard.follows_lru() and self.history.slot_of(victim) != NONE:
            least_promising = self.ranking.victim(cache)
            victim = victim if least_promising == NONE else least_promising
        self.guard.evict(victim)
        self._leave(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        if cache.parent(key) != NONE:
            self.children[cache.parent(key)] += 1
            self.ranking.remove(cache.parent(key))
        self.hit(cache, key)

    def remove(self, cache: Cache, key: int) -> None:
        self.guard.remove(key)
        self._leave(cache, key)

    def _leave(self, cache: Cache, key: int) -> None:
        self.ranking.remove(key)
        parent = cache.parent(key)
        if parent != NONE:
            self.children[parent] -= 1
            if self.children[parent] == 0 and self.guard.held.home(parent) != NONE:
                self.ranking.add(parent)
