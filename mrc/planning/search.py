"""Find the cheapest candidate that meets a target.

Candidates are taken in order of what their hardware costs, which wear and fees can only raise. Which of them can meet
a target depends neither on prices nor on the order, so a dearer part is never bought more, and a tighter target never
costs less.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from mrc.catalog.system import System
from mrc.catalog.systems import load_system
from mrc.errors import MrcError
from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import WRITE_THROUGH, RouterParams, TierParams
from mrc.fleet.loop.run import LRU
from mrc.fleet.setup import Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.options.serving import FleetOptions
from mrc.planning.bounds import Bounds
from mrc.planning.evaluation import Evaluation, Plan, evaluate
from mrc.planning.space import NONE, Candidate, Space, Storage, size_bytes

#: A candidate is passed over if something that should do better misses the target by more than these factors: one
#: shared cache of its whole size, a fleet with more storage or nodes, or the same without its refinements.
_IDEAL_MARGIN, _RICHER_MARGIN, _SETTING_MARGIN = 1.1, 1.05, 1.1
#: Batches make the last reply end later than on an idle node. A fleet loses at least this share of what an ideal does.
_LATE_SHARE = 0.9
#: Larger fleets stand in for smaller ones from this size on, at three sizes for each doubling.
_LEAST_ANCHOR = 8
#: The search stops after this much work, which is some minutes.
_MOST_REPLAYED_BLOCKS = 2e9
#: More nodes have stopped helping once doubling them gains less than this share of the p99.
_LEAST_GAIN = 0.02
_SPARE_FACTOR, _LEAST_MOST_NODES = 2, 32
_MOST_DOUBLINGS, _LAYOUTS_KEPT = 6, 256
#: A replay's latencies are differences of late times.
_CLOCK_ROUNDING_S = 1e-6


class Ideal(NamedTuple):
    #: Infinite if it is overloaded.
    p99_s: float
    duration_s: float


def _anchor(nodes: int) -> int:
    return nodes if nodes <= _LEAST_ANCHOR else math.ceil(2 ** (math.ceil(3 * math.log2(nodes) - 1e-9) / 3))


class Search:
    def __init__(self, simulator: Simulator, on_replay: Callable[[], None], *, exhaustive: bool = False) -> None:
        self.simulator, self.setup = simulator, simulator.setup
        self.bounds = Bounds(simulator.runner, self.setup.system.scheduler)
        self._on_replay, self._exhaustive, self.was_cut_short = on_replay, exhaustive, False
        self.layout = lru_cache(_LAYOUTS_KEPT)(self._layout)
        self.arguments, options, catalog = cache(self._arguments), self.setup.options, self.setup.catalog
        self._with_tiers = cache(lambda flags: load_system(options.changed(tier=flags), catalog))
        self.node_counts, self.storages = cache(self._node_counts), cache(self._useful_storages)
        #: By their arguments, since spaces overlap.
        self._evaluations: dict[tuple[str, ...], Evaluation] = {}
        self._ideals: dict[tuple[str, int, int], Ideal] = {}

    def _arguments(self, candidate: Candidate) -> tuple[str, ...]:
        """Those of `mrc simulate`, the candidate's first."""
        changes = candidate.changes()
        return tuple(FleetOptions(**{**changes, **self.setup.options.given, **changes}).to_arguments())

    def _layout(self, candidate: Candidate) -> Layout:
        changes = candidate.changes()
        return self.simulator.lay_out(self._with_tiers(changes.pop("tier", ())).changed(**changes))

    def run(self, system: System, simulator: Simulator | None = None) -> SimulationRun:
        """Of a fleet outside the search."""
        self._on_replay()
        return (simulator or self.simulator).run(system)

    def plan(self, candidate: Candidate) -> Plan:
        if (arguments := self.arguments(candidate)) not in self._evaluations:
            self._evaluations[arguments] = evaluate(SimulationRun(self.layout(candidate), timed=True))
            self._on_replay()
        return Plan(**vars(self._evaluations[arguments]), candidate=candidate)

    @property
    def replays(self) -> int:
        return len(self._evaluations) + len(self._ideals)

    def cheapest(self, space: Space, target_s: float, factors: tuple[float, float] = (1, 1)) -> Plan | None:
        """`factors` scale the prices of GPUs and of storage. Ties go to the usual settings."""
        best, lowest_usd = None, math.inf
        for floor_usd, hardware in self._by_cost(space, target_s, factors):
            if floor_usd >= lowest_usd * (1 - 1e-9):
                break
            if not self._exhaustive and self.replays * self.bounds.blocks > _MOST_REPLAYED_BLOCKS:
                self.was_cut_short = True
                break
            if not self._exhaustive:
                layout = self.layout(hardware)
                if self._ideal(layout).p99_s > target_s * _IDEAL_MARGIN:
                    continue
                late_s = max(0.0, self._ideal(layout).duration_s - self.bounds.least_duration_s(layout))
                floor_usd = self.bounds.least_usd(layout, *factors, late_s=_LATE_SHARE * late_s)
            for candidate in hardware.variants():
                if lowest_usd * (1 - 1e-9) > floor_usd and self._is_promising(candidate, target_s):
                    plan = self.plan(candidate)
                    if plan.meets(target_s) and plan.usd(*factors) < lowest_usd:
                        best, lowest_usd = plan, plan.usd(*factors)
        return best

    def _node_counts(self, space: Space, gpu: str | None) -> list[int]:
        """From the fewest that could keep up. A poor router may need far more than an ideal fleet gains from."""
        if space.nodes is not None:
            return list(space.nodes)
        counts = [self.bounds.least_nodes(self._bare(space, gpu))]
        most = max(_SPARE_FACTOR * self.helpful_nodes(space, gpu), _LEAST_MOST_NODES)
        while counts[-1] < most:
            counts.append(max(counts[-1] + 1, round(counts[-1] * 1.02)))
        return counts

    def helpful_nodes(self, space: Space, gpu: str | None) -> int:
        """Where more nodes stop helping an ideal fleet."""
        if space.nodes is not None:
            return space.nodes[-1]
        most, before_s = self.bounds.least_nodes(self._bare(space, gpu)), math.inf
        for _ in range(_MOST_DOUBLINGS):
            most *= 2
            bare = self._bare(space, gpu, most)
            p99_s, unbounded_s = self._ideal(bare).p99_s, self._ideal(bare, unbounded=True).p99_s
            if unbounded_s > max(before_s, p99_s) * (1 - _LEAST_GAIN):
                break
            before_s = unbounded_s
        return most

    def fits(self, space: Space, gpu: str | None) -> bool:
        """Whether the model can run on that GPU with the least of the storages."""
        try:
            self._bare(space, gpu)
        except MrcError:
            return False
        return True

    def usable_gpus(self, space: Space) -> list[str | None]:
        """If there is none, laying out the first says why."""
        return [gpu for gpu in space.gpus if self.fits(space, gpu)] or [space.gpus[0]]

    def _useful_storages(self, space: Space) -> list[Storage]:
        """Without sizes beyond the first that holds the whole working set, unless that is for endurance."""
        whole_bytes = self._bare(space, self.usable_gpus(space)[0]).scale.working_set_bytes or 0
        too_large = {
            (name, size)
            for name, sizes in space.sizes.items()
            if not (self._exhaustive or self.setup.catalog.tier(name).rated_drive_writes_per_day)
            for size in sizes
            if any(whole_bytes <= size_bytes(other) < size_bytes(size) for other in sizes)
        }
        return [storage for storage in space.storages() if too_large.isdisjoint(storage)]

    def _bare(self, space: Space, gpu: str | None, nodes: int = 1) -> Layout:
        return self.layout(Candidate(space, nodes, gpu, space.storages()[0]))

    def _by_cost(self, space: Space, target_s: float, factors: tuple[float, ...]) -> Iterator[tuple[float, Candidate]]:
        """Each fleet size is opened, and its storages priced, only when nothing cheaper is left."""
        order = count()
        queue: list[tuple[float, int, Candidate, list[int] | None]] = []
        for gpu in self.usable_gpus(space):
            floor_s = np.percentile(self.bounds.idle_ttft_s(self._bare(space, gpu)), 99)
            if self._exhaustive or floor_s <= target_s + _CLOCK_ROUNDING_S:
                first, *later = self.node_counts(space, gpu)
                heapq.heappush(queue, (0.0, next(order), Candidate(space, first, gpu), later))
        while queue:
            floor_usd, _, candidate, larger = heapq.heappop(queue)
            if larger is None:
                yield floor_usd, candidate
                continue
            if larger:
                usd = self.bounds.least_usd(self._bare(space, candidate.gpu, larger[0]), factors[0], 0)
                heapq.heappush(queue, (usd, next(order), candidate._replace(nodes=larger[0]), larger[1:]))
            bare = self._bare(space, candidate.gpu, candidate.nodes)
            if self._exhaustive or self._ideal(bare, unbounded=True).p99_s <= target_s * _IDEAL_MARGIN:
                for storage in self.storages(space):
                    hardware = candidate._replace(storage=storage)
                    usd = self.bounds.least_usd(self.layout(hardware), *factors)
                    heapq.heappush(queue, (usd, next(order), hardware, None))

    def _is_promising(self, candidate: Candidate, target_s: float) -> bool:
        if self._exhaustive:
            return True
        untuned, nodes = candidate.untuned(), candidate.nodes
        richest = untuned._replace(storage=self._richest_storage(candidate)).untuned()
        most_nodes = self.node_counts(candidate.space, candidate.gpu)[-1]
        larger = (most_nodes, 2 ** (nodes - 1).bit_length(), _anchor(nodes)) * (nodes >= _LEAST_ANCHOR)
        for better in (richest._replace(nodes=min(size, most_nodes)) for size in (*larger, nodes)):
            found = self.plan(better) if better != candidate else None
            if found and (found.is_overloaded or found.p99_s > target_s * _RICHER_MARGIN):
                return False
        if self.bounds.wears_out(self.layout(candidate)):
            return False
        return candidate == untuned or self.plan(untuned).p99_s <= target_s * _SETTING_MARGIN

    def _richest_storage(self, candidate: Candidate) -> Storage:
        """The most of the same kinds."""
        kinds = [size == NONE for _, size in candidate.storage]
        alike = [other for other in self.storages(candidate.space) if [size == NONE for _, size in other] == kinds]
        return max(alike, key=lambda other: [size_bytes(size) for _, size in other], default=candidate.storage)

    def _ideal(self, layout: Layout, *, unbounded: bool = False) -> Ideal:
        """With all of the fleet's room, rounded up to a power of two, as one cache that every node reads for free."""
        nodes, whole = _anchor(layout.nodes), layout.scale.distinct_entries
        room = whole if unbounded or layout.has_backing_store else min(whole, 2 ** layout.total_capacity.bit_length())
        if (key := (layout.node.gpu.name, nodes, room)) not in self._ideals:
            in_gpu = layout.params.tiers[: layout.params.gpu_tiers]
            top = replace(in_gpu[-1], policy=LRU, ttl_us=None, capacity=sum(tier.capacity for tier in in_gpu))
            front_nodes = layout.system.prefill_nodes or nodes
            shared = TierParams(
                LRU,
                max(room, 1),
                top.route,
                WRITE_THROUGH,
                sharing_ranks=front_nodes * layout.params.attention_ranks,
                router_credit=1,
            )
            ideal = replace(layout.params, nodes=front_nodes, tiers=(top, shared), top_tiers=1, gpu_tiers=1)
            if ideal.decode:
                decode = replace(ideal.decode, nodes=nodes, router=RouterParams("least-loaded"), placement=None)
                ideal = replace(ideal, decode=decode)
            run = SimulationRun(layout, timed=True, params=replace(ideal, router=RouterParams("topology-aware")))
            p99_s = math.inf if run.is_overloaded else run.latency_s(99) or 0.0
            self._ideals[key] = Ideal(p99_s, run.duration_s or 0.0)
            self._on_replay()
        return self._ideals[key]
