"""Queues and conversations. Run it with `mrc analyze TRACE --policy lru,policies/returning_first.py:share=0.5`."""

from typing import NamedTuple

import numpy as np

from mrc.policies import Queues, policy

NEW, RETURNING = 0, 1


@policy(kinds=("prefix",))
class ReturningFirst(NamedTuple):
    """Keep up to `share` of the cache for conversations that have come back before.

    Both queues are LRU, and the overflow of the kept share joins the other. Within a request the deepest block goes
    first.
    """

    queues: Queues
    requests_seen: np.ndarray
    returning_limit: int

    @classmethod
    def create(cls, setup, share=0.6):
        conversations = len(setup.workload.steps)
        return cls(setup.queues(2), np.zeros(conversations, np.int64), setup.share(share))

    def begin(self, cache):
        self.requests_seen[cache.conversation()] += 1

    def hit(self, cache, key):
        self.insert(cache, key)

    def evict(self, cache, key):
        return self.queues.pop(cache, NEW, RETURNING)

    def insert(self, cache, key):
        has_returned = self.requests_seen[cache.conversation()] > 1 or self.queues.home(key) == RETURNING
        self.queues.push(cache, key, RETURNING if has_returned else NEW)
        self.queues.spill(cache, RETURNING, self.returning_limit, NEW)

    def remove(self, cache, key):
        self.queues.remove(key)
