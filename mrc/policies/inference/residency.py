from typing import NamedTuple, Self

import numpy as np

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import Cache, Queues, Setup, Share, policy

_DISPOSABLE, _CHEAP, _ORDINARY, _CRITICAL, _SHARED = range(5)
_CLASS_NAMES = {
    "disposable": _DISPOSABLE,
    "cheap": _CHEAP,
    "cheap-to-recompute": _CHEAP,
    "batch": _CHEAP,
    "critical": _CRITICAL,
    "latency-critical": _CRITICAL,
    "interactive": _CRITICAL,
    "shared": _SHARED,
}


@policy
class Residency(NamedTuple):
    """Evict by class: disposable, cheap to recompute, ordinary, latency-critical and, last, shared.

    The trace's `class` column gives the class: disposable, cheap (or batch), latency-critical (or interactive) or
    shared. A key that three conversations, or for objects tenants, have used is shared too. The two top classes are
    pinned up to their quotas, and their overflow becomes ordinary. A use never lowers a class. Each class is an LRU.
    """

    entries: Queues
    row_classes: Array
    #: Per key, kept after eviction: 1 + each of the first two conversations to use it, and whether a third has.
    first_users: Array
    second_users: Array
    is_shared: Array
    shared_limit: int
    critical_limit: int

    @classmethod
    def create(cls, setup: Setup, shared: Share = 0.3, critical: Share = 0.6) -> Self:
        if shared + critical > 1:
            raise MrcError("shared and critical add up to more than 1")
        names = [(name or "").lower().replace("_", "-").replace(" ", "-") for name in setup.class_names]
        row_classes = np.array([_CLASS_NAMES.get(name, _ORDINARY) for name in names])
        users = setup.per_key(np.int32), setup.per_key(np.int32), setup.per_key(np.bool_)
        return cls(setup.queues(5), row_classes, *users, setup.share(shared), setup.share(critical))

    def hit(self, cache: Cache, key: int) -> None:
        self.insert(cache, key)

    def insert(self, cache: Cache, key: int) -> None:
        user = cache.conversation() + 1
        if self.first_users[key] == 0 or self.first_users[key] == user:
            self.first_users[key] = user
        elif self.second_users[key] == 0 or self.second_users[key] == user:
            self.second_users[key] = user
        else:
            self.is_shared[key] = True
        given = _SHARED if self.is_shared[key] else self.row_classes[cache.row_class()]
        self.entries.push(cache, key, max(given, self.entries.home(key)))
        self.entries.spill(cache, _SHARED, self.shared_limit, _ORDINARY)
        self.entries.spill(cache, _CRITICAL, self.critical_limit, _ORDINARY)
