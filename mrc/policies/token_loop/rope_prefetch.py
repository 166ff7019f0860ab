from typing import NamedTuple, Self

import numpy as np

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import Cache, Distance, Policy, Setup, policy
from mrc.policies.token_loop import places
from mrc.trace.passes import is_decode_row

_NEXT, _END = range(2)


@policy(kinds=("object",), reach=lambda radius: radius)
class RopePrefetch(NamedTuple):
    """Prefetch the KV blocks within `radius` positions of each block just read, for the same head.

    Rotary embeddings make a score vary smoothly with distance, so attention tends to move to nearby positions. Blocks
    that are not written yet are never fetched, and a prefill fetches nothing. Without a position column, the key is the
    position and has no bounds.
    """

    inner: Policy
    #: Per key. The neighbours of a used key exist, in order of value.
    positions: Array
    users: Array
    #: Per user, the last position that has been used.
    newest: Array
    #: Per row.
    is_decode: Array
    #: Counts through the step's keys, and through the neighbours of each.
    cursor: Array
    radius: int
    is_bounded: bool

    @classmethod
    def create(cls, setup: Setup, inner: Policy, radius: Distance = 1) -> Self:
        trace, positions = setup.workload.trace, places.positions(setup)
        if is_bounded := trace.has("position"):
            heads, bases = places.groups(setup, "tenant", "layer", "head"), setup.workload.facts.identities - positions
            some_base = np.zeros(heads.max() + 1, np.int64)
            some_base[heads] = bases
            if (some_base[heads] != bases).any():
                raise MrcError("it needs KV blocks whose keys rise by one with their position, within each head")
        users = places.groups(setup, "tenant")
        newest, cursor = np.zeros(users.max() + 1, np.int64), np.zeros(2, np.int64)
        return cls(inner, positions, users, newest, is_decode_row(trace), cursor, radius, is_bounded)

    def begin(self, cache: Cache) -> None:
        for place in range(cache.step_length()):
            key = cache.step_key(place)
            self.newest[self.users[key]] = max(self.newest[self.users[key]], self.positions[key])
        self.cursor[_NEXT] = 0
        self.cursor[_END] = 2 * self.radius * cache.step_length() if self.is_decode[cache.row()] else 0
        self.inner.begin(cache)

    def prefetch(self, cache: Cache) -> int:
        while self.cursor[_NEXT] < self.cursor[_END]:
            place, turn = divmod(as_int(self.cursor[_NEXT]), 2 * self.radius)
            self.cursor[_NEXT] += 1
            key, offset = cache.step_key(place), (turn // 2 + 1) * (1 - turn % 2 * 2)
            if not self.is_bounded or 0 <= self.positions[key] + offset <= self.newest[self.users[key]]:
                return key + offset
        return self.inner.prefetch(cache)
