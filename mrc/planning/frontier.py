"""Cost against p99: the fleets that nothing beats on both, and the knee among them."""

import math

import numpy as np

from mrc.planning.evaluation import Plan
from mrc.planning.search import Search
from mrc.planning.space import Candidate, Space

_FLEET_SIZES, _STORAGES = 7, 4


def survey(search: Search, space: Space) -> list[Plan]:
    """A spread of fleet sizes, each with a few kinds of storage under the usual settings."""
    plans = []
    for gpu in search.usable_gpus(space):
        counts = search.node_counts(space, gpu)
        wanted = np.geomspace(counts[0], search.helpful_nodes(space, gpu), _FLEET_SIZES)
        for nodes in sorted({min(counts, key=lambda count: abs(count - goal)) for goal in wanted}):
            fleets = [next(Candidate(space, nodes, gpu, storage).variants()) for storage in search.storages(space)]
            fleets = [fleet for fleet in fleets if not search.bounds.wears_out(search.layout(fleet))] or fleets[:1]
            fleets.sort(key=lambda fleet: sum(tier.total_bytes for tier in search.layout(fleet).tiers))
            places = np.linspace(0, len(fleets) - 1, len(fleets) if len(counts) == 1 else _STORAGES)
            plans += [search.plan(fleets[place]) for place in np.unique(places.round().astype(int))]
    return plans


def undominated(plans: list[Plan]) -> list[Plan]:
    """From the cheapest to the quickest."""
    found: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: (plan.usd(), plan.p99_s)):
        if plan.meets(math.inf) and (not found or plan.p99_s < found[-1].p99_s):
            found.append(plan)
    return found


def knee(frontier: list[Plan]) -> Plan:
    """Where one more percent of cost first buys less than one percent of p99: the least product of the two."""
    return min(frontier, key=lambda plan: plan.usd() * plan.p99_s)


def quickest(plans: list[Plan]) -> Plan:
    """The cheapest within 2% of the best p99, among those that break least."""
    fewest = min((plan.is_overloaded, len(plan.broken)) for plan in plans)
    sound = [plan for plan in plans if (plan.is_overloaded, len(plan.broken)) == fewest]
    least_s = min(plan.p99_s for plan in sound)
    return min((plan for plan in sound if plan.p99_s <= 1.02 * least_s), key=Plan.usd)


def cheapest_or_quickest(search: Search, space: Space, target_s: float) -> Plan:
    return search.cheapest(space, target_s) or quickest(survey(search, space))
