"""Parts that share the cache out among layers or heads."""

from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Heap, Policy, Queue, Setup, policy
from mrc.policies.cache import fact
from mrc.policies.token_loop import places

Window = Annotated[int, Meta(ge=0, le=2**31 - 1)]
# The columns of `accounts`, and the cells of `state`.
_USED, _WEIGHT, _FLOOR, _DISTINCT, _READ = range(5)
_TOTAL_WEIGHT, _TOTAL_FLOOR, _GROUPS_SEEN, _WINDOW, _ALL_USED, _ROOM = range(6)


@policy(kinds=("object",), overrules=True)
class _Budgets(NamedTuple):
    """A victim whose group is within its budget is held, and goes once the group is over it."""

    inner: Policy
    #: A ring for each group.
    held: Queue
    #: The groups that may be over their budget, lowest first.
    suspects: Heap
    #: Per key.
    groups: Array
    is_held: Array
    #: 1 + the window of the last use.
    used_windows: Array
    #: Per row.
    windows: Array
    accounts: Array
    state: Array
    window: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, *, columns: tuple[str, ...], window: int) -> "_Budgets":
        groups = places.groups(setup, *columns)
        count = int(groups.max()) + 1
        windows = places.rounds(setup) // window if window else np.zeros(1, np.int64)
        per_key = groups, setup.per_key(np.bool_), setup.per_key()
        counts = np.zeros((count, 5), np.int64), np.zeros(6, np.int64)
        return _Budgets(
            inner, Queue.empty(setup.key_count, count), Heap.empty(count), *per_key, windows, *counts, window
        )

    def hit(self, cache: Cache, key: int) -> None:
        self._notice(cache, key)
        if not self.is_held[key]:
            self.inner.hit(cache, key)
        elif self.inner.admit(cache, key):
            self._let_go(key)
            self.inner.insert(cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        if not cache.is_prefetching():
            self._notice(cache, key)
        return self.inner.admit(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        newcomer_group = as_int(self.groups[key])
        # A part around this one may keep entries that were given up here. Their room is not to be shared out.
        room = cache.capacity - cache.used() + self.state[_ALL_USED]
        if room < self.state[_ROOM]:
            self._suspect_all()
        self.state[_ROOM] = room
        victim = self.held.victim(cache, newcomer_group) if self._is_over(newcomer_group, cache.size(key)) else NONE
        while victim == NONE and self.suspects.first() != NONE:
            group = self.suspects.first()
            victim = self.held.victim(cache, group) if self._is_over(group, 0) else NONE
            if victim == NONE:
                self.suspects.remove(group)
        while victim == NONE:
            victim = self.inner.evict(cache, key)
            if victim == NONE or victim == key:
                return key
            group = as_int(self.groups[victim])
            if not self._is_over(group, cache.size(key) if group == newcomer_group else 0):
                self.is_held[victim] = True
                self.held.push(victim, group)
                victim = NONE
        self._leave(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        group = as_int(self.groups[key])
        self.accounts[group, _USED] += cache.size(key)
        self.state[_ALL_USED] += cache.size(key)
        self.suspects.put_ranked(group, float(group), 0)
        self.inner.insert(cache, key)

    def surplus(self, cache: Cache) -> int:
        victim = self.inner.surplus(cache)
        if victim != NONE:
            self._leave(cache, victim)
        return victim

    def remove(self, cache: Cache, key: int) -> None:
        if not self.is_held[key]:
            self.inner.remove(cache, key)
        self._leave(cache, key)

    def _is_over(self, group: int, added: int) -> bool:
        """The floors come first, cut alike if they do not fit. What they leave is shared by weight."""
        room, floors = float(self.state[_ROOM]), float(self.state[_TOTAL_FLOOR])
        floor = self.accounts[group, _FLOOR] * min(1.0, room / max(floors, 1.0))
        share = max(0.0, room - floors) * self.accounts[group, _WEIGHT] / max(self.state[_TOTAL_WEIGHT], 1)
        return bool(self.accounts[group, _USED] + added > floor + share)

    def _suspect_all(self) -> None:
        for group in range(len(self.accounts)):
            self.suspects.put_ranked(group, float(group), 0)

    def _let_go(self, key: int) -> None:
        if self.is_held[key]:
            self.is_held[key] = False
            self.held.remove(key, as_int(self.groups[key]))

    def _leave(self, cache: Cache, key: int) -> None:
        self._let_go(key)
        self.accounts[self.groups[key], _USED] -= cache.size(key)
        self.state[_ALL_USED] -= cache.size(key)

    def _notice(self, cache: Cache, key: int) -> None:
        group, window = as_int(self.groups[key]), fact(self.windows, cache.row())
        is_new_window, is_new_group = window > self.state[_WINDOW], self.accounts[group, _WEIGHT] == 0
        if is_new_group:
            self.accounts[group, _WEIGHT] = max(1, self.state[_TOTAL_WEIGHT] // max(1, self.state[_GROUPS_SEEN]))
            self.state[_GROUPS_SEEN] += 1
        if is_new_window or is_new_group:
            self.state[_WINDOW] = max(window, self.state[_WINDOW])
            self.state[_TOTAL_WEIGHT] = self.state[_TOTAL_FLOOR] = 0
            for other in range(len(self.accounts)):
                if is_new_window and self.accounts[other, _WEIGHT]:
                    self.accounts[other, _WEIGHT] = max(1, self.accounts[other, _DISTINCT])
                    self.accounts[other, _FLOOR] = self.accounts[other, _READ] // self.window
                    self.accounts[other, _DISTINCT] = self.accounts[other, _READ] = 0
                self.state[_TOTAL_FLOOR] += self.accounts[other, _FLOOR]
                self.state[_TOTAL_WEIGHT] += self.accounts[other, _WEIGHT]
            self._suspect_all()
        self.accounts[group, _READ] += cache.size(key)
        if self.used_windows[key] <= self.state[_WINDOW]:
            self.used_windows[key] = self.state[_WINDOW] + 1
            self.accounts[group, _DISTINCT] += 1


class LayerBudget(_Budgets):
    """Give each layer an equal share of the cache, so that no layer evicts another's experts.

    With a `window`, shares follow demand as those of `head-budget` do. The policy chooses within a layer. A layer may
    use idle room, and a newcomer that finds no victim is turned away.
    """

    @classmethod
    def create(cls, setup: Setup, inner: Policy, window: Window = 0) -> _Budgets:  # type: ignore[override]
        return _Budgets.create(setup, inner, columns=("layer",), window=window)


class HeadBudget(_Budgets):
    """Give each attention head what it reads in a pass, and share the rest by the distinct blocks that each reads.

    Both are measured over the last `window` passes, so a retrieval head gets more than a streaming head. A window of 0
    gives equal shares. The policy chooses within a head, over all users. A head may use idle room, and a newcomer that
    finds no victim is turned away.
    """

    @classmethod
    def create(cls, setup: Setup, inner: Policy, window: Window = 16) -> _Budgets:  # type: ignore[override]
        return _Budgets.create(setup, inner, columns=("layer", "head"), window=window)
