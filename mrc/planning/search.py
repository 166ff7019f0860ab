"""What the searches of one plan share: its replays, and each fleet's layout, price and arguments."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from mrc.catalog.system import System, TierConfig
from mrc.errors import MrcError
from mrc.fleet.layout import Layout
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.options.serving import MOST_NODES, FleetOptions
from mrc.planning.bounds import Bounds, Idle
from mrc.planning.boxes import COUNTS
from mrc.planning.evaluation import Evaluation, Plan, lacks_room
from mrc.planning.price_list import PriceList
from mrc.planning.replays import Job, Replays
from mrc.planning.result import PlannedFleet
from mrc.planning.serving import Serving
from mrc.planning.space import Candidate, Space
from mrc.planning.targets import Latencies
from mrc.planning.trials import AS_LOGGED, BEST_ROUTER, Conditions, Ideal, Trial


class Search:
    def __init__(self, replays: Replays, *, exhaustive: bool = False) -> None:
        self.replays, self.replayer, self.exhaustive = replays, replays.replayer, exhaustive
        self.simulator, self.setup, self.bounds = self.replayer.simulator, self.replayer.setup, self.replayer.bounds
        self.prices, self.designs = PriceList(self.replayer), cache(Space.designs)
        #: The fleets that were replayed to the end on the trace itself.
        self.plans: dict[Space, dict[Trial, Plan]] = defaultdict(dict)
        self.was_cut_short = False

    def options(self, candidate: Candidate, **more: object) -> FleetOptions:
        """Those of `mrc simulate`, the candidate's first."""
        changes = candidate.changes() | more
        return FleetOptions(**{**changes, **self.setup.options.given, **changes})

    def arguments(self, candidate: Candidate, **more: object) -> list[str]:
        return self.options(candidate, **more).to_arguments()

    def describe(self, plan: Plan, limits: Latencies) -> PlannedFleet:
        arguments = self.arguments(plan.candidate)
        return {**plan.figures, "meets_target": plan.meets(limits), "broken": plan.broken, "simulate_args": arguments}

    def layout(self, candidate: Candidate) -> Layout:
        return self.replayer.layout(tuple(candidate.changes().items()))

    def bounds_of(self, layout: Layout) -> Bounds:
        return self.replayer.traffic(layout.system).bounds

    def bare(self, space: Space, serving: Serving) -> Layout:
        """The fewest nodes that can be laid out, with the least storage."""
        return self.layout(self.designs(space, serving)[0]._replace(nodes=self._logged_nodes(space) or 1))

    def _logged_nodes(self, space: Space) -> int:
        """Those that the recorded router needs, if the space has it."""
        return len(self.bounds.workload.trace.labels("node")[1]) * space.is_recorded

    def fits(self, space: Space, serving: Serving) -> bool:
        try:
            self.bare(space, serving)
        except MrcError:
            return False
        return True

    def idle(self, space: Space, serving: Serving) -> Idle:
        bare = self.bare(space, serving)
        return self.bounds_of(bare).idle(bare.params)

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

    def run(self, system: System, simulator: Simulator) -> SimulationRun:
        """Of a fleet or a trace outside the search."""
        self.replays.on_replay()
        return simulator.run(system)

    def under(self, candidate: Candidate, conditions: Sequence[Conditions]) -> list[Evaluation]:
        return self._evaluate([trial_of(candidate, one) for one in conditions])

    def plan_all(self, candidates: Sequence[Candidate]) -> list[Plan]:
        evaluations = self._evaluate([trial_of(candidate) for candidate in candidates])
        return [self.note(candidate, found) for candidate, found in zip(candidates, evaluations, strict=True)]

    def _evaluate(self, trials: list[Trial]) -> list[Evaluation]:
        return [found for found in self.replays.run(list(map(Job, trials))) if isinstance(found, Evaluation)]

    def note(self, candidate: Candidate, evaluation: Evaluation) -> Plan:
        self.plans[candidate.space][trial_of(candidate)] = plan = Plan(**vars(evaluation), candidate=candidate)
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
        if logged := self._logged_nodes(space):
            counts["nodes"] = tuple(nodes for nodes in space.nodes or () if nodes >= logged) or (logged,)
        return counts


def trial_of(candidate: Candidate, conditions: Conditions = AS_LOGGED, ideal: Ideal | None = None) -> Trial:
    changes = candidate.changes() | ({"router": BEST_ROUTER} if ideal == "any-router" else {})
    return Trial(tuple(changes.items()), conditions, ideal)
