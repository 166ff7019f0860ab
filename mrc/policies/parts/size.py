from typing import NamedTuple, Self

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import Cache, Count, Policy, Setup, policy
from mrc.policies.contract import Bytes


@policy
class SizeLimit(NamedTuple):
    """Admit only objects of up to `max_bytes`, or only the first `max_tokens` of a request."""

    inner: Policy
    row_sizes_bytes: Array
    max_bytes: int
    max_depth: int

    @classmethod
    def create(cls, setup: Setup, inner: Policy, max_bytes: Bytes = 2**20, max_tokens: Count = 32768) -> Self:
        if setup.workload.kind == "object" and not setup.workload.trace.has("size_bytes"):
            raise MrcError("size admission needs objects with sizes")
        return cls(inner, setup.column("size_bytes"), max_bytes, max_tokens // setup.block_tokens)

    def admit(self, cache: Cache, key: int) -> bool:
        size_bytes = cache.size(key) if cache.is_prefetching() else self.row_sizes_bytes[cache.row()]
        return bool(size_bytes <= self.max_bytes) and cache.depth(key) < self.max_depth and self.inner.admit(cache, key)
