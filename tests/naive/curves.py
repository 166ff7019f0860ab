"""Reuse distances and the optimum, one block at a time."""

import functools
import itertools
import math


def stack_distances(steps):
    """For each use of each step, the size of all from the top of the LRU stack down to it, or None."""
    stack, distances = [], []
    for step in steps:
        depths = dict(zip((use.key for use in stack), itertools.accumulate(use.size for use in stack), strict=True))
        distances.append([depths.get(use.key) for use in step.uses])
        newest_first = step.uses if step.stored_tokens is not None else step.uses[::-1]
        keys = {use.key for use in step.uses}
        stack = newest_first + [use for use in stack if use.key not in keys]
    return distances


def optimum(steps, capacity, first_scored=0, ttl_us=None):
    """The worth hit by each use of each step, dropping after each step what is needed last."""

    def need(key, last):
        for index in range(last + 1, len(steps)):
            for position, use in enumerate(steps[index].uses):
                if use.key == key:
                    alive = ttl_us is None or steps[index].time_us - steps[last].time_us < ttl_us
                    return (index, position) if use.worth and index >= first_scored and alive else None
        return None

    held, hits = {}, []
    for index, step in enumerate(steps):
        hits.append([use.worth * (use.key in held) for use in step.uses])
        held |= {use.key: need(use.key, index) for use in step.uses}
        held = {key: held[key] for key in sorted(filter(held.get, held), key=held.get)[:capacity]}
    return hits


def pfoo_lower(steps, capacity):
    """How many reuses a budget of capacity x steps buys, cheapest first."""
    last, prices = {}, []
    for index, step in enumerate(steps):
        prices += [use.size * (index - last[use.key]) for use in step.uses if use.key in last and use.size <= capacity]
        last |= {use.key: index for use in step.uses}
    return sum(spent <= capacity * (len(steps) - 1) for spent in itertools.accumulate(sorted(prices)))


def best_by_search(steps, capacity):
    """The most hits of any schedule that does not prefetch, by trying them all."""
    sizes = {use.key: use.size for step in steps for use in step.uses}

    @functools.cache
    def best(index, held):
        if index == len(steps):
            return 0
        uses = steps[index].uses
        found = [use for use in uses if use.worth and use.key in held]
        if steps[index].stored_tokens is not None:
            found = list(itertools.takewhile(lambda use: use.worth and use.key in held, uses))
        pool = held | {use.key for use in uses}
        subsets = itertools.chain.from_iterable(itertools.combinations(pool, n) for n in range(len(pool) + 1))
        fitting = [frozenset(kept) for kept in subsets if sum(sizes[key] for key in kept) <= capacity]
        return len(found) + max(best(index + 1, kept) for kept in fitting)

    return best(0, frozenset())


def mean_working_set(steps, window_us, tick_us):
    """The distinct size in a window, averaged over windows that end in the middle of each tick."""
    ends = range(window_us + tick_us // 2, steps[-1].time_us, tick_us)
    inside = [
        {use.key: use.size for step in steps if end - window_us < step.time_us <= end for use in step.uses}
        for end in ends
    ]
    return math.fsum(sum(sizes.values()) for sizes in inside) / len(ends)
