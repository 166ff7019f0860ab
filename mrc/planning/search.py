"""Find the cheapest fleet that keeps some limits, by branch and bound over boxes of fleets.

Boxes are taken in order of the least that they can cost. If the richest fleet of a box, or an ideal that stands for it,
misses the limits by a clear margin, the box is dropped. Otherwise it is cut up, so that near misses are replayed one by
one. An exhaustive search drops only what `Bounds` rules out.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import NamedTuple

from mrc.catalog.system import TierConfig
from mrc.errors import MrcError
from mrc.fleet.layout import Layout
from mrc.fleet.loop.run import LRU
from mrc.options.serving import MOST_NODES, FleetOptions
from mrc.planning.bounds import Bounds
from mrc.planning.boxes import COUNTS, Box
from mrc.planning.evaluation import Evaluation, Plan, lacks_room
from mrc.planning.price_list import Factors, PriceList
from mrc.planning.replays import Job, Replays
from mrc.planning.serving import Serving
from mrc.planning.space import Candidate, Space
from mrc.planning.targets import Latencies, Service, out_of_reach
from mrc.planning.trials import AS_LOGGED, Conditions, Ideal, Trial

#: Tails are noisy, and more so between fleets of unlike size, whose routers place every request differently.
_MARGIN, _MARGIN_ACROSS_COUNTS = 1.5, 3.0
#: Batches make the last reply end later than on an idle node. A fleet loses at least this share of what a richer does.
_LATE_SHARE = 0.8
#: Boxes that cost no more than this share over the cheapest are replayed together, up to so many.
_ROUND_SHARE, _ROUND_BOXES = 0.02, 64
#: An ideal is replayed only in place of at least so many designs.
_LEAST_DESIGNS = 3
#: A search stops after replaying so many requests, which takes some minutes. Setting up a replay counts for some.
_MOST_REQUESTS, _SET_UP_REQUESTS = 30_000_000, 2000


class Found(NamedTuple):
    plan: Plan | None
    #: If the search was cut short, the least that a fleet it did not try can cost.
    untried_usd: float | None = None


class Search:
    def __init__(self, replays: Replays, *, exhaustive: bool = False) -> None:
        self.replays, self.replayer, self.exhaustive = replays, replays.replayer, exhaustive
        self.simulator, self.setup, self.bounds = self.replayer.simulator, self.replayer.setup, self.replayer.bounds
        self.prices, self.designs = PriceList(self.replayer), cache(Space.designs)
        #: The fleets that were replayed to the end on the trace itself.
        self.plans: dict[Trial, Plan] = {}
        self.was_cut_short = False

    def arguments(self, candidate: Candidate, **more: object) -> list[str]:
        """Those of `mrc simulate`, the candidate's first."""
        changes = candidate.changes() | more
        return FleetOptions(**{**changes, **self.setup.options.given, **changes}).to_arguments()

    def layout(self, candidate: Candidate) -> Layout:
        return self.replayer.layout(tuple(candidate.changes().items()))

    def bounds_of(self, layout: Layout) -> Bounds:
        return self.replayer.traffic(layout.system).bounds

    def bare(self, space: Space, serving: Serving) -> Layout:
        """One node of each role, with the least storage."""
        return self.layout(self.designs(space, serving)[0])

    def fits(self, space: Space, serving: Serving) -> bool:
        try:
            self.bare(space, serving)
        except MrcError:
            return False
        return True

    def lacks_room(self, space: Space, serving: Serving) -> bool:
        bare = self.bare(space, serving)
        return lacks_room(bare, self.bounds_of(bare))

    def wears_out(self, candidate: Candidate) -> bool:
        if not any(tier.hardware.rated_drive_writes_per_day for tier in self.tiers(candidate)):
            return False
        layout = self.layout(candidate)
        return self.bounds_of(layout).wears_out(layout)

    def tiers(self, candidate: Candidate) -> tuple[TierConfig, ...]:
        return self.replayer.with_tiers(candidate.tier_flags()).tiers

    def under(self, candidate: Candidate, conditions: Sequence[Conditions]) -> list[Evaluation]:
        return self._evaluate([trial_of(candidate, one) for one in conditions])

    def plan_all(self, candidates: Sequence[Candidate]) -> list[Plan]:
        evaluations = self._evaluate([trial_of(candidate) for candidate in candidates])
        return [self.note(candidate, found) for candidate, found in zip(candidates, evaluations, strict=True)]

    def _evaluate(self, trials: list[Trial]) -> list[Evaluation]:
        return [found for found in self.replays.run(list(map(Job, trials))) if isinstance(found, Evaluation)]

    def note(self, candidate: Candidate, evaluation: Evaluation) -> Plan:
        self.plans[trial_of(candidate)] = plan = Plan(**vars(evaluation), candidate=candidate)
        return plan

    def counts(self, space: Space, serving: Serving, lost_nodes: int = 0) -> dict[str, Sequence[int]]:
        """For each role, from the fewest nodes that could keep up."""
        bare = self.bare(space, serving)
        counts: dict[str, Sequence[int]] = {}
        bounds, front = self.bounds_of(bare), bare.params
        roles = (space.nodes, front.decode or front), (space.prefill_nodes, front if front.decode else None)
        for name, (given, params) in zip(COUNTS, roles, strict=True):
            if params is None:
                counts[name] = (0,)
            elif given is None:
                least = bounds.least_nodes(bare, params) + lost_nodes
                most = max(bounds.most_nodes(params) + lost_nodes, 2 * least)
                counts[name] = range(least, min(most, MOST_NODES // params.attention_ranks) + 1)
            else:
                counts[name] = tuple(nodes for nodes in given if nodes > lost_nodes)
        return counts

    def find(
        self,
        space: Space,
        limits: Latencies,
        *,
        also: Sequence[tuple[Conditions, Latencies]] = (),
        factors: Factors = (1, 1),
        known: Plan | None = None,
        lead: Serving | None = None,
    ) -> Found:
        """On the trace and `also` under other conditions, the hardest first. A `known` plan does all that.

        The answer is likely to have the serving `lead`.
        """
        tests = [*also, (AS_LOGGED, limits)]
        found = _BranchAndBound(self, space, tests, factors, known, exhaustive=False).run(lead)
        if self.exhaustive:
            found = _BranchAndBound(self, space, tests, factors, found.plan, exhaustive=True).run(lead)
        self.was_cut_short |= found.untried_usd is not None
        return found

    def cheapest(self, space: Space, limits: Latencies) -> Plan | None:
        return self.find(space, limits).plan


def trial_of(candidate: Candidate, conditions: Conditions = AS_LOGGED, ideal: Ideal | None = None) -> Trial:
    changes = {name: value for name, value in candidate.changes().items() if (name, ideal) != ("router", "any-router")}
    return Trial(tuple(changes.items()), conditions, ideal)


class _BranchAndBound:
    def __init__(
        self,
        search: Search,
        space: Space,
        tests: list[tuple[Conditions, Latencies]],
        factors: Factors,
        best: Plan | None,
        *,
        exhaustive: bool,
    ) -> None:
        self._search, self._space, self._tests, self._factors, self._best = search, space, tests, factors, best
        self._replays, self._exhaustive = search.replays, exhaustive
        self._queue: list[tuple[float, int, Box]] = []
        self._order = count()
        self._least_durations_s: dict[Serving, float] = {}
        #: The counts at which each ideal came near the limits.
        self._near: dict[object, list[tuple[int, int]]] = defaultdict(list)

    def run(self, lead: Serving | None) -> Found:
        """The likeliest servings are searched first. Most others then need only the largest fleet that costs less."""
        ranks = {serving: rank for serving in self._space.servings if (rank := self._rank(serving))}
        servings = sorted(ranks, key=ranks.__getitem__)
        leads = [lead] if lead in servings else servings[:1]
        # Prompts slow decoding down, unless they have nodes of their own.
        if lead not in servings and any(key.measure == "tpot" for key in self._tests[-1][1]):
            leads += [one for one in servings if one.is_disaggregated and one not in leads][:1]
        requests = len(self._search.bounds.workload.steps) + _SET_UP_REQUESTS
        most_replays, before = max(_ROUND_BOXES, _MOST_REQUESTS // requests), self._replays.count
        for group, share in (leads, 0.5), ([one for one in servings if one not in leads], 1):
            for serving in group:
                self._open(serving)
            self._explore(math.inf if self._exhaustive else before + share * most_replays)
        is_cut_short = self._queue and self._is_cheaper(self._queue[0][0])
        return Found(self._best, self._queue[0][0] if is_cut_short else None)

    def _explore(self, last_replay: float) -> None:
        replays = self._replays
        while self._queue and self._is_cheaper(lowest_usd := self._queue[0][0]) and replays.count < last_replay:
            waiting: list[tuple[Box, Job]] = []
            most_usd = lowest_usd * (1 + _ROUND_SHARE)
            while self._queue and self._queue[0][0] <= most_usd and len(waiting) < _ROUND_BOXES:
                floor_usd, _, box = heapq.heappop(self._queue)
                if self._is_cheaper(floor_usd) and (step := self._advance(box)):
                    waiting.append(step)
            replays.run([job for _, job in waiting])
            for box, _ in waiting:
                if step := self._advance(box, is_probed=True):
                    self._push(step[0])

    def _is_cheaper(self, usd: float) -> bool:
        """Ties go to the fleet that was found first, which has the usual settings."""
        return self._best is None or usd < self._best.usd(*self._factors) * (1 - 1e-9)

    def _usd_per_s(self, candidate: Candidate) -> float:
        return self._search.prices.least_usd_per_s(candidate, self._factors)

    def _push(self, box: Box) -> None:
        heapq.heappush(self._queue, (self._usd_per_s(box.corner(0)) * box.duration_s, next(self._order), box))

    def _rank(self, serving: Serving) -> tuple[bool, bool, float] | None:
        """The likeliest are plain and do the trace's work cheaply. None for one that keeps the limits at no size."""
        search, limits = self._search, self._tests[-1][1]
        bare = search.bare(self._space, serving)
        bounds = search.bounds_of(bare)
        floors_s = bounds.idle_on(bare).floors_s
        if out_of_reach(floors_s, limits) or lacks_room(bare, bounds):
            return None
        nearness = max((floors_s[key] / limit_s for key, limit_s in limits.items()), default=0)
        node_s = sum(bounds.least_work_s(side) for side in (bare.params, bare.params.decode) if side)
        work_usd = node_s * bare.node.gpu_count * bare.node.gpu.usd_per_hour
        return serving.is_disaggregated, bare.params.attention_ranks > 1, work_usd * (1 + nearness)

    def _open(self, serving: Serving) -> None:
        search, space = self._search, self._space
        bare = search.bare(space, serving)
        counts = search.counts(space, serving, max(conditions.lost_nodes for conditions, _ in self._tests))
        if all(counts.values()):
            self._least_durations_s[serving] = duration_s = search.bounds_of(bare).idle_on(bare).duration_s
            self._push_all(sorted(search.designs(space, serving), key=self._usd_per_s), counts, duration_s, "any-router")

    def _push_all(
        self, designs: Sequence[Candidate], counts: dict[str, Sequence[int]], duration_s: float, ideal: Ideal | None
    ) -> None:
        if ideal and len(designs) >= _LEAST_DESIGNS and not self._exhaustive:
            self._push(Box(tuple(designs), dict(counts), duration_s, ideal))
        else:
            for design in designs:
                self._push(Box.of([design], counts, duration_s))

    def _advance(self, box: Box, *, is_probed: bool = False) -> tuple[Box, Job] | None:
        """Settle the box, or else return the replay that it waits for."""
        if box.designs[0].serving not in self._least_durations_s:
            return None
        if not (is_probed or self._replays.done.get(trial_of(box.corner(-1), self._tests[0][0], box.ideal))):
            box = box.within(lambda fleet: self._is_cheaper(self._usd_per_s(fleet) * box.duration_s))
        # Until some fleet sets a ceiling, the richest of a wide box is far too large to tell anything.
        if (is_unbounded := box.is_wide and not self._best) or (self._exhaustive and not self._serves_alike(box)):
            for part in box.start_and_rest() if is_unbounded else box.halves(self._usd_per_s):
                self._push(part)
            return None
        richest, margin = box.corner(-1), self._margin(box)
        jobs = [Job(trial_of(richest, conditions, box.ideal), limits, margin) for conditions, limits in self._tests]
        known = [self._replays.known(job) for job in jobs]
        for job, service in zip(jobs, known, strict=True):
            if service and out_of_reach(service.floors_s, job.limits):
                del self._least_durations_s[richest.serving]
                return None
            if service and service.miss_factor(job.limits) > margin:
                return None
        if None not in known:
            self._settle(box, [service for service in known if service])
            return None
        return None if not box.ideal and self._search.wears_out(richest) else (box, jobs[known.index(None)])

    def _serves_alike(self, box: Box) -> bool:
        """Whether its fleets differ only in tiers that would never evict."""
        if box.is_single or box.spans_counts:
            return box.is_single
        layout = self._search.layout(box.corner(0))
        spanned = (tier.params for tier in layout.tiers if len(box.axes.get(tier.name, ())) > 1)
        keys = layout.workload.steps.key_count
        return all(tier.policy == LRU and tier.capacity * tier.evict_at > keys for tier in spanned)

    def _margin(self, box: Box) -> float:
        if box.ideal is None and (box.is_single or self._exhaustive):
            return 1.0
        return _MARGIN_ACROSS_COUNTS if box.spans_counts and box.ideal != "any-router" else _MARGIN

    def _settle(self, box: Box, services: list[Service]) -> None:
        """Its richest fleet has come near the limits in every test."""
        richest, logged = box.corner(-1), services[-1]
        if isinstance(logged, Evaluation):
            plan, tests = self._search.note(richest, logged), zip(services, self._tests, strict=True)
            holds = all(isinstance(found, Evaluation) and found.meets(limits) for found, (_, limits) in tests)
            self._best = plan if holds and self._is_cheaper(plan.usd(*self._factors)) else self._best
        least_s = self._least_durations_s[richest.serving]
        box = replace(box, duration_s=max(box.duration_s, least_s + _LATE_SHARE * ((logged.duration_s or 0) - least_s)))
        if box.ideal:
            near, poorest = self._near[richest.serving, box.ideal, richest.router], box.corner(0)
            near.append((richest.nodes, richest.prefill_nodes))
            # Once its poorest fleet is known to come near, the ideal can rule out no part of the box.
            if any(nodes <= poorest.nodes and prefill <= poorest.prefill_nodes for nodes, prefill in near):
                for designs, ideal in self._parts(box):
                    self._push_all(designs, box.counts, box.duration_s, ideal)
                return
        for half in [] if box.is_single else box.halves(self._usd_per_s):
            self._push(half)

    def _parts(self, box: Box) -> Iterator[tuple[Sequence[Candidate], Ideal | None]]:
        """Under each router, one ideal stands for the designs whose nodes share a tier, and another for the rest."""
        if box.ideal != "any-router" or not box.corner(-1).has_routing:
            yield box.designs, None
            return
        groups = defaultdict(list)
        for design in box.designs:
            groups[design.router, all(map(_is_a_nodes_own, self._search.tiers(design)))].append(design)
        for (_, is_apart), designs in groups.items():
            yield designs, "per-node" if is_apart else "shared"


def _is_a_nodes_own(tier: TierConfig) -> bool:
    return tier.hardware.scope == "node" and not (tier.hardware.borrows or tier.backing)
