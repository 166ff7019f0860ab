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

import numpy as np

from mrc.catalog.system import TierConfig
from mrc.fleet.loop.run import LRU
from mrc.planning.boxes import Box
from mrc.planning.evaluation import Evaluation, Plan, lacks_room
from mrc.planning.price_list import Factors
from mrc.planning.replays import Job
from mrc.planning.search import Search, trial_of
from mrc.planning.serving import Serving
from mrc.planning.space import Candidate, Space
from mrc.planning.targets import Latencies, Service, out_of_reach
from mrc.planning.trials import AS_LOGGED, Conditions, Ideal

#: Tails are noisy, and more so over few requests: the margin is the first of these and the second over their root.
_BASE_MARGIN, _NOISE = 1.3, 22
_MARGINS = 1.5, 3.0
#: Routers place every request differently in fleets of unlike size.
_ACROSS_COUNTS = 2
#: The margin in a search that has grown long, once this factor of more nodes has not helped.
_FLAT_MARGIN, _FAR_FEWER = 1.15, 1.4
#: Batches make the last reply end later than on an idle node. A fleet loses at least this share of what a richer does.
_LATE_SHARE = 0.8
#: Boxes that cost no more than this share over the cheapest are replayed together, up to so many.
_ROUND_SHARE, _ROUND_BOXES = 0.02, 64
_ROUTER_TIE_SHARE = 0.002
#: An ideal is replayed only in place of at least so many designs.
_LEAST_DESIGNS = 3
#: A search stops after replaying so many requests, which takes some minutes, but within these numbers of replays.
_MOST_REQUESTS, _REPLAYS = 30_000_000, (150, 2000)
#: The likeliest servings have so many replays before the others are tried too.
_LEAD_REPLAYS = 60


class Found(NamedTuple):
    plan: Plan | None
    #: If the search was cut short, the least that a fleet it did not try can cost.
    untried_usd: float | None = None

    @property
    def gap_share(self) -> float | None:
        """How much less than `plan` a fleet that was not tried could cost. None if there is none to compare with."""
        if self.untried_usd is None:
            return 0.0
        return max(0.0, 1 - self.untried_usd / self.plan.usd()) if self.plan else None


