"""A change in the hit ratio as three parts that add up to it.

The ratio is the sum over groups of three factors: the group's share of the traffic, the share of that which its
prompts repeat, and the share of that which the cache hit. Each factor is credited with the mean of its effect over
every order in which they could have changed (the Shapley value), so that none gains by going first.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mrc.comparison.sides import Cell, Labels
from mrc.jit.arrays import Array

#: A smaller group that only one side has is pooled with others like it, or every new user would count as a new mix.
_LEAST_OWN_SHARE = 0.05
OTHERS: Labels = ("(others)",)


class Parts(NamedTuple):
    """By group. Where no prompts are known, `sharing` is zero and `cache` has both."""

    groups: list[Labels]
    mix: Array
    sharing: Array
    cache: Array
    #: Each with a row for before and one for after.
    weights: Array
    shared: Array
    kept: Array


def split_change(before: dict[Labels, Cell], after: dict[Labels, Cell]) -> Parts:
    sides = _pooled(before, after), _pooled(after, before)
    groups = list(sides[0] | sides[1])
    totals, hits, ceilings = np.array([[side.get(group, [0, 0, 0]) for group in groups] for side in sides]).transpose(
        2, 0, 1
    )
    if any(cell.ceiling is None for cell in (*before.values(), *after.values())):
        ceilings = totals
    # A warm cache hits more than its log repeats, and then the prompts allowed at least that.
    ceilings = np.maximum(ceilings, hits)
    weights, shared, kept = (
        totals / totals.sum(axis=1, keepdims=True),
        _shares(ceilings, totals),
        _shares(hits, ceilings),
    )
    return Parts(
        groups,
        _effect(weights, shared, kept),
        _effect(shared, weights, kept),
        _effect(kept, weights, shared),
        weights,
        shared,
        kept,
    )


def _pooled(own: dict[Labels, Cell], other: dict[Labels, Cell]) -> dict[Labels, Array]:
    least, pooled = (
        _LEAST_OWN_SHARE * sum(cell.total for cell in own.values()),
        defaultdict[Labels, Array](lambda: np.zeros(3)),
    )
    for labels, (total, hits, ceiling) in own.items():
        pooled[labels if labels in other or total >= least else OTHERS] += total, hits, ceiling or 0
    return dict(pooled)


def _shares(parts: Array, wholes: Array) -> Array:
    """A share that one side cannot show is taken to be the other's."""
    shares = np.divide(parts, wholes, out=np.zeros(parts.shape), where=wholes > 0)
    return np.asarray(np.where(wholes > 0, shares, shares[::-1]))


def _effect(factor: Array, second: Array, third: Array) -> Array:
    together, crossed = (second * third).sum(axis=0), (second * third[::-1]).sum(axis=0)
    return np.asarray((factor[1] - factor[0]) * (together / 3 + crossed / 6))
