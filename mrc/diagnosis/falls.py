"""Where in a trace hits fell below what like requests got at other times.

Requests are alike if what they reuse is about as old, or as deep in an LRU stack. So a cache that is still filling,
and a change in how soon clients return, are no fall.
"""

from typing import NamedTuple

import numpy as np

from mrc.curves.runs import Runs
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload, Workload

_BINS_PER_DOUBLING, _LEAST_PER_BIN = 3, 3
_LEAST_ROWS, _EDGE_SHARE = 5, 0.01
#: In standard errors. Many windows and labels are tried, so it is far above the usual two.
_LEAST_SIGNIFICANCE = 5
#: A first guess takes rows below this share of the mean. The second finds a short fall in a long trace.
_FIRST_GUESSES, _ROUNDS = (1.0, 0.75), 4


class Hits(NamedTuple):
    """By row, in time order."""

    got: Array
    allowed: Array
    bins: Array

    def where(self, rows: Array) -> "Hits":
        return Hits(*(column[rows] for column in self))

    def rates(self, chosen: Array) -> Array:
        """By bin, what the chosen rows got of what they were allowed. NaN where they are too few."""
        bins, count = self.bins[chosen], int(self.bins.max(initial=0)) + 1
        got, allowed = (np.bincount(bins, column[chosen], count) for column in (self.got, self.allowed))
        is_known = np.bincount(bins, self.allowed[chosen] > 0, count) >= _LEAST_PER_BIN
        return np.asarray(np.divide(got, allowed, out=np.full(count, np.nan), where=is_known))

    def expected(self, like: Array) -> Array:
        """At the rates of the rows `like`. A bin that those lack takes the rate of the nearest."""
        known = np.flatnonzero(~np.isnan(rates := self.rates(like)))
        if not len(known):
            return self.got.astype(float)
        return np.asarray(self.allowed * np.interp(np.arange(len(rates)), known, rates[known])[self.bins])

    def scatter(self) -> float:
        """What the bins leave unexplained."""
        errors = self.got - self.expected(np.ones(len(self.got), bool))
        return float(np.sum(np.square(errors) / self.allowed.clip(1)))


class Fall(NamedTuple):
    is_inside: Array
    #: Both count only bins that the other rows have too.
    expected: float
    lost: float

    @property
    def weight(self) -> float:
        """How much of the variance it explains."""
        return self.lost**2 / self.expected

    @property
    def start(self) -> int:
        return int(self.is_inside.argmax())

    @property
    def stop(self) -> int:
        return len(self.is_inside) - int(self.is_inside[::-1].argmax())


def age_bins(workload: Workload) -> Array:
    """By row, of the oldest data that it reuses. Without times, ages are in steps."""
    clock = np.arange(len(workload.steps)) if workload.time_us is None else workload.time_us // 1000
    if isinstance(workload, PrefixWorkload):
        runs = workload.runs.in_prompts(workload.blocks.lookup_blocks)
        return _bins_of_largest(len(clock), runs.step, clock[runs.step] - clock[runs.previous_step])
    clock, previous = workload.steps.per_access(clock), workload.steps.previous
    return _bins((clock - clock[previous]) * (previous >= 0))


def distance_bins(workload: PrefixWorkload, runs: Runs) -> Array:
    """By request, of the LRU size that it needs to hit all that it can."""
    runs = runs.in_prompts(workload.blocks.lookup_blocks)
    return _bins_of_largest(len(workload.steps), runs.step, runs.distance + runs.length)


def _bins_of_largest(row_count: int, rows: Array, amounts: Array) -> Array:
    largest = np.zeros(row_count, np.int64)
    np.maximum.at(largest, rows, amounts)
    return _bins(largest)


def _bins(amounts: Array) -> Array:
    return np.asarray(np.log2(1 + amounts) * _BINS_PER_DOUBLING, np.int32)


def measure_fall(hits: Hits, is_inside: Array, is_outside: Array) -> Fall | None:
    """None unless the rows inside surely got less than those outside."""
    outer, inner = (hits.rates(chosen)[hits.bins] for chosen in (is_outside, is_inside))
    is_known = ~np.isnan(outer) & (hits.allowed > 0)
    inside, outside = is_inside & is_known, is_outside & is_known
    expected = hits.allowed * np.nan_to_num(outer)
    shortfalls = (expected - hits.got)[inside]
    if min(np.count_nonzero(shortfalls > 0), np.count_nonzero(outside)) < _LEAST_ROWS:
        return None
    # The error of the outer rates counts as often as the inner rows outweigh them, bin by bin.
    bins = hits.bins
    weights_in, weights_out = (np.bincount(bins, hits.allowed * chosen) for chosen in (inside, outside))
    outer_errors = ((hits.got - expected) * (weights_in / np.maximum(weights_out, 1))[bins])[outside]
    inner_errors = np.where(np.isnan(inner), expected - hits.got, hits.got - hits.allowed * inner)[inside]
    error = np.sqrt(np.square(outer_errors).sum() + np.square(inner_errors).sum())
    lost = float(shortfalls.sum())
    return Fall(is_inside, float(expected[inside].sum()), lost) if lost > _LEAST_SIGNIFICANCE * error else None


def find_fall(hits: Hits) -> Fall | None:
    """The one stretch of rows that is most surely worse than the others."""
    mean = hits.expected(np.ones(len(hits.got), bool))
    windows = (_settled(hits, _best_window(share * mean - hits.got)) for share in _FIRST_GUESSES)
    falls = (measure_fall(hits, window, ~window) for window in windows)
    return max(filter(None, falls), key=lambda fall: fall.weight, default=None)


def _settled(hits: Hits, window: Array) -> Array:
    """By least squares: the rates inside and outside give the window, and the window gives the rates."""
    for _ in range(_ROUNDS):
        outer, inner = hits.rates(~window), hits.rates(window)
        steps, middles = (np.nan_to_num(rates)[hits.bins] for rates in ((outer - inner).clip(0), (outer + inner) / 2))
        window = _best_window(steps * (middles * hits.allowed - hits.got))
    # It began, or ended, only if enough rows on that side are surely better.
    places, inside = np.arange(len(window)), np.flatnonzero(window)
    for is_beside in (places < inside[0], places > inside[-1]) if len(inside) else ():
        if is_beside.mean() < _EDGE_SHARE or not measure_fall(hits, window, is_beside):
            window = window | is_beside
    return window


def _best_window(scores: Array) -> Array:
    """The neighbouring rows with the largest sum, and of those the fewest."""
    sums = np.append(0, np.cumsum(scores))
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    start = stop - int(sums[stop::-1].argmin())
    window = np.zeros(len(scores), bool)
    window[start:stop] = True
    return window
