"""Whether mrc's eviction plug-in for vLLM would let the recommended fleet do with fewer nodes or less storage."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from mrc.planning import offered
from mrc.planning.engines import settings_for
from mrc.planning.evaluation import Plan
from mrc.planning.planner import Planner
from mrc.planning.preparation import with_larger_blocks
from mrc.planning.replays import Replays
from mrc.planning.result import PluginFleet
from mrc.planning.search import Search
from mrc.planning.space import NONE, Candidate
from mrc.planning.trials import Replayer

#: With less gain in hits over LRU on the same hardware, a fleet would meet its targets by luck.
LEAST_HIT_GAIN = 0.005
#: A large fleet shrinks by this share of its nodes at a time.
_STEP_SHARE = 0.03


def with_plugin(planner: Planner) -> PluginFleet | None:
    """None unless a cheaper fleet holds with the same margin under the plug-in, and does not under LRU."""
    space, options, search = planner.space, planner.options, planner.search
    is_open = space.engine == "vllm" and "policy" in space.settings and "policy" not in space.listed
    # Its hits were matched with vLLM's only for models without windows or recurrent state.
    if not is_open or search.bounds.workload.checkpoints:
        return None
    with ExitStack() as stack:
        if (simulator := with_larger_blocks(search.simulator)) is not search.simulator:
            replays = Replays(Replayer(simulator), options.threads, options.scheduler, search.replays.on_replay)
            search = Search(stack.enter_context(closing(replays)))
        return _Shrinker(planner, search).run()


class _Shrinker:
    def __init__(self, planner: Planner, search: Search) -> None:
        self._planner, self._search, self._fleet = planner, search, planner.chosen.candidate
        self._recommender = planner.recommender_for(planner.space, search)
        #: The nodes that have the tiers.
        self._role = "prefill_nodes" if self._fleet.prefill_nodes else "nodes"

    def run(self) -> PluginFleet | None:
        """For each size of DRAM, take nodes away for as long as the fleet holds."""
        found, cheapest = None, self._fleet
        for design in self._designs():
            while (fleet := self._next_cheaper(design, cheapest)) and (tried := self._try(fleet)):
                found, cheapest = tried, fleet
        return found and self._describe(*found)

    def _designs(self) -> Iterator[Candidate]:
        """The plug-in governs vLLM's CPU tier, so DRAM alone stands behind HBM. The largest comes first."""
        fleet, space = self._fleet, self._planner.space
        for size in reversed(space.sizes_for(fleet.serving, "dram")) if "dram" in space.sizes else [NONE]:
            storage = tuple((name, size if name == "dram" else NONE) for name in space.sizes)
            may_be_bought = all(NONE in sizes for name, sizes in space.sizes.items() if name != "dram")
            write = "write-through" if "write-through" in space.settings.get("write", ()) else fleet.write
            design = fleet._replace(storage=storage, write=write, policy=offered.PLUGIN_POLICY, ttl=None)
            if may_be_bought and design.outer_tiers() == ["dram"]:
                tiers = self._search.layout(design).tiers
                if [tier.describe()["write"] for tier in tiers if tier.name == "dram"] == ["write-through"]:
                    yield design

    def _next_cheaper(self, design: Candidate, than: Candidate) -> Candidate | None:
        price, most = self._search.prices.least_usd_per_s, getattr(than, self._role)
        counts = self._search.counts(design.space, design.serving, self._recommender.spare)[self._role]
        fewer = most - max(1, round(_STEP_SHARE * most))
        near = [count for count in reversed(counts) if count == most or count <= fewer]
        fleets = (design._replace(prefill_nodes=n) if design.prefill_nodes else design._replace(nodes=n) for n in near)
        return next((fleet for fleet in fleets if price(fleet) < price(than)), None)

    def _try(self, fleet: Candidate) -> tuple[Plan, Plan] | None:
        """Its replays under the plug-in and under LRU, if the plug-in is what makes it hold."""
        planner, plain = self._planner, fleet._replace(policy="lru")
        own, lru = self._search.plan_all([fleet, plain])
        gain = (own.figures["hit_ratio"] or 0) - (lru.figures["hit_ratio"] or 0)
        is_cheaper = own.usd() < planner.chosen.usd() and own.usd_per_month < planner.chosen.usd_per_month
        if gain < LEAST_HIT_GAIN or not is_cheaper or not self._recommender.holds_always(own):
            return None
        return None if planner.recommender.holds_always(planner.search.plan_all([plain])[0]) else (own, lru)

    def _describe(self, own: Plan, lru: Plan) -> PluginFleet:
        return PluginFleet(
            fleet=self._search.describe(own, self._planner.limits),
            lru_hit_ratio=lru.figures["hit_ratio"] or 0.0,
            saving_usd_per_month=self._planner.chosen.usd_per_month - own.usd_per_month,
            settings=settings_for(self._search.layout(own.candidate))[0],
        )
