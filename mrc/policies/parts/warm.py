from typing import NamedTuple, Self

import numpy as np

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import Count, Policy, Setup, Share, policy
from mrc.policies.workload import PrefixWorkload


def _most_used(setup: Setup, fill: float, uses: int) -> tuple[Array, Array]:
    workload = setup.workload
    sizes = np.ones(setup.key_count, np.int64)
    if isinstance(workload, PrefixWorkload):
        blocks = setup.served_blocks()
        spans = slice(blocks.span_offsets[workload.first_scored])
        starts = blocks.chain_offsets[blocks.span_chains[spans]]
        edges = (
            np.bincount(keys, minlength=setup.key_count + 1) for keys in (starts, starts + blocks.span_blocks[spans])
        )
        counts = np.cumsum(next(edges) - next(edges))[:-1]
    else:
        rows = np.flatnonzero(workload.steps.per_access(setup.is_served()))
        rows = rows[rows < workload.steps.first_access(workload.first_scored)]
        counts = np.bincount(workload.steps.keys[rows], minlength=setup.key_count)
        if setup.in_bytes and workload.steps.sizes_bytes is not None:
            sizes[workload.steps.keys[rows]] = workload.steps.sizes_bytes[rows]
    keys = np.flatnonzero((counts >= uses) & (sizes <= setup.capacity))
    # A parent is used at least as often as its child and has a lower identity, so it is always chosen first.
    keys = keys[np.lexsort((workload.facts.identities[keys], -counts[keys]))]
    keys = keys[np.cumsum(sizes[keys]) <= setup.share(fill)][::-1].copy()
    return keys, sizes[keys]


@policy(preload=_most_used)
class WarmStart(NamedTuple):
    """Start scoring from a cache loaded with what the warm-up used most, as after a restart, and do not replay it.

    It loads keys with at least `uses` uses, up to `fill` of the capacity, the most used last. Ties prefer the earlier
    prefix, or the lower key.
    """

    inner: Policy

    @classmethod
    def create(cls, setup: Setup, inner: Policy, fill: Share = 1.0, uses: Count = 2) -> Self:
        if setup.workload.first_scored == 0:
            raise MrcError("a warm start learns from the warm-up period. Give --warmup")
        return cls(inner)
