"""Find the cheapest candidate that meets a target.

Candidates are taken in order of what their hardware costs, which wear and fees can only raise. Which of them are worth
a replay depends neither on prices nor on the order, so a dearer part is never bought more, and a tighter target never
costs less.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np

from mrc.errors import MrcError
from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import WRITE_THROUGH, RouterParams, TierParams
from mrc.fleet.setup import FleetSetup
from mrc.fleet.simulation import SimulationRun
from mrc.planning.bounds import Bounds
from mrc.planning.judge import Verdict, judge
from mrc.planning.space import NONE, Candidate, Space, size_bytes
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Runner

#: A candidate is passed over if something that should do better misses the target by more than these factors: one
#: shared cache of its whole size, a fleet with more storage or nodes, or the same without its refinements.
_IDEAL_MARGIN, _RICHER_MARGIN, _SETTING_MARGIN = 1.1, 1.05, 1.1
#: Larger fleets stand in for smaller ones from this size on, at three sizes for each doubling.
_LEAST_ANCHOR = 8
#: The search stops after this much work, which is some minutes.
_MOST_REPLAYED_BLOCKS = 2e9
#: More nodes have stopped helping once doubling them gains less than this share of the p99.
_LEAST_GAIN = 0.02
_SPARE_FACTOR, _LEAST_MOST_NODES = 2, 32
_MOST_DOUBLINGS, _LAYOUTS_KEPT = 6, 256


def _anchor(nodes: int) -> int:
    return nodes if nodes <= _LEAST_ANCHOR else math.ceil(2 ** (math.ceil(3 * math.log2(nodes) - 1e-9) / 3))


class Search:
    def __init__(self, given: FleetSetup, runner: Runner, *, exhaustive: bool = False) -> None:
        self.given, self.runner, self.bounds, self._exhaustive = given, runner, Bounds(runner), exhaustive
        #: By the flags of each fleet that was replayed.
        self.verdicts: dict[tuple[str, ...], Verdict] = {}
        self.on_replay: Callable[[], None] = lambda: None
        self.was_cut_short = False
        for name in ("flags", "node_counts", "useful_storages", "_richest"):
            setattr(self, name, cache(getattr(self, name)))
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._ideals: dict[tuple[str, int, int], float] = {}

    def flags(self, space: Space, candidate: Candidate) -> tuple[str, ...]:
        return tuple(self.given.flags_with(space.changes(candidate)))

    def layout(self, space: Space, candidate: Candidate) -> Layout:
        if (flags := self.flags(space, candidate)) not in self._layouts:
            if len(self._layouts) >= _LAYOUTS_KEPT:
                self._layouts.clear()
            self._layouts[flags] = self.given.lay_out(self.given.system_with(space.changes(candidate)), self.runner)
        return self._layouts[flags]

    def verdict(self, space: Space, candidate: Candidate) -> Verdict:
        if (flags := self.flags(space, candidate)) not in self.verdicts:
            self.verdicts[flags] = judge(SimulationRun(self.runner, self.layout(space, candidate), timed=True))
            self.on_replay()
        return self.verdicts[flags]

    @property
    def replays(self) -> int:
        return len(self.verdicts) + len(self._ideals)

    def cheapest(self, space: Space, target_s: float, factors: tuple[float, float] = (1, 1)) -> Candidate | None:
        """`factors` scale the prices of GPUs and of storage. Ties go to the usual settings."""
        best, lowest_usd = None, math.inf
        for floor_usd, hardware in self._by_cost(space, target_s, factors):
            if floor_usd >= lowest_usd * (1 - 1e-9):
                break
            if not self._exhaustive and self.replays * self.bounds.blocks > _MOST_REPLAYED_BLOCKS:
                self.was_cut_short = True
                break
            if not self._exhaustive and self._ideal_p99_s(self.layout(space, hardware)) > target_s * _IDEAL_MARGIN:
                continue
            for candidate in space.variants(hardware):
                if lowest_usd * (1 - 1e-9) > floor_usd and self._is_promising(space, candidate, target_s):
                    verdict = self.verdict(space, candidate)
                    if verdict.meets(target_s) and verdict.usd(*factors) < lowest_usd:
                        best, lowest_usd = candidate, verdict.usd(*factors)
        return best

    def node_counts(self, space: Space, gpu: str | None) -> list[int]:
        """From the fewest that could keep up. A poor router may need far more than an ideal fleet gains from."""
        if space.nodes is not None:
            return list(space.nodes)
        counts = [self.bounds.least_nodes(self._bare(space, gpu, 1))]
        most = max(_SPARE_FACTOR * self.helpful_nodes(space, gpu), _LEAST_MOST_NODES)
        while counts[-1] < most:
            counts.append(max(counts[-1] + 1, round(counts[-1] * 1.02)))
        return counts

    def helpful_nodes(self, space: Space, gpu: str | None) -> int:
        """Where more nodes stop helping an ideal fleet."""
        if space.nodes is not None:
            return space.nodes[-1]
        most, before_s = self.bounds.least_nodes(self._bare(space, gpu, 1)), math.inf
        for _ in range(_MOST_DOUBLINGS):
            most *= 2
            bare = self._bare(space, gpu, most)
            p99_s, unbounded_s = self._ideal_p99_s(bare), self._ideal_p99_s(bare, unbounded=True)
            if unbounded_s > max(before_s, p99_s) * (1 - _LEAST_GAIN):
                break
            before_s = unbounded_s
        return most

    def fits(self, space: Space, gpu: str | None) -> bool:
        """Whether the model can run on that GPU with the least of the storages."""
        try:
            self._bare(space, gpu, 1)
        except MrcError:
            return False
        return True

    def usable_gpus(self, space: Space) -> list[str | None]:
        """If there is none, laying out the first says why."""
        return [gpu for gpu in space.gpus if self.fits(space, gpu)] or [space.gpus[0]]

    def useful_storages(self, space: Space) -> list[tuple[tuple[str, str], ...]]:
        """Without sizes beyond the first that holds the whole working set, unless that is for endurance."""
        whole_bytes = (
            self.bounds.working_set_blocks * self._bare(space, self.usable_gpus(space)[0], 1).design.block_bytes
        )
        limits = {
            name: min((size for size in map(size_bytes, sizes) if size >= whole_bytes), default=math.inf)
            for name, sizes in space.sizes.items()
            if not (self._exhaustive or self.given.catalog.tier(name).rated_drive_writes_per_day)
        }
        return [
            sizes
            for sizes in space.storages()
            if all(size_bytes(size) <= limits.get(name, math.inf) for name, size in sizes)
        ]

    def _bare(self, space: Space, gpu: str | None, nodes: int) -> Layout:
        return self.layout(space, Candidate(nodes, gpu, space.storages()[0]))

    def _by_cost(
        self, space: Space, target_s: float, factors: tuple[float, float]
    ) -> Iterator[tuple[float, Candidate]]:
        """Each fleet size is opened, and its storages priced, only when nothing cheaper is left."""
        order = count()
        queue: list[tuple[float, int, Candidate, list[int] | None]] = []
        for gpu in self.usable_gpus(space):
            if self._exhaustive or self.floor_p99_s(space, gpu) <= target_s:
                first, *later = self.node_counts(space, gpu)
                heapq.heappush(queue, (0.0, next(order), Candidate(first, gpu), later))
        while queue:
            floor_usd, _, candidate, larger = heapq.heappop(queue)
            if larger is None:
                yield floor_usd, candidate
                continue
            if larger:
                next_usd = self.bounds.least_usd(self._bare(space, candidate.gpu, larger[0]), (factors[0], 0))
                heapq.heappush(queue, (next_usd, next(order), Candidate(larger[0], candidate.gpu), larger[1:]))
            bare = self._bare(space, candidate.gpu, candidate.nodes)
            if self._exhaustive or self._ideal_p99_s(bare, unbounded=True) <= target_s * _IDEAL_MARGIN:
                for sizes in self.useful_storages(space):
                    hardware = candidate._replace(sizes=sizes)
                    heapq.heappush(
                        queue,
                        (self.bounds.least_usd(self.layout(space, hardware), factors), next(order), hardware, None),
                    )

    def floor_p99_s(self, space: Space, gpu: str | None) -> float:
        return float(np.percentile(self.bounds.own_prefill_s(self._bare(space, gpu, 1)), 99))

    def _is_promising(self, space: Space, candidate: Candidate, target_s: float) -> bool:
        if self._exhaustive:
            return True
        lead = space.lead(candidate)
        richest = space.lead(lead._replace(sizes=self._richest(space, lead)))
        counts = self.node_counts(space, lead.gpu)
        larger = (counts[-1], 2 ** (lead.nodes - 1).bit_length(), _anchor(lead.nodes)) * (lead.nodes >= _LEAST_ANCHOR)
        for nodes in (*(min(nodes, counts[-1]) for nodes in larger), lead.nodes):
            better = richest._replace(nodes=nodes)
            if better != candidate and self.verdict(space, better).p99_s > target_s * _RICHER_MARGIN:
                return False
        if self.bounds.wears_out(self.layout(space, candidate)):
            return False
        return candidate == lead or self.verdict(space, lead).p99_s <= target_s * _SETTING_MARGIN

    def _richest(self, space: Space, candidate: Candidate) -> tuple[tuple[str, str], ...]:
        """The most storage of the same kinds."""
        kinds = [size == NONE for _, size in candidate.sizes]
        alike = [sizes for sizes in self.useful_storages(space) if [size == NONE for _, size in sizes] == kinds]
        return max(alike, key=lambda sizes: [size_bytes(size) for _, size in sizes], default=candidate.sizes)

    def _ideal_p99_s(self, layout: Layout, *, unbounded: bool = False) -> float:
        """With all of the fleet's room, rounded up to a power of two, as one cache that every node reads for free."""
        design, whole = replace(layout.design, nodes=_anchor(layout.design.nodes)), self.bounds.working_set_blocks
        room = sum(design.tiers[own.numbers[-1]].capacity * own.instances for own in layout.placed)
        room = whole if unbounded or design.tiers[-1].is_complete else min(whole, 2 ** room.bit_length())
        if (key := (layout.node.gpu.name, design.nodes, room)) not in self._ideals:
            lru, in_gpu = PolicySpec.parse("lru"), design.tiers[: design.gpu_tiers]
            shared = TierParams(
                lru, max(room, 1), in_gpu[-1].route, WRITE_THROUGH, sharing_nodes=design.nodes, router_credit=1
            )
            tiers = replace(in_gpu[-1], choice=lru, ttl_us=None, capacity=sum(tier.capacity for tier in in_gpu)), shared
            ideal = replace(design, tiers=tiers, top_tiers=1, gpu_tiers=1, router=RouterParams("topology-aware"))
            trial = SimulationRun(self.runner, replace(layout, design=ideal, placement=None), timed=True)
            self._ideals[key] = math.inf if trial.is_overloaded else trial.latency_s(99) or 0.0
            self.on_replay()
        return self._ideals[key]
