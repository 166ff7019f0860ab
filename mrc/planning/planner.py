"""The fleets that a plan names: the cheapest, the recommended one, and those that they are compared with."""

from dataclasses import replace
from functools import cached_property

from mrc.options.commands import PlanOptions
from mrc.planning import frontier
from mrc.planning.branch_and_bound import find
from mrc.planning.evaluation import Plan
from mrc.planning.margin import Recommender
from mrc.planning.search import Search
from mrc.planning.serving import Serving
from mrc.planning.space import Candidate, Space, varied_dimensions
from mrc.planning.targets import TTFT, limits_of

#: The last is named for a fleet that needs no router.
_CACHE_AWARE_ROUTERS = ("sticky", "cache-aware", "kv-aware")


class Planner:
    def __init__(self, search: Search, space: Space, options: PlanOptions) -> None:
        self.search, self.options, base = search, options, space.base
        targets_s = ((targets or {}).get("*") for targets in (options.ttft_p99_s, options.tpot_p99_s))
        #: The knee, which stands in for a target, joins the limits on the trace itself but is no promise beyond it.
        self.limits = self.promised = limits_of(base, *targets_s)
        self.is_knee, reference = not (options.ttft_p99_s or options.tpot_p99_s), self._reference(space)
        if space.nodes is None and "nodes" not in varied_dimensions(options):
            space = replace(space, nodes=(self._cheapest_or_nearest(reference).candidate.nodes,))
        self.space = space
        knee = self._knee() if self.is_knee else None
        self.limits = {**self.limits, TTFT: knee.p99_s} if knee else self.limits
        found, self.untried_usd = find(search, space, self.limits, known=knee)
        self.best = found or frontier.nearest(search, space, self.limits)
        self._neighbours(self.best, (1, 2))
        self.best, self.recommender = self._cheapest_tried(), self.recommender_for(space, search)
        self.recommended = self.recommender.recommend(self.best) if self.best.meets(self.limits) else None
        self.best, self.tried = self._cheapest_tried(), list(search.plans[space].values())
        if options.current is not None and (base.nodes or base.nodes_by_hour):
            # A count of 0 keeps the system's own, which may go by the hour.
            current = Candidate(reference, reference.servings[0], 0 if base.nodes_by_hour else base.nodes or 0)
            (self.baseline,) = search.plan_all([current])
        else:
            self.baseline = self._cheapest_or_nearest(reference)

    @property
    def chosen(self) -> Plan:
        """The fleet that the plan leads with."""
        return self.recommended.plan if self.recommended else self.best

    def _cheapest_tried(self) -> Plan:
        """A fleet that was replayed for another purpose may beat the search's."""
        meeting = [plan for plan in self.search.plans[self.space].values() if plan.meets(self.limits)]
        return min([self.best] * self.best.meets(self.limits) + meeting, key=Plan.usd, default=self.best)

    def recommender_for(self, space: Space, search: Search) -> Recommender:
        margins = (0.0, 0) if space.is_recorded else (self.options.confidence, self.options.spare)
        return Recommender(search, space, self.limits, self.promised, *margins)

    @cached_property
    def without_offload(self) -> Plan | None:
        """The cheapest HBM-only fleet behind a cache-aware router. It has prefill nodes only where the plan does."""
        may_split = self.best.candidate.serving.is_disaggregated or self.chosen.candidate.serving.is_disaggregated
        space = self.space.hbm_only(_CACHE_AWARE_ROUTERS, self.space.servings)
        servings = (one for one in space.servings if may_split or not one.is_disaggregated)
        usable = tuple(serving for serving in servings if self.search.fits(space, serving))
        return find(self.search, replace(space, servings=usable), self.limits).plan

    @cached_property
    def recommended_without_offload(self) -> Plan | None:
        """The same with the plan's margin, where the plan is compared with that and the checks are not skipped."""
        is_compared = self.options.trust and not (self.is_knee or self.has_sound_current or self.space.is_recorded)
        if not (is_compared and self.recommended and self.without_offload):
            return None
        recommender = self.recommender_for(self.without_offload.candidate.space, self.search)
        found = recommender.recommend(self.without_offload)
        return found.plan if found and found.meeting >= self.recommended.meeting else None

    @property
    def has_sound_current(self) -> bool:
        return self.options.current is not None and self.baseline.meets(self.limits)

    def _reference(self, space: Space) -> Space:
        """The current system, or else HBM-only nodes behind a round-robin router."""
        if self.options.current is None:
            return space.hbm_only(["round-robin"], _plainest(space))
        own = Serving(is_disaggregated=bool(space.base.prefill_nodes))
        return Space(space.base, None, (space.base.prefill_nodes,), (own,), prices=space.prices)

    def _cheapest_or_nearest(self, space: Space) -> Plan:
        return find(self.search, space, self.limits).plan or frontier.nearest(self.search, space, self.limits)

    def _knee(self) -> Plan | None:
        """Among the plainest replicas on each GPU. The search then finds the cheapest fleet that is as quick."""
        knee, surveys = None, (frontier.survey(self.search, self.space, serving) for serving in _plainest(self.space))
        plans = [plan for survey in surveys for plan in survey]
        # The survey is coarse, and the knee may lie between its fleets.
        while (sound := frontier.undominated(plans, self.limits)) and knee is not frontier.knee(sound):
            knee = frontier.knee(sound)
            plans += self._neighbours(knee, (-1, 1, 2))
        return knee

    def _neighbours(self, plan: Plan, steps: tuple[int, ...]) -> list[Plan]:
        """The same on a few other numbers of nodes."""
        fleet = plan.candidate
        counts = self.search.counts(self.space, fleet.serving)["nodes"]
        others = [fleet.nodes + step for step in steps if fleet.nodes + step in counts]
        return self.search.plan_all([fleet._replace(nodes=nodes) for nodes in others])


def _plainest(space: Space) -> list[Serving]:
    """On each GPU, the system's own if that can run."""
    ordered = sorted(space.servings, key=lambda one: (one.is_disaggregated, len(one.changes())))
    return [next(one for one in ordered if one.gpu == gpu) for gpu in dict.fromkeys(one.gpu for one in space.servings)]
