from typing import NamedTuple, Self

from mrc.jit.arrays import Array
from mrc.policies import Amount, Cache, Queues, Setup, policy

_SPARE, _NEEDED = range(2)


@policy(kinds=("prefix",))
class TailLru(NamedTuple):
    """First evict the blocks that a conversation can lose and still meet its latency target, then use LRU.

    Source: Tail-Optimized LRU (arXiv 2510.15152). The target is `target_tokens` of uncached prefill, of which the next
    turn is expected to add `next_tokens`. A block that one request needs stays needed when a shorter one uses it.
    Spare blocks go least recently used first.
    """

    entries: Queues
    stored_tokens: Array
    block_tokens: int
    slack_tokens: float

    @classmethod
    def create(cls, setup: Setup, target_tokens: Amount = 8192, next_tokens: Amount = 1024) -> Self:
        slack_tokens = float(target_tokens - next_tokens)
        return cls(setup.queues(2), setup.requests.steps.stored_tokens, setup.block_tokens, slack_tokens)

    def hit(self, cache: Cache, key: int) -> None:
        self.insert(cache, key)

    def insert(self, cache: Cache, key: int) -> None:
        is_needed = self.stored_tokens[cache.row()] - cache.depth(key) * self.block_tokens > self.slack_tokens
        self.entries.push(cache, key, _NEEDED if is_needed or self.entries.home(key) == _NEEDED else _SPARE)
