"""Cost against p99: the fleets that nothing beats on both, and the knee among them."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from mrc.planning.boxes import Box
from mrc.planning.evaluation import Plan
from mrc.planning.search import Search
from mrc.planning.serving import Serving
from mrc.planning.space import NONE, Candidate, Space
from mrc.planning.targets import TTFT, Latencies

_STORAGES, _SURVEY_STEP = 4, 1.5
#: More nodes have stopped helping once a step gains less than this share of the latency.
_LEAST_GAIN = 0.02


def survey(search: Search, space: Space, serving: Serving) -> list[Plan]:
    """Ever larger fleets while that helps, each with a few kinds of storage under the usual settings."""
    plans: list[Plan] = []
    before_s = math.inf
    for counts in _growing(search, space, serving, _SURVEY_STEP):
        plans += (found := search.plan_all(_spread(search, space, serving, counts)))
        p99_s = min((plan.p99_s for plan in found if not plan.is_overloaded), default=math.inf)
        if before_s * (1 - _LEAST_GAIN) < p99_s <= 2 * found[0].floors_s[TTFT]:
            break
        before_s = p99_s
    return plans


def _growing(search: Search, space: Space, serving: Serving, step: float) -> Iterator[dict[str, tuple[int]]]:
    roles, factor, before = search.counts(space, serving), 1.0, None
    while True:
        counts = {
            name: (next((count for count in values if count >= values[0] * factor), values[-1]),)
            for name, values in roles.items()
        }
        if counts != before:
            yield counts
        if all(counts[name][0] == values[-1] for name, values in roles.items()):
            return
        before, factor = counts, factor * step


def _spread(search: Search, space: Space, serving: Serving, counts: dict[str, tuple[int]]) -> list[Candidate]:
    """From the least storage to the most."""
    usual = {
        tuple(size == NONE for _, size in design.storage): design for design in search.designs(space, serving)[::-1]
    }
    fleets = [fleet for design in usual.values() for fleet in Box.of(design, dict(counts), 0).fleets()]
    fleets.sort(key=search.prices.least_usd_per_s)
    places = np.linspace(0, len(fleets) - 1, len(fleets) if space.nodes and len(space.nodes) == 1 else _STORAGES)
    chosen = [fleets[place] for place in np.unique(places.round().astype(int))]
    return [fleet for fleet in chosen if not search.wears_out(fleet)] or fleets[:1]


def _lateness(plan: Plan, limits: Latencies) -> float:
    return max(plan.latencies_s[key] / limit_s for key, limit_s in (limits or {TTFT: 1}).items())


def undominated(plans: Iterable[Plan], limits: Latencies) -> list[Plan]:
    """From the cheapest to the quickest, of those that keep every limit but that on the fleet's TTFT."""
    found: list[Plan] = []
    others = {key: limit_s for key, limit_s in limits.items() if key != TTFT}
    for plan in sorted(plans, key=lambda plan: (plan.usd(), plan.p99_s)):
        if plan.meets(others) and (not found or plan.p99_s < found[-1].p99_s):
            found.append(plan)
    return found


def knee(frontier: list[Plan]) -> Plan:
    """Where one more percent of cost first buys less than one percent of p99: the least product of the two."""
    return min(frontier, key=lambda plan: plan.usd() * plan.p99_s)


def nearest(search: Search, space: Space, limits: Latencies) -> Plan:
    """For limits that no fleet keeps: the cheapest within 2% of the best latency, among those that break least."""

    def reach(serving: Serving) -> tuple[float, ...]:
        """Of those that are within reach, a plain one that is quick when idle."""
        bare, floors_s = search.bare(space, serving), search.idle(space, serving).floors_s
        lateness = max((floors_s[key] / limit_s for key, limit_s in limits.items()), default=0)
        is_plain = not serving.is_disaggregated and bare.params.attention_ranks == 1
        return search.lacks_room(space, serving), max(1, lateness), not is_plain, lateness

    plans: list[Plan] = []
    serving = min(space.servings, key=reach)
    for counts in reversed(list(_growing(search, space, serving, 2))):
        plans += (found := search.plan_all(_spread(search, space, serving, counts)))
        if (plan := _quickest(plans, limits)) not in found:
            break
    return plan


def _quickest(plans: list[Plan], limits: Latencies) -> Plan:
    fewest = min((plan.is_overloaded, len(plan.broken)) for plan in plans)
    sound = [plan for plan in plans if (plan.is_overloaded, len(plan.broken)) == fewest]
    least = min(_lateness(plan, limits) for plan in sound)
    return min((plan for plan in sound if _lateness(plan, limits) <= (1 + _LEAST_GAIN) * least), key=Plan.usd)
