"""The cheapest fleet that also holds on resampled traffic and with nodes lost, and what slower GPUs would do to it."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from mrc.fleet.caveats import expected_error
from mrc.planning.branch_and_bound import find
from mrc.planning.evaluation import Evaluation, Plan
from mrc.planning.replays import Job
from mrc.planning.result import Margin, SlowerCase
from mrc.planning.search import Search, trial_of
from mrc.planning.space import Space
from mrc.planning.targets import TPOT, TTFT, Latencies, Service
from mrc.planning.trials import Conditions
from mrc.results import ratio

#: Resamplings are tried so many at a time, and told apart up to this miss.
_BATCH, _TOLD_APART = 4, 3.0
#: So many searches may find no fleet for a resampling before the rest are left as they are.
_MOST_FAILED_SEARCHES = 3


def sample_count(confidence: float) -> int:
    """Fresh traffic is harder than all of n samples once in n + 1 times.

    That is given half of the risk. The other half is for having picked, out of many fleets, one that just passes.
    """
    return math.ceil(2 / (1 - confidence) - 1e-9) - 1 if confidence else 0


class Recommendation(NamedTuple):
    plan: Plan
    #: On each resampling, with the spare nodes lost.
    services: list[Evaluation]
    meeting: int


class Recommender:
    """`limits` hold on the trace itself, and `promised` under all other conditions."""

    def __init__(
        self, search: Search, space: Space, limits: Latencies, promised: Latencies, confidence: float, spare: int
    ) -> None:
        self._search, self._space, self._limits, self._promised = search, space, limits, promised
        self._confidence, self.spare = confidence, spare
        self._samples = [Conditions(sample, spare) for sample in range(sample_count(confidence))]
        self._gap_share: float | None = 0.0
        self._miss_factors: dict[Conditions, float] = {}

    def recommend(self, best: Plan) -> Recommendation | None:
        """Each resampling that the fleet so far fails becomes a condition of the next search."""
        required = [Conditions(lost_nodes=self.spare)] * bool(self.spare)
        if not (plan := self._cheapest(required, best) if required else best):
            return None
        left, failed_searches = list(self._samples), 0
        while failed_searches < _MOST_FAILED_SEARCHES and (hardest := self._hardest(plan, left)):
            left.remove(hardest)
            # Those that the last fleet found hard are the likeliest to fail the next.
            left.sort(key=lambda sample: -self._miss_factors.get(sample, 1))
            replays = self._search.replays.count
            if found := self._cheapest([hardest, *required], plan):
                plan, required = found, [hardest, *required]
            else:
                failed_searches += self._search.replays.count - replays > len(self._space.servings)
        services = self._search.under(plan.candidate, self._samples)
        return Recommendation(plan, services, sum(map(self._holds, services)))

    def holds_always(self, plan: Plan) -> bool:
        """On the trace, with the spare nodes lost, and on every resampling."""
        conditions = [Conditions(lost_nodes=self.spare)] * bool(self.spare) + self._samples
        return plan.meets(self._limits) and not self._hardest(plan, conditions)

    def count_meeting(self, plan: Plan) -> int:
        """The resamplings on which it meets the limits, with all its nodes."""
        whole = [sample._replace(lost_nodes=0) for sample in self._samples]
        return sum(map(self._holds, self._search.under(plan.candidate, whole)))

    def _cheapest(self, required: list[Conditions], before: Plan) -> Plan | None:
        also = [(conditions, self._promised) for conditions in required]
        found = find(self._search, self._space, self._limits, also=also, lead=before.candidate.serving)
        if found.untried_usd is not None:
            self._gap_share = found.gap_share
        return found.plan

    def _hardest(self, plan: Plan, samples: list[Conditions]) -> Conditions | None:
        """Of the first batch in which it fails any."""
        for start in range(0, len(samples), _BATCH):
            batch = samples[start : start + _BATCH]
            jobs = [Job(trial_of(plan.candidate, sample), self._promised, _TOLD_APART) for sample in batch]
            services = dict(zip(batch, self._search.replays.run(jobs), strict=True))
            self._miss_factors |= {sample: found.miss_factor(self._promised) for sample, found in services.items()}
            if failed := [sample for sample in batch if not self._holds(services[sample])]:
                return max(failed, key=self._miss_factors.__getitem__)
        return None

    def _holds(self, service: Service) -> bool:
        return isinstance(service, Evaluation) and service.meets(self._promised)

    def describe(self, best: Plan, found: Recommendation) -> Margin:
        plan, meeting = found.plan, found.meeting
        services = found.services or self._search.under(plan.candidate, [Conditions(lost_nodes=self.spare)])
        dearer_usd = plan.usd_per_month - best.usd_per_month
        return Margin(
            confidence=self._confidence,
            spare_nodes=self.spare,
            samples=len(found.services),
            meeting_target=meeting,
            holds=meeting == len(found.services),
            ttft_p99_s=max(service.latencies_s[TTFT] for service in services),
            tpot_p99_s=max(service.latencies_s[TPOT] for service in services) or None,
            gap_share=self._gap_share,
            usd_per_month=dearer_usd,
            share=ratio(dearer_usd, best.usd_per_month),
        )

    def if_slower(self, plan: Plan, *, resizes: bool) -> Iterator[SlowerCase]:
        """The error in TPOT is that of an iteration's time, which queues and batches then magnify."""
        search, errors = self._search, expected_error(self._search.layout(plan.candidate))["nearest"]
        names: tuple[Literal["median", "p90"], ...] = ("median", "p90") if errors else ()
        cases = [Conditions(slowness=1 + errors[f"tpot_{name}_error"]) for name in names]
        for name, case, slowed in zip(names, cases, search.under(plan.candidate, cases), strict=True):
            needed = plan if slowed.meets(self._promised) else None
            if resizes and not needed:
                needed = find(search, plan.candidate.with_any_nodes(), {}, also=[(case, self._promised)]).plan
            yield SlowerCase(
                error=name,
                slower_share=case.slowness - 1,
                ttft_p99_s=slowed.p99_s,
                tpot_p99_s=slowed.tpot_p99_s,
                meets_target=slowed.meets(self._promised),
                needed_gpus=needed.figures["total_gpus"] if needed else None,
                needed_usd_per_month=needed.usd_per_month if needed else None,
            )
