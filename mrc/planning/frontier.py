"""Cost against p99: the fleets that nothing beats on both, and the knee among them."""

import math

import numpy as np

from mrc.planning.judge import Verdict
from mrc.planning.search import Search
from mrc.planning.space import Candidate, Space

_FLEET_SIZES, _STORAGES = 7, 4

Point = tuple[Candidate, Verdict]


def survey(search: Search, space: Space) -> list[Point]:
    """A spread of fleet sizes, each with a few kinds of storage under the usual settings."""
    points = []
    for gpu in search.usable_gpus(space):
        counts = search.node_counts(space, gpu)
        wanted = np.geomspace(counts[0], search.helpful_nodes(space, gpu), _FLEET_SIZES)
        for nodes in sorted({min(counts, key=lambda count: abs(count - goal)) for goal in wanted}):
            options = [next(space.variants(Candidate(nodes, gpu, sizes))) for sizes in search.useful_storages(space)]
            options = [
                option for option in options if not search.bounds.wears_out(search.layout(space, option))
            ] or options[:1]
            options.sort(key=lambda option: sum(tier.total_bytes for tier in search.layout(space, option).placed))
            places = (
                np.linspace(0, len(options) - 1, len(options) if len(counts) == 1 else _STORAGES).round().astype(int)
            )
            points += [(options[place], search.verdict(space, options[place])) for place in np.unique(places)]
    return points


def undominated(points: list[Point]) -> list[Point]:
    """From the cheapest to the quickest."""
    found: list[Point] = []
    for point in sorted(points, key=lambda point: (point[1].usd(), point[1].p99_s)):
        if point[1].meets(math.inf) and (not found or point[1].p99_s < found[-1][1].p99_s):
            found.append(point)
    return found


def knee(frontier: list[Point]) -> Point:
    """Where one more percent of cost first buys less than one percent of p99: the least product of the two."""
    return min(frontier, key=lambda point: point[1].usd() * point[1].p99_s)


def quickest(points: list[Point]) -> Point:
    """The cheapest within 2% of the best p99, among those that break least."""

    def faults(verdict: Verdict) -> tuple[bool, int]:
        return verdict.is_overloaded, len(verdict.broken)

    fewest = min(faults(verdict) for _, verdict in points)
    sound = [point for point in points if faults(point[1]) == fewest]
    least_s = min(verdict.p99_s for _, verdict in sound)
    return min((point for point in sound if point[1].p99_s <= 1.02 * least_s), key=lambda point: point[1].usd())
