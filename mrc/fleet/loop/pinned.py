from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import NONE, Cache, Setup, policy


@policy
class Pinned(NamedTuple):
    """The pinned part of a tier: admit entries of the given classes while there is room, and evict none."""

    is_wanted: Array

    @classmethod
    def create(cls, setup: Setup, classes: tuple[str, ...] = ()) -> Self:
        return cls(np.array([name in classes for name in setup.class_names]))

    def admit(self, cache: Cache, key: int) -> bool:
        # Blocks come last to first, and only a head is worth keeping.
        return bool(
            self.is_wanted[cache.row_class()]
            and cache.used() + cache.size(key) + self._head(cache, key) <= cache.capacity
        )

    def evict(self, cache: Cache, key: int) -> int:
        return NONE

    def insert(self, cache: Cache, key: int) -> None:
        pass

    def remove(self, cache: Cache, key: int) -> None:
        pass

    def _head(self, cache: Cache, key: int) -> int:
        """The blocks before this one that are not here yet."""
        return max(0, cache.depth(key) - cache.hit_length())
