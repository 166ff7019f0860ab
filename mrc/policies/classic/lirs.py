from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import load_early
from mrc.policies import NONE, Amount, Cache, Queues, Setup, Share, policy

_TRIAL, _PROVEN, _GHOST = range(3)


@policy
class Lirs(NamedTuple):
    """Keep the entries whose last two uses were closest together, and try the others in a small queue.

    Source: Jiang and Zhang, SIGMETRICS 2002, whose LIR entries are called proven here and resident HIR ones on trial.
    A key is in the paper's stack if it was used after the oldest proven entry, so stamps stand in for pruning. At most
    `ghost` times the capacity of evicted keys is remembered, the earliest evicted going first. If all on trial are
    pinned, the oldest proven entry goes.
    """

    entries: Queues
    last_use: Array
    clock: Array
    proven_limit: int
    ghost_limit: int

    @classmethod
    def create(cls, setup: Setup, trial: Share = 0.01, ghost: Amount = 1.0) -> Self:
        proven_limit = setup.capacity - max(1, setup.share(trial))
        return cls(setup.queues(3), setup.per_key(), np.zeros(1, np.int64), proven_limit, setup.share(ghost))

    def expect(self, cache: Cache, key: int) -> None:
        self.entries.expect(key)
        load_early(self.last_use, key)

    def hit(self, cache: Cache, key: int) -> None:
        self._place(cache, key, self.entries.home(key) == _PROVEN or self._is_in_stack(key))

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.entries.pop(cache, _TRIAL, _PROVEN)
        if victim != NONE and self._is_in_stack(victim):
            self.entries.push(cache, victim, _GHOST)
            self.entries.trim(_GHOST, self.ghost_limit)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        has_room = self.entries.total(_PROVEN) + cache.size(key) <= self.proven_limit
        self._place(cache, key, has_room or (self.entries.home(key) == _GHOST and self._is_in_stack(key)))

    def _is_in_stack(self, key: int) -> bool:
        bottom = self.entries.oldest(_PROVEN)
        return bottom != NONE and bool(self.last_use[key] > self.last_use[bottom])

    def _place(self, cache: Cache, key: int, is_proven: bool) -> None:
        self.clock[0] += 1
        self.last_use[key] = self.clock[0]
        self.entries.push(cache, key, _PROVEN if is_proven else _TRIAL)
        self.entries.spill(cache, _PROVEN, self.proven_limit, _TRIAL)
