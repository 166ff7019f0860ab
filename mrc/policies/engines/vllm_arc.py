from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Queues, Setup, policy

_RECENT, _FREQUENT, _RECENT_GHOST, _FREQUENT_GHOST = range(4)
#: `owed` evictions make room for the step. Once it `drains`, its own hits leave the recent list from `position` down.
_STATE = record(f8="recent_target", i8="step owed drains position")


@policy(kinds=("prefix",), is_final=True)
class VllmArc(NamedTuple):
    """ARC as vLLM 0.35's CPU tier runs it, where a block that returns after its eviction counts as new.

    Source: vllm/v1/kv_offload/cpu/policies/arc.py. Unlike in `arc`, room for a request is made before its hits are
    promoted, and those may be evicted, from the recent list deepest first. Each ghost list may fill the capacity, and
    the recent list gives the victim when it has at least its target, rounded down. Lookups follow mrc's own rules.
    """

    entries: Queues
    #: By key: the last step that loaded it.
    loaded_in: Array
    #: By list: the newest of the keys at its old end that this step may not evict, or NONE.
    passed: Array
    state: Array
    capacity: int

    @classmethod
    def create(cls, setup: Setup) -> Self:
        return cls(setup.queues(4), setup.per_key(), np.full(2, NONE), np.zeros(1, _STATE), setup.capacity)

    def begin(self, cache: Cache) -> None:
        state = self.state[0]
        state["step"], state["owed"] = state["step"] + 1, cache.used() - cache.capacity
        state["drains"], state["position"] = False, cache.hit_length() - 1
        self.passed[_RECENT] = self.passed[_FREQUENT] = NONE
        for position in range(cache.step_length() - 1, -1, -1):
            key = cache.step_key(position)
            if not cache.holds(key):
                state["owed"] += 1
                self._adapt(cache, key)
            # In GPU memory, running requests pin it too.
            elif position < cache.hit_length() and cache.pins.holders(key) == 1:
                self.loaded_in[key] = state["step"]

    def surplus(self, cache: Cache) -> int:
        if self.state[0]["owed"] <= 0:
            return NONE
        victim = self._next_to_go(cache, self._list_in_turn())
        victim = self._next_to_go(cache, 1 - self._list_in_turn()) if victim == NONE else victim
        self.state[0]["owed"] = 0 if victim == NONE else self.state[0]["owed"] - 1
        return self._make_ghost(cache, victim)

    def hit(self, cache: Cache, key: int) -> None:
        self.entries.push(cache, key, _FREQUENT)

    def admit(self, cache: Cache, key: int) -> bool:
        """The connector stores only what it did not load."""
        return not self._is_loaded(key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.entries.victim(cache, self._list_in_turn())
        return self._make_ghost(
            cache, self.entries.victim(cache, 1 - self._list_in_turn()) if victim == NONE else victim
        )

    def insert(self, cache: Cache, key: int) -> None:
        self.entries.push(cache, key, _RECENT)

    def _is_loaded(self, key: int) -> bool:
        return bool(self.loaded_in[key] == self.state[0]["step"] != 0)

    def _adapt(self, cache: Cache, key: int) -> None:
        home, state = self.entries.home(key), self.state[0]
        if home >= _RECENT_GHOST:
            change = max(1.0, self.entries.total(_RECENT_GHOST + _FREQUENT_GHOST - home) / self.entries.total(home))
            target = state["recent_target"] + (change if home == _RECENT_GHOST else -change)
            state["recent_target"] = min(max(target, 0.0), float(self.capacity))
            self.entries.push(cache, key, home)

    def _list_in_turn(self) -> int:
        return _RECENT if self.entries.total(_RECENT) >= as_int(self.state[0]["recent_target"]) else _FREQUENT

    def _next_to_go(self, cache: Cache, source: int) -> int:
        state, passed = self.state[0], as_int(self.passed[source])
        key = self.entries.oldest(source) if passed == NONE else self.entries.rings.newer(passed)
        while key != NONE and cache.is_pinned(key) and not self._is_loaded(key):
            self.passed[source] = key
            key = self.entries.rings.newer(key)
        if source == _RECENT:
            state["drains"] |= key != NONE and self._is_loaded(key)
            while state["drains"] and state["position"] >= 0:
                own = cache.step_key(as_int(state["position"]))
                state["position"] -= 1
                if self.entries.home(own) == _RECENT and self._is_loaded(own):
                    return own
        return key

    def _make_ghost(self, cache: Cache, victim: int) -> int:
        if victim != NONE:
            ghosts = _RECENT_GHOST + self.entries.home(victim)
            self.entries.push(cache, victim, ghosts)
            self.entries.trim(ghosts, self.capacity)
        return victim
