"""Build a fleet from its design, replay a workload through it, and return the counts."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mrc.fleet.loop.event_loop import CURSOR, Fleet, run_event_loop
from mrc.fleet.loop.hierarchy import CACHE, COMPLETE, PEERS, TIER, Hierarchy
from mrc.fleet.loop.links import Links
from mrc.fleet.loop.params import CAPACITY, WRITE_BACK, FleetParams, TierParams
from mrc.fleet.loop.prompts import Prompts
from mrc.fleet.loop.routers import Router
from mrc.fleet.loop.scheduler import ENGINE, NODE, REQUEST, Scheduler
from mrc.fleet.loop.sequential import ACCESS, ObjectLookups, RequestLookups, run_sequential
from mrc.fleet.loop.steps import Steps
from mrc.fleet.loop.tier_cache import KEY, ORDER, SinceLastUse, StepBuffers, TierCache, apply_step
from mrc.jit.arrays import Array
from mrc.jit.calls import Calls
from mrc.jit.slices import Slice, interruptible, run_in_slices
from mrc.policies.cache import NONE, STATE_CELLS, ByteSizes, NoPins, Pins, UnitSizes
from mrc.policies.setup import Setup
from mrc.policies.spec import PolicySpec
from mrc.policies.structures.heap import Heap
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.replay.faults import explained
from mrc.replay.footprint import require_room_for_fleet
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import UNTIMED_STEP_US, empty_cache, preload
from mrc.replay.store import COUNT_CELLS, FETCHED_AHEAD, USED_AHEAD, NoExpiry, Store

LRU = PolicySpec.parse("lru")
_PEAK_WINDOW_S = 10.0
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class FleetOutcome:
    """Arrays by step or row cover the warm-up too; counters do not."""

    design: FleetParams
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
    runner: Runner, design: FleetParams, *, timed: bool, speed: float = 1.0, placement: Array | None = None
) -> FleetOutcome:
    """`speed` shortens every gap between arrivals. A `placement` of each step takes the place of the router."""
    is_foreseen = design.router.name == "recorded"
    if placement is None and not timed and design.nodes > 1 and any(map(_needs_placement, design.tiers)):
        # Such a policy cannot run until the steps are placed, so the router looks into LRU caches.
        with_lru = tuple(replace(tier, choice=LRU) if _needs_placement(tier) else tier for tier in design.tiers)
        lru_runner = runner.for_part(runner.workload_for(_cells(design)))
        placement, is_foreseen = replay_fleet(lru_runner, replace(design, tiers=with_lru), timed=False).nodes, True
    built = _Builder(runner, design, timed, speed, placement if is_foreseen else None)
    workload, steps, tiers, first_step = built.workload, built.steps, built.hierarchy, built.first_step
    router = Router.of(design, workload, placement, built.block_s)
    prompts = accesses = scheduler = None
    if isinstance(workload, ObjectWorkload):
        accesses = built.accesses(workload)
        loop = partial(run_sequential, steps, tiers, router, accesses, first_step)
    elif timed:
        prompts, scheduler = Prompts.of(design, workload), built.scheduler(workload)
        events = Heap.empty(design.nodes + len(workload.steps) * bool(design.scheduling.timeout_s))
        fleet = Fleet(steps, tiers, router, prompts, scheduler, events, workload.lineage.previous, design.gpu_tiers)
        first_signalled = first_step if design.scheduling.prefetch_lead_s else steps.total()
        loop = partial(run_event_loop, fleet, np.array([(first_step, first_signalled, 0)], CURSOR))
    else:
        prompts = Prompts.of(design, workload)
        loop = partial(run_sequential, steps, tiers, router, RequestLookups(prompts), first_step)
    with ExitStack() as faults:
        for cell in _cells(design):
            faults.enter_context(explained(cell.policy))
        run_in_slices("Simulating", partial(built.run, loop), steps.total(), first_step)
    fetched, used = (built.counts[:, cell].tolist() for cell in (FETCHED_AHEAD, USED_AHEAD))
    unused = [max(0, whole - part) for whole, part in zip(fetched, used, strict=True)]
    placed = steps.time_us / 1e6, router.bookings["node"]
    return FleetOutcome(
        design, workload, *placed, tiers.tiers, tiers.links, fetched, unused, prompts, accesses, scheduler
    )


def steps_by_node(placement: Array, nodes: int) -> list[Array]:
    return np.split(np.argsort(placement, kind="stable"), np.cumsum(np.bincount(placement, minlength=nodes))[:-1])


def _needs_placement(tier: TierParams) -> bool:
    return bool(tier.choice and tier.choice.needs_placement)


def _cells(design: FleetParams) -> list[Cell]:
    return [Cell(tier.choice, tier.capacity, design.in_bytes) for tier in design.tiers if tier.choice]


class _Builder:
    def __init__(self, runner: Runner, design: FleetParams, timed: bool, speed: float, placement: Array | None) -> None:
        self._design, self._placement = design, placement
        self.workload = workload = runner.workload_for(_cells(design))
        time_us = np.arange(len(workload.steps)) * UNTIMED_STEP_US if workload.time_us is None else workload.time_us
        self.steps = steps = Steps.of(workload, np.rint(time_us / speed).astype(np.int64))
        self.block_s = float(design.timing.time_s(tokens=Setup(workload, 1).block_tokens))
        key_count = workload.steps.key_count

        self._cache_counts = [-(-design.nodes // tier.sharing_nodes) * bool(tier.choice) for tier in design.tiers]
        pin_sets = design.nodes if timed and steps.is_prefix else 1
        cached = [
            (tier.choice, Setup(workload, tier.capacity, design.in_bytes, design.seed), count, bool(tier.ttl_us))
            for tier, count in zip(design.tiers, self._cache_counts, strict=True)
            if tier.choice
        ]
        require_room_for_fleet(workload, cached, pin_sets)
        self._presence = np.zeros((sum(self._cache_counts), key_count), np.uint8)
        self._stored_bytes = np.zeros((len(self._presence), key_count * design.in_bytes), np.int64)
        self._states = np.zeros((len(self._presence), STATE_CELLS), np.int64)
        self._pins = np.zeros((pin_sets, key_count), np.uint16)
        self.counts = np.zeros((len(design.tiers), COUNT_CELLS), np.int64)
        self.first_step = 0
        self._buffers = self._make_buffers(key_count)
        self._calls = Calls(apply_step)
        for number, tier in enumerate(design.tiers):
            if tier.choice:
                with explained(tier.choice):
                    self._add_caches(number, tier.choice)
        duration_s = float(steps.time_us[-1]) / 1e6
        self.hierarchy = Hierarchy(
            tiers=self._make_tiers(),
            presence=self._presence,
            stored_bytes=self._stored_bytes,
            caches=self._calls.table,
            hand=self._buffers,
            links=Links.of(design, min(_PEAK_WINDOW_S, duration_s / 10) or _PEAK_WINDOW_S),
            identities=workload.facts.identities,
            step_keys=np.zeros(workload.largest_step, np.uint32),
            is_placed=np.zeros(workload.largest_step, np.bool_),
            top_tiers=design.top_tiers,
            last_resort=len(design.tiers) - design.tiers[-1].is_complete,
            in_bytes=design.in_bytes,
            has_ttl=any(tier.ttl_us for tier in design.tiers),
            is_timed=timed,
        )

    def run(self, loop: Callable[[Slice], None], part: Slice) -> None:
        """The loop knows the caches only by address. Running it from here keeps them alive if it is left behind."""
        loop(part)

    def _make_buffers(self, key_count: int) -> StepBuffers:
        workload, largest = self.workload, self.workload.largest_step
        sizes_bytes = row_sizes_bytes = np.array([self._design.block_bytes])
        if isinstance(workload, ObjectWorkload) and workload.steps.sizes_bytes is not None:
            sizes_bytes, row_sizes_bytes = np.zeros(key_count, np.int64), workload.steps.sizes_bytes
        # Pages that are never written take no memory.
        lengths = largest, 3 * key_count, key_count + largest, key_count
        offered, demoted, dropped, prefetched = (np.empty(length, np.uint32) for length in lengths)
        return StepBuffers(
            np.zeros(1, ORDER),
            np.zeros(key_count, KEY),
            sizes_bytes,
            row_sizes_bytes,
            offered,
            demoted,
            dropped,
            prefetched,
            self.steps.is_prefix,
        )

    def _add_caches(self, number: int, policy: PolicySpec) -> None:
        design, tier = self._design, self._design.tiers[number]
        setup = Setup(self.workload, tier.capacity, design.in_bytes, design.seed)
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
            pins = Pins(self._pins[index] if number < design.gpu_tiers and len(self._pins) > index else passing_pins)
            sizes = ByteSizes(self._stored_bytes[at]) if design.in_bytes else UnitSizes()
            cache = empty_cache(setup, self._states[at], self._presence[at], sizes, pins if has_pins else NoPins())
            expiry = SinceLastUse(setup.heap(), self._buffers.keys, ttl_us) if ttl_us else NoExpiry()
            store = Store(cache, policy.create(setup), expiry, self._buffers, self.counts[number])
            interruptible(partial(self._calls.add, TierCache(store, ttl_us, policy.is_engine)))
            if preloaded is not None:
                self._preload(store, *preloaded)

    def _preload(self, store: Store, keys: Array, sizes: Array) -> None:
        """Start a tier from what the warm-up used most. The warm-up is then not replayed in any tier."""
        self.first_step = step = self.workload.first_scored
        self._buffers.orders["row"] = row = self.steps.first_row(step)
        if self._design.in_bytes:
            self._buffers.sizes_bytes[keys] = sizes
        self._buffers.keys["miss_cause"][keys] = CAPACITY
        preload(store, step, row, int(self.steps.time_us[step]), keys, sizes)

    def _make_tiers(self) -> Array:
        design, tiers, below = self._design, np.zeros(len(self._design.tiers), TIER), 0
        tiers["first_cache"] = np.cumsum([0, *self._cache_counts[:-1]])
        tiers["last_identity"] = -_NO_LIMIT
        for number, given in reversed(list(enumerate(design.tiers))):
            tier = tiers[number]
            tier["kind"] = CACHE if given.choice else COMPLETE if given.is_complete else PEERS
            for field in ("write", "sharing_nodes", "selective_uses", "bytes_factor", "router_credit"):
                tier[field] = getattr(given, field)
            tier["path_credit"] = 1.0 if number < design.top_tiers else self._path_credit(given)
            if given.choice:
                tier["room"] = _NO_LIMIT if given.is_pinned else given.capacity
                tier["joint_room"] = min(_NO_LIMIT, int(tier["room"]) + below)
                below = int(tier["joint_room"]) if given.write == WRITE_BACK else 0
        return tiers

    def _path_credit(self, tier: TierParams) -> float:
        """The share of a block's prefill time that fetching it from this tier saves."""
        slowest = min(self._design.links[link].read_bytes_per_s for link in tier.route)
        if not self.steps.is_prefix:
            return slowest / self._design.links[self._design.tiers[0].route[0]].read_bytes_per_s
        return max(0.0, 1 - self._design.block_bytes * tier.bytes_factor / slowest / self.block_s)

    def accesses(self, workload: ObjectWorkload) -> ObjectLookups:
        steps, timed_steps = workload.steps, len(workload.steps) * self.hierarchy.is_timed
        codes, names = workload.trace.labels("class")
        # Decoding with no prefill in the trace reads KV that was written before it began.
        has_context = bool(workload.passes and workload.passes.is_decode.all())
        return ObjectLookups(
            sizes_bytes=np.zeros(1, np.int64) if steps.sizes_bytes is None else steps.sizes_bytes,
            is_stored=np.array([name != "kv" or has_context for name in names])[codes],
            outcomes=np.zeros(len(steps.keys), ACCESS),
            starts_s=np.zeros(timed_steps),
            ends_s=np.zeros(timed_steps),
            free_s=np.zeros(self._design.nodes),
            compute_s=self._design.step_compute_s,
            has_times=workload.time_us is not None and not workload.has_modelled_times,
        )

    def scheduler(self, workload: PrefixWorkload) -> Scheduler:
        design, blocks, rules = self._design, workload.steps, self._design.scheduling
        engine, requests = np.zeros(1, ENGINE), np.zeros(len(blocks), REQUEST)
        copied = "chunk_tokens retries tokens_per_step group_delay_s prefetch_lead_s timeout_s backoff_s"
        for field in copied.split():
            engine[field] = getattr(rules, field)
        engine["capacity_blocks"] = min(_NO_LIMIT, sum(tier.capacity for tier in design.tiers[: design.gpu_tiers]))
        engine["tokens_per_sequence"] = 1 + rules.draft_tokens
        engine["scored_from_s"] = self.steps.time_us[workload.first_scored] / 1e6
        engine["served"] = self.first_step
        codes, names = workload.trace.labels("class")
        order = list(rules.class_order)
        requests["queue"] = np.array([order.index(name) if name in order else len(order) for name in names])[codes]
        requests["prompt_tokens"] = np.maximum(blocks.input_tokens, 1)
        output_tokens = workload.trace.numbers("output_tokens", np.int64)
        requests["decode_steps"] = np.ceil(np.maximum(output_tokens - 1, 0) / rules.tokens_per_step)
        whole_blocks = -(-(blocks.input_tokens + np.maximum(output_tokens - 1, 0)) // blocks.block_tokens)
        requests["held_blocks"] = np.maximum(whole_blocks, blocks.stored_blocks)
        queues = np.full((design.nodes, len(order) + 1, 2), NONE, np.int64)
        running = np.zeros((design.nodes, rules.max_batch), np.int64)
        nodes = np.zeros(design.nodes, NODE)
        return Scheduler(engine, requests, nodes, queues, running, self._pins, self._states, design.timing)
