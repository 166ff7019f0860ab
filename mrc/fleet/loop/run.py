"""Build a fleet from its parameters, replay a workload through it, and return the counts."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mrc.fleet.loop.event_loop import CURSOR, Fleet, run_event_loop
from mrc.fleet.loop.hierarchy import CACHE, COMPLETE, PEERS, TIER, Hierarchy
from mrc.fleet.loop.links import Links
from mrc.fleet.loop.params import CAPACITY, NO_LIMIT, WRITE_BACK, FleetParams, TierParams
from mrc.fleet.loop.prompts import Prompts
from mrc.fleet.loop.routers import Router
from mrc.fleet.loop.scheduler import Scheduler
from mrc.fleet.loop.sequential import ObjectLookups, RequestLookups, run_sequential
from mrc.fleet.loop.steps import Steps
from mrc.fleet.loop.tier_cache import KEY, ORDER, SinceLastUse, StepBuffers, TierCache, apply_step
from mrc.jit.arrays import Array
from mrc.jit.calls import Calls
from mrc.jit.slices import Slice, interruptible, run_in_slices
from mrc.policies.cache import STATE_CELLS, ByteSizes, NoPins, Pins, UnitSizes
from mrc.policies.setup import Setup
from mrc.policies.spec import PolicySpec
from mrc.policies.structures.heap import Heap
from mrc.policies.workload import ObjectWorkload, Workload
from mrc.replay.faults import explained
from mrc.replay.footprint import require_room_for_fleet
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import UNTIMED_STEP_US, empty_cache, preload
from mrc.replay.store import COUNT_CELLS, FETCHED_AHEAD, USED_AHEAD, NoExpiry, Store

LRU = PolicySpec.parse("lru")
_PEAK_WINDOW_S = 10.0


@dataclass(frozen=True)
class FleetOutcome:
    """Arrays by step or row cover the warm-up too; counters do not."""

    #: As the policies saw it.
    workload: Workload
    arrivals_s: Array
    #: The node of each step.
    nodes: Array
    tiers: Array
    links: Links
    #: By tier, in the unit of the capacity.
    prefetched: list[int]
    prefetched_unused: list[int]
    prompts: Prompts | None = None
    accesses: ObjectLookups | None = None
    #: Of requests served in time.
    scheduler: Scheduler | None = None


def replay_fleet(
    runner: Runner, params: FleetParams, *, timed: bool, load: float = 1.0, placement: Array | None = None
) -> FleetOutcome:
    """`load` shortens every gap between arrivals. A `placement` of each step takes the place of the router."""
    is_foreseen = params.router.name == "recorded"
    if placement is None and not timed and params.nodes > 1 and any(map(_needs_placement, params.tiers)):
        # Such a policy cannot run until the steps are placed, so the router looks into LRU caches.
        with_lru = tuple(replace(tier, policy=LRU) if _needs_placement(tier) else tier for tier in params.tiers)
        lru_runner = runner.for_part(runner.workload_for(_cells(params)))
        placement, is_foreseen = replay_fleet(lru_runner, replace(params, tiers=with_lru), timed=False).nodes, True
    built = _Builder(runner, params, timed, load, placement if is_foreseen else None)
    workload, steps, tiers, first_step = built.workload, built.steps, built.hierarchy, built.first_step
    router = Router.of(params, workload, placement, built.block_s)
    prompts = accesses = scheduler = None
    if isinstance(workload, ObjectWorkload):
        accesses = ObjectLookups.of(params, workload, timed=timed)
        loop = partial(run_sequential, steps, tiers, router, accesses, first_step)
    elif timed:
        prompts = Prompts.of(params, workload)
        scheduler = Scheduler.of(params, workload, steps.time_us, built.pins, built.states)
        scheduler.engine["served"] = first_step
        events = Heap.empty(params.nodes + len(workload.steps) * bool(params.scheduling.timeout_s))
        fleet = Fleet(steps, tiers, router, prompts, scheduler, events, workload.lineage.previous, params.gpu_tiers)
        first_signalled = first_step if params.scheduling.prefetch_lead_s else steps.total()
        loop = partial(run_event_loop, fleet, np.array([(first_step, first_signalled, 0)], CURSOR))
    else:
        prompts = Prompts.of(params, workload)
        loop = partial(run_sequential, steps, tiers, router, RequestLookups(prompts), first_step)
    with ExitStack() as faults:
        for cell in _cells(params):
            faults.enter_context(explained(cell.policy))
        run_in_slices("Simulating", partial(built.run, loop), steps.total(), first_step)
    fetched, used = (built.counts[:, cell].tolist() for cell in (FETCHED_AHEAD, USED_AHEAD))
    unused = [max(0, whole - part) for whole, part in zip(fetched, used, strict=True)]
    arrivals_s, nodes = steps.time_us / 1e6, router.bookings["node"]
    counters = tiers.tiers, tiers.links, fetched, unused
    return FleetOutcome(workload, arrivals_s, nodes, *counters, prompts, accesses, scheduler)


def steps_by_node(placement: Array, nodes: int) -> list[Array]:
    return np.split(np.argsort(placement, kind="stable"), np.cumsum(np.bincount(placement, minlength=nodes))[:-1])


def _needs_placement(tier: TierParams) -> bool:
    return bool(tier.policy and tier.policy.needs_placement)


def _cells(params: FleetParams) -> list[Cell]:
    return [Cell(tier.policy, tier.capacity, params.in_bytes) for tier in params.tiers if tier.policy]


class _Builder:
    def __init__(self, runner: Runner, params: FleetParams, timed: bool, load: float, placement: Array | None) -> None:
        self._params, self._placement = params, placement
        self.workload = workload = runner.workload_for(_cells(params))
        time_us = np.arange(len(workload.steps)) * UNTIMED_STEP_US if workload.time_us is None else workload.time_us
        self.steps = steps = Steps.of(workload, np.rint(time_us / load).astype(np.int64))
        self.block_s = float(params.timing.marginal_s(Setup(workload, 1).block_tokens, 0, 0))
        key_count = workload.steps.key_count

        self._cache_counts = [-(-params.nodes // tier.sharing_nodes) * bool(tier.policy) for tier in params.tiers]
        pin_sets = params.nodes if timed and steps.is_prefix else 1
        cached = [
            (tier.policy, Setup(workload, tier.capacity, params.in_bytes, params.seed), count, bool(tier.ttl_us))
            for tier, count in zip(params.tiers, self._cache_counts, strict=True)
            if tier.policy
        ]
        require_room_for_fleet(workload, cached, pin_sets)
        self._presence = np.zeros((sum(self._cache_counts), key_count), np.uint8)
        self._stored_bytes = np.zeros((len(self._presence), key_count * params.in_bytes), np.int64)
        self.states = np.zeros((len(self._presence), STATE_CELLS), np.int64)
        self.pins = np.zeros((pin_sets, key_count), np.uint16)
        self.counts = np.zeros((len(params.tiers), COUNT_CELLS), np.int64)
        self.first_step = 0
        self._buffers = self._make_buffers(key_count)
        self._calls = Calls(apply_step)
        for number, tier in enumerate(params.tiers):
            if tier.policy:
                with explained(tier.policy):
                    self._add_caches(number, tier.policy)
        duration_s = float(steps.time_us[-1]) / 1e6
        self.hierarchy = Hierarchy(
            tiers=self._make_tiers(),
            presence=self._presence,
            stored_bytes=self._stored_bytes,
            caches=self._calls.table,
            buffers=self._buffers,
            links=Links.of(params, min(_PEAK_WINDOW_S, duration_s / 10) or _PEAK_WINDOW_S),
            identities=workload.facts.identities,
            step_keys=np.zeros(workload.largest_step, np.uint32),
            is_placed=np.zeros(workload.largest_step, np.bool_),
            top_tiers=params.top_tiers,
            last_resort=len(params.tiers) - params.tiers[-1].is_complete,
            in_bytes=params.in_bytes,
            has_ttl=any(tier.ttl_us for tier in params.tiers),
            is_timed=timed,
        )

    def run(self, loop: Callable[[Slice], None], part: Slice) -> None:
        """The loop knows the caches only by address. Running it from here keeps them alive if it is left behind."""
        loop(part)

    def _make_buffers(self, key_count: int) -> StepBuffers:
        workload, largest = self.workload, self.workload.largest_step
        sizes_bytes = row_sizes_bytes = np.array([self._params.block_bytes])
        if isinstance(workload, ObjectWorkload) and workload.steps.sizes_bytes is not None:
            sizes_bytes, row_sizes_bytes = np.zeros(key_count, np.int64), workload.steps.sizes_bytes
        # Pages that are never written take no memory.
        lengths = largest, 3 * key_count, key_count + largest, key_count
        offered, demoted, dropped, prefetched = (np.empty(length, np.uint32) for length in lengths)
        orders, keys, is_prefix = np.zeros(1, ORDER), np.zeros(key_count, KEY), self.steps.is_prefix
        return StepBuffers(orders, keys, sizes_bytes, row_sizes_bytes, offered, demoted, dropped, prefetched, is_prefix)

    def _add_caches(self, number: int, policy: PolicySpec) -> None:
        params, tier = self._params, self._params.tiers[number]
        setup = Setup(self.workload, tier.capacity, params.in_bytes, params.seed)
        count, ttl_us, by_cache = self._cache_counts[number], tier.ttl_us or 0, None
        if self._placement is not None and policy.needs_placement:
            by_cache = steps_by_node(self._placement // tier.sharing_nodes, count)
        preloaded = policy.preloaded(setup)
        # Only running requests hold pins between steps, so the tiers outside the GPUs can share one set.
        passing_pins = setup.per_key(np.uint16)
        # An engine's own rules say what it evicts, and a step of one object has nothing to protect.
        has_pins = not policy.is_engine and (self.workload.largest_step > 1 or self.steps.is_prefix)
        for index in range(count):
            if by_cache:
                setup = replace(setup, served_steps=by_cache[index])
                preloaded = policy.preloaded(setup)
            at = sum(self._cache_counts[:number]) + index
            pins = Pins(self.pins[index] if number < params.gpu_tiers and len(self.pins) > index else passing_pins)
            sizes = ByteSizes(self._stored_bytes[at]) if params.in_bytes else UnitSizes()
            cache = empty_cache(setup, self.states[at], self._presence[at], sizes, pins if has_pins else NoPins())
            expiry = SinceLastUse(setup.heap(), self._buffers.keys, ttl_us) if ttl_us else NoExpiry()
            store = Store(cache, policy.create(setup), expiry, self._buffers, self.counts[number])
            interruptible(partial(self._calls.add, TierCache(store, ttl_us, policy.is_engine)))
            if preloaded is not None:
                self._preload(store, *preloaded)

    def _preload(self, store: Store, keys: Array, sizes: Array) -> None:
        """Start a tier from what the warm-up used most. The warm-up is then not replayed in any tier."""
        self.first_step = step = self.workload.first_scored
        self._buffers.orders["row"] = row = self.steps.first_row(step)
        if self._params.in_bytes:
            self._buffers.sizes_bytes[keys] = sizes
        self._buffers.keys["miss_cause"][keys] = CAPACITY
        preload(store, step, row, int(self.steps.time_us[step]), keys, sizes)

    def _make_tiers(self) -> Array:
        params, tiers, below = self._params, np.zeros(len(self._params.tiers), TIER), 0
        tiers["first_cache"] = np.cumsum([0, *self._cache_counts[:-1]])
        tiers["last_identity"] = -NO_LIMIT
        for number, tier in reversed(list(enumerate(params.tiers))):
            row = tiers[number]
            row["kind"] = CACHE if tier.policy else COMPLETE if tier.is_complete else PEERS
            for field in ("write", "sharing_nodes", "selective_uses", "bytes_factor", "router_credit"):
                row[field] = getattr(tier, field)
            row["path_credit"] = 1.0 if number < params.top_tiers else self._path_credit(tier)
            if tier.policy:
                row["room"] = NO_LIMIT if tier.is_pinned else tier.capacity
                row["joint_room"] = min(NO_LIMIT, int(row["room"]) + below)
                below = int(row["joint_room"]) if tier.write == WRITE_BACK else 0
        return tiers

    def _path_credit(self, tier: TierParams) -> float:
        """The share of a block's prefill time that fetching it from this tier saves."""
        slowest = min(self._params.links[link].read_bytes_per_s for link in tier.route)
        if not self.steps.is_prefix:
            return slowest / self._params.links[self._params.tiers[0].route[0]].read_bytes_per_s
        return max(0.0, 1 - self._params.block_bytes * tier.bytes_factor / slowest / self.block_s)
