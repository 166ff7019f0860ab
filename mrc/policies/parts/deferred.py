"""Entries that a policy has let go but a part around it keeps."""

from typing import NamedTuple

from mrc.jit import struct
from mrc.policies import NONE, Cache, Policy, Queues, Setup

_HELD, _DOOMED = range(2)


@struct
class DeferredEvictions(NamedTuple):
    """A held entry must stay for now; a doomed one is the next to go. A use gives either back to the policy.

    The policy sees it return as a newcomer, which is what it would have been. So any policy can be overruled without
    a way to undo its choice.
    """

    queues: Queues

    @classmethod
    def empty(cls, setup: Setup) -> "DeferredEvictions":
        return cls(setup.queues(2))

    def hold(self, cache: Cache, key: int) -> None:
        self.queues.push(cache, key, _HELD)

    def doom(self, cache: Cache, key: int) -> None:
        self.queues.push(cache, key, _DOOMED)

    def release(self, cache: Cache, key: int) -> None:
        """Doom the key if it is held."""
        if self.queues.home(key) == _HELD:
            self.doom(cache, key)

    def next_victim(self, inner: Policy, cache: Cache, key: int) -> int:
        """A doomed entry, or else the policy's choice."""
        victim = self.pop_doomed(cache)
        return inner.evict(cache, key) if victim == NONE else victim

    def pop_doomed(self, cache: Cache) -> int:
        return self.queues.pop(cache, _DOOMED, _DOOMED)

    def pop_held(self, cache: Cache) -> int:
        return self.queues.pop(cache, _HELD, _HELD)

    def hit(self, inner: Policy, cache: Cache, key: int) -> None:
        if self.queues.home(key) == NONE:
            inner.hit(cache, key)
        elif inner.admit(cache, key):
            self.queues.remove(key)
            inner.insert(cache, key)

    def remove(self, inner: Policy, cache: Cache, key: int) -> None:
        if self.queues.home(key) == NONE:
            inner.remove(cache, key)
        self.queues.remove(key)