def find(
    search: Search,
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
    found = _BranchAndBound(search, space, tests, factors, known, exhaustive=False).run(lead)
    if search.exhaustive:
        found = _BranchAndBound(search, space, tests, factors, found.plan, exhaustive=True).run(lead)
    search.was_cut_short |= found.untried_usd is not None
    return found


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
        self._first_replay = search.replays.count
        self._queue: list[tuple[float, int, Box]] = []
        self._order, self._leads = count(), list[Serving]()
        self._previews, hour = cache(self._preview), search.bounds.busiest_hour
        requests = len(search.bounds.rows) if hour is None else hour.sum()
        self._clear_miss = float(np.clip(_BASE_MARGIN + _NOISE / math.sqrt(requests), *_MARGINS))
        self._least_durations_s: dict[Serving, float] = {}
        #: The counts at which each ideal came near the limits.
        self._near: dict[object, list[tuple[int, int]]] = defaultdict(list)
        #: The near misses of each design, by its number of nodes.
        self._misses: dict[object, dict[int, float]] = defaultdict(dict)

    def run(self, lead: Serving | None) -> Found:
        """The likeliest servings are searched first. Most others then need only the largest fleet that costs less."""
        ranks = {serving: rank for serving in self._space.servings if (rank := self._rank(serving))}
        servings = sorted(ranks, key=ranks.__getitem__)
        self._leads = leads = [lead] if lead in servings else servings[:1]
        # Prompts slow decoding down, unless they have nodes of their own.
        if lead not in servings and any(key.measure == "tpot" for key in self._tests[-1][1]):
            leads += [one for one in servings if one.is_disaggregated and one not in leads][:1]
        most_replays = int(np.clip(_MOST_REQUESTS // len(self._search.bounds.workload.steps), *_REPLAYS))
        others = [serving for serving in servings if serving not in leads]
        for group, replays in (leads, _LEAD_REPLAYS), (others, math.inf if self._exhaustive else most_replays):
            for serving in group:
                self._open(serving)
            self._explore(self._first_replay + replays)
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

    def _is_better(self, plan: Plan) -> bool:
        """For a margin, the same hardware keeps the usual router, though another may finish a moment sooner."""
        usd, best = plan.usd(*self._factors), self._best or plan
        is_alike = plan is not best and plan.candidate._replace(router=best.candidate.router) == best.candidate
        if is_alike and len(self._tests) > 1 and math.isclose(usd, best.usd(*self._factors), rel_tol=_ROUTER_TIE_SHARE):
            routers = [design.router for design in self._search.designs(self._space, plan.candidate.serving)]
            return routers.index(plan.candidate.router) < routers.index(best.candidate.router)
        return self._is_cheaper(usd)

    def _usd_per_s(self, candidate: Candidate) -> float:
        return self._search.prices.least_usd_per_s(candidate, self._factors)

    def _push(self, box: Box) -> None:
        heapq.heappush(self._queue, (self._usd_per_s(box.corner(0)) * box.duration_s, next(self._order), box))

    def _rank(self, serving: Serving) -> tuple[bool, bool, float] | None:
        """The likeliest are plain and do the trace's work cheaply. None for one that keeps the limits at no size."""
        search, limits = self._search, self._tests[-1][1]
        bare = search.bare(self._space, serving)
        bounds = search.bounds_of(bare)
        floors_s = bounds.idle(bare.params).floors_s
        if out_of_reach(floors_s, limits) or lacks_room(bare, bounds):
            return None
        nearness = max((floors_s[key] / limit_s for key, limit_s in limits.items()), default=0)
        node_s = sum(bounds.least_work_s(side) for side in (bare.params, bare.params.decode) if side)
        work_usd = node_s * self._usd_per_s(search.designs(self._space, serving)[0])
        return serving.is_disaggregated, bare.params.attention_ranks > 1, work_usd * (1 + nearness)

    def _open(self, serving: Serving) -> None:
        search, space = self._search, self._space
        counts = search.counts(space, serving, max(conditions.lost_nodes for conditions, _ in self._tests))
        if all(counts.values()):
            self._least_durations_s[serving] = duration_s = search.idle(space, serving).duration_s
            self._push_all(
                sorted(search.designs(space, serving), key=self._usd_per_s), counts, duration_s, "any-router"
            )

    def _push_all(
        self, designs: Sequence[Candidate], counts: dict[str, Sequence[int]], duration_s: float, ideal: Ideal | None
    ) -> None:
        # An unbounded cache says little of fleets that have only HBM.
        has_tiers = any(design.outer_tiers() for design in designs)
        if ideal and has_tiers and len(designs) >= _LEAST_DESIGNS and not self._exhaustive:
            self._push(Box(tuple(designs), dict(counts), duration_s, ideal))
        else:
            for design in designs:
                self._push(Box.of(design, counts, duration_s))

    def _advance(self, box: Box, *, is_probed: bool = False) -> tuple[Box, Job] | None:
        """Settle the box, or else return the replay that it waits for."""
        if box.designs[0].serving not in self._least_durations_s:
            return None
        if not (is_probed or self._replays.done.get(trial_of(box.corner(-1), self._tests[0][0], box.ideal))):
            box = box.within(lambda fleet: self._is_cheaper(self._usd_per_s(fleet) * box.duration_s))
        # Until the likeliest servings have set a ceiling, the richest of a wide box is too large to tell anything.
        is_unbounded = box.is_wide and (not self._best or box.designs[0].serving in self._leads)
        if is_unbounded or (not self._serves_alike(box) if self._exhaustive else self._is_far_too_rich(box)):
            for part in box.start_and_rest() if is_unbounded else box.halves(self._usd_per_s):
                self._push(part)
            return None
        richest, jobs = box.corner(-1), self._jobs(box)
        known = {job.trial.conditions: self._replays.known(job) for job, _ in jobs}
        for job, _ in jobs:
            if not (service := known[job.trial.conditions]):
                continue
            if out_of_reach(service.floors_s, job.limits) and not job.trial.conditions.is_peak:
                del self._least_durations_s[richest.serving]
                return None
            if self._is_ruled_out(box, job, service.miss_factor(job.limits)):
                return None
        if missing := [job for job, is_needed in jobs if is_needed and not known[job.trial.conditions]]:
            return None if not box.ideal and self._search.wears_out(richest) else (box, missing[0])
        self._settle(box, known)
        return None

    def _is_far_too_rich(self, box: Box) -> bool:
        """The most nodes of both roles at once may cost twice the ceiling, and then rule nothing out."""
        if not all(len(values) > 1 for values in box.counts.values()):
            return False
        most_nodes = box.corner(0, **{name: values[-1] for name, values in box.counts.items()})
        return not self._is_cheaper(self._usd_per_s(most_nodes) * box.duration_s / _FAR_FEWER)

    def _jobs(self, box: Box) -> list[tuple[Job, bool]]:
        """For its richest fleet, the quickest first, and whether each is worth a replay.

        A fleet by itself must pass all. A box needs only the hardest test, and under the best router also the trace
        itself, which tells how long its fleets are paid for.
        """
        richest, margin, jobs = box.corner(-1), self._margin(box), []
        needs_all = self._exhaustive or (box.is_single and not box.ideal)
        for place, (conditions, limits) in enumerate(self._tests):
            preview = None if self._exhaustive else self._previews(richest.serving, place)
            if preview:
                job = Job(trial_of(richest, preview, box.ideal), limits, max(margin, self._clear_miss))
                jobs.append((job, needs_all or place == 0))
            is_timing = box.ideal == "any-router" and conditions == AS_LOGGED
            job = Job(trial_of(richest, conditions, box.ideal), limits, margin)
            jobs.append((job, needs_all or is_timing or (place == 0 and not preview)))
        return sorted(jobs, key=lambda pair: not pair[0].trial.conditions.is_peak)

    def _preview(self, serving: Serving, test: int) -> Conditions | None:
        """The busiest hour of a long trace, if that is a fair test."""
        bare, (conditions, limits) = self._search.bare(self._space, serving), self._tests[test]
        if not (limits and (peak := self._search.replayer.peak(bare.system, conditions.sample))):
            return None
        floors_s = peak.bounds.idle(peak.simulator.lay_out(bare.system).params).floors_s
        return None if out_of_reach(floors_s, limits) else conditions._replace(is_peak=True)

    def _is_ruled_out(self, box: Box, job: Job, miss_factor: float) -> bool:
        """By the miss of its richest fleet. Where far fewer nodes missed about as narrowly, there is little noise."""
        if miss_factor <= 1 or miss_factor > (job.margin or 1):
            return miss_factor > 1
        richest = box.corner(-1)
        nodes = richest.nodes + richest.prefill_nodes
        misses = self._misses[richest._replace(nodes=0, prefill_nodes=0), box.ideal, job.trial.conditions]
        misses[nodes] = miss_factor
        is_long = self._replays.count - self._first_replay > _LEAD_REPLAYS
        for before in (factor for fewer, factor in misses.items() if fewer * _FAR_FEWER <= nodes):
            is_flat = is_long and miss_factor > _FLAT_MARGIN and before <= miss_factor * _FLAT_MARGIN
            if is_flat or math.isclose(miss_factor, before, rel_tol=1e-3):
                return True
        return box.ideal is None and self._serves_alike(box)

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
        return self._clear_miss * (_ACROSS_COUNTS if box.spans_counts and box.ideal != "any-router" else 1)

    def _settle(self, box: Box, services: dict[Conditions, Service | None]) -> None:
        """Its richest fleet has come near the limits wherever it was replayed."""
        richest, logged = box.corner(-1), services[AS_LOGGED]
        if isinstance(logged, Evaluation):
            plan, tests = self._search.note(richest, logged), ((services[one], limits) for one, limits in self._tests)
            holds = all(isinstance(found, Evaluation) and found.meets(limits) for found, limits in tests)
            self._best = plan if holds and self._is_better(plan) else self._best
        if logged and logged.duration_s:
            least_s = self._least_durations_s[richest.serving]
            box = replace(box, duration_s=max(box.duration_s, least_s + _LATE_SHARE * (logged.duration_s - least_s)))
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
        """Under each router, one ideal stands for the designs with a shared tier, and another for the rest."""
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
