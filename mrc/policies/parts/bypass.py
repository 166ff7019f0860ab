from typing import NamedTuple, Self

import numpy as np

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import Cache, Policy, Setup, policy


@policy
class Bypass(NamedTuple):
    """Admit nothing for rows whose `cacheable` column is false, or whose class is `uncacheable`. They can still hit."""

    inner: Policy
    is_cacheable: Array

    @classmethod
    def create(cls, setup: Setup, inner: Policy) -> Self:
        trace = setup.workload.trace
        classes, names = trace.labels("class")
        if not trace.has("cacheable") and "uncacheable" not in names:
            raise MrcError("the trace marks nothing as uncacheable, by a `cacheable` column or by class")
        by_class = np.array([name != "uncacheable" for name in names])[classes]
        return cls(inner, setup.column("cacheable", np.bool_, True) & by_class)

    def admit(self, cache: Cache, key: int) -> bool:
        return bool(self.is_cacheable[cache.row()] or cache.is_prefetching()) and self.inner.admit(cache, key)
