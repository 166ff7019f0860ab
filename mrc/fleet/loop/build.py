"""The empty caches of some nodes, as the loops take them."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from mrc.fleet.loop.holders import Holders
from mrc.fleet.loop.keeps_running import KeepsRunning
from mrc.fleet.loop.key_cache import KEY, KeyCache, SinceLastUse, StepBuffers, apply_keys
from mrc.fleet.loop.kv_finder import CHAIN, FIRST_CACHE_TABLE, KvFinder
from mrc.fleet.loop.kv_tiers import KvTiers
from mrc.fleet.loop.links import Links
from mrc.fleet.loop.object_tiers import ObjectTiers
from mrc.fleet.loop.params import CAPACITY, SELECTIVE, FleetParams
from mrc.fleet.loop.run_cache import KeysOfRuns, LruRuns, Moves, apply_moves
from mrc.fleet.loop.run_expiry import RunExpiry
from mrc.fleet.loop.runs import RunList, RunTables
from mrc.fleet.loop.schedule import LiveRanks, Schedule
from mrc.fleet.loop.stack import Stack
from mrc.fleet.loop.steps import Steps
from mrc.jit.arrays import Array
from mrc.jit.calls import Calls
from mrc.jit.slices import interruptible
from mrc.policies.cache import STATE_CELLS, ByteSizes, NoPins, Pins, UnitSizes
from mrc.policies.contract import Policy
from mrc.policies.setup import Setup
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.replay.faults import explained
from mrc.replay.footprint import require_room_for_fleet
from mrc.replay.single import empty_cache, preload
from mrc.replay.store import COUNT_CELLS, NoExpiry, Store

_PEAK_WINDOW_S = 10.0


def steps_by_node(placement: Array, nodes: int) -> list[Array]:
    return np.split(np.argsort(placement, kind="stable"), np.cumsum(np.bincount(placement, minlength=nodes))[:-1])


def _sees_single_keys(stack: Stack) -> Array:
    """By tier, for requests."""
    tiers, is_cache = stack.tiers, stack.tiers["is_by_key"] != 0
    # Running requests pin runs in one tier only.
    is_pinned_apart = (np.arange(len(tiers)) < stack.gpu_tiers) & (stack.is_timed and stack.gpu_tiers > 1)
    is_by_key = is_cache & ((tiers["is_lru"] == 0) | is_pinned_apart)
    # Why a block left is known by key or by run, not both.
    return np.asarray(is_cache if stack.has_ttl and is_by_key.any() else is_by_key)


class Caches:
    """The loops know caches that see single keys only by address, so this must outlive them."""

    def __init__(
        self,
        params: FleetParams,
        workload: Workload,
        steps: Steps,
        placement: Array | None,
        most_runs: int,
        *,
        timed: bool,
    ) -> None:
        """A `placement` is each step's rank, for policies that need to know it beforehand."""
        self._params, self._workload, self._steps, self._placement = params, workload, steps, placement
        self._is_prefix = is_prefix = isinstance(workload, PrefixWorkload)
        self._schedule = params.schedule or Schedule.fixed(params.nodes)
        self.live = LiveRanks.of(self._schedule, params.attention_ranks)
        links = Links.of(params, min(_PEAK_WINDOW_S, float(steps.time_us[-1]) / 1e7) or _PEAK_WINDOW_S)
        block_s = params.timing.marginal_s(Setup(workload, 1).block_tokens, 0, 0) * params.attention_ranks
        self.stack = stack = Stack.of(params, links, float(block_s) if is_prefix else None, timed=timed)
        tiers, counts = stack.tiers, np.array(params.cache_counts)
        if is_prefix:
            tiers["is_by_key"] = _sees_single_keys(stack)
        key_counts, run_counts = counts * tiers["is_by_key"], counts * (1 - tiers["is_by_key"])
        by_key = [number for number, count in enumerate(key_counts) if count]
        first_rows, first_tables = (
            np.cumsum(key_counts) - key_counts,
            FIRST_CACHE_TABLE + np.cumsum(run_counts) - run_counts,
        )
        tiers["first_cache"] = np.where(tiers["is_by_key"], first_rows, first_tables)
        trackers = np.where(tiers["tracked_blocks"], counts, 1) * (tiers["write"] == SELECTIVE)
        tiers["times_offset"], cache_tables = run_counts.sum(), run_counts.sum() * (1 + stack.has_ttl)
        tiers["first_tracker"] = FIRST_CACHE_TABLE + cache_tables + np.cumsum(trackers) - trackers
        tables = int(FIRST_CACHE_TABLE + cache_tables + trackers.sum())

        pin_sets = params.ranks * (timed and is_prefix and any(number < params.gpu_tiers for number in by_key))
        key_count = workload.steps.key_count if by_key else 0
        needs = [(self._policy(at), self._setup(at), int(counts[at]), bool(params.tiers[at].ttl_us)) for at in by_key]
        require_room_for_fleet(workload, needs, pin_sets, (tables + 2 * params.ranks) * steps.chain_count * is_prefix)
        self._presence = np.zeros((key_counts.sum(), key_count), np.uint8)
        self._stored_bytes = np.zeros((len(self._presence), key_count * params.in_bytes), np.int64)
        self._pins, self._buffers = np.zeros((pin_sets, key_count), np.uint16), self._make_buffers(key_count)
        self._chains = np.zeros(steps.chain_count * is_prefix, CHAIN)
        self._moves = Moves(*(RunList.empty(most_runs * is_prefix) for _ in Moves._fields))
        #: By tier: the cells of `Store.counts`.
        self.counts = np.zeros((len(tiers), COUNT_CELLS), np.int64)
        #: The steps before this one are not replayed, since a policy has preloaded what they left.
        self.first_step = 0
        self._calls, self._most_runs, self._tables = Calls(apply_moves if is_prefix else apply_keys), most_runs, tables
        for number in by_key:
            with explained(self._policy(number)):
                self._add_key_caches(number)

    def object_tiers(self) -> ObjectTiers:
        caches = self._presence, self._stored_bytes, self._calls.table, self._buffers
        step = np.zeros(2, np.int64), np.zeros(self._workload.largest_step, np.bool_)
        keys = self._workload.facts.identities, self._steps.chains
        return ObjectTiers(self.stack, *caches, *keys, *step, self._params.in_bytes)

    def kv_tiers(self) -> KvTiers:
        assert isinstance(self._workload, PrefixWorkload)
        params, steps, blocks = self._params, self._steps, self._workload.blocks
        tables = RunTables.empty(self._tables, steps.chain_count, self._most_runs)
        lengths = blocks.lookup_blocks.astype(np.int64), blocks.stored_blocks.astype(np.int64)
        lists = RunList.empty(self._most_runs), RunList.empty(self._most_runs)
        keys = self._presence, self._buffers.keys
        finder = KvFinder(self.stack, steps, *lengths, self._chains, tables, *keys, *lists, self.live.is_live)
        holders, aside_blocks = Holders.empty(steps, params.ranks), np.zeros(params.ranks, np.int64)
        lru = LruRuns(tables, self._moves, RunExpiry(tables, holders, self.stack.has_ttl))
        return KvTiers(finder, lru, self._calls.table, holders, self._pins, aside_blocks, params.block_bytes)

    def _policy(self, number: int) -> PolicySpec:
        policy = self._params.tiers[number].policy
        assert policy is not None
        return policy

    def _setup(self, number: int) -> Setup:
        return Setup(self._workload, self._params.tiers[number].capacity, self._params.in_bytes, self._params.seed)

    def _make_buffers(self, key_count: int) -> StepBuffers:
        workload, largest = self._workload, self._workload.largest_step
        sizes_bytes = row_sizes_bytes = np.array([self._params.block_bytes])
        if isinstance(workload, ObjectWorkload) and workload.steps.sizes_bytes is not None:
            sizes_bytes, row_sizes_bytes = np.zeros(key_count, np.int64), workload.steps.sizes_bytes
        # Pages that are never written take no memory.
        lengths = largest, 3 * key_count, key_count + largest, key_count
        offered, demoted, dropped, prefetched = (np.empty(length, np.uint32) for length in lengths)
        keys = np.zeros(key_count, KEY)
        return StepBuffers(
            self.stack.orders,
            keys,
            sizes_bytes,
            row_sizes_bytes,
            offered,
            demoted,
            dropped,
            prefetched,
            self._is_prefix,
        )

    def _add_key_caches(self, number: int) -> None:
        params, tier, policy, setup = (
            self._params,
            self._params.tiers[number],
            self._policy(number),
            self._setup(number),
        )
        count, ttl_us, by_cache = params.cache_counts[number], tier.ttl_us or 0, None
        if self._placement is not None and policy.needs_placement:
            by_cache = steps_by_node(self._placement // tier.sharing_ranks, count)
        preloaded = policy.preloaded(setup)
        # Only running requests hold pins between steps, so the tiers outside the GPUs can share one set.
        passing_pins = setup.per_key(np.uint16)
        # An engine's own rules say what it evicts, and a step of one object has nothing to protect.
        has_pins = not policy.is_engine and (self._workload.largest_step > 1 or self._is_prefix)
        has_running = number < params.gpu_tiers and len(self._pins) > 0
        row = self.stack.tiers[number]
        row["renews"] = policy.is_plain_lru or policy.sees_ends or (policy.is_engine and has_running)
        starts_s = np.repeat(self._schedule.starts_s, params.attention_ranks)[:: tier.sharing_ranks]
        is_warmed = starts_s <= self._steps.time_us[self._workload.first_scored] / 1e6
        for index in range(count):
            if by_cache:
                setup = replace(setup, served_steps=by_cache[index])
                preloaded = policy.preloaded(setup)
            at = row["first_cache"] + index
            pins = Pins(self._pins[index] if has_running else passing_pins)
            sizes = ByteSizes(self._stored_bytes[at]) if params.in_bytes else UnitSizes()
            state = np.zeros(STATE_CELLS, np.int64)
            cache = empty_cache(setup, state, self._presence[at], sizes, pins if has_pins else NoPins())
            expiry = SinceLastUse(setup.heap(), self._buffers.keys, ttl_us) if ttl_us else NoExpiry()
            hooks = policy.create(setup)
            hooks = cast(Policy, KeepsRunning.create(setup, hooks, pins)) if policy.is_engine and has_running else hooks
            store = Store(cache, hooks, expiry, self._buffers, self.counts[number])
            keys = KeyCache(store, ttl_us, policy.is_engine)
            of_runs = KeysOfRuns(keys, self._moves, self._steps, self.stack.tiers[number : number + 1])
            interruptible(partial(self._calls.add, of_runs if self._is_prefix else keys))
            if preloaded is not None and is_warmed[index]:
                self._preload(store, *preloaded)

    def _preload(self, store: Store, keys: Array, sizes: Array) -> None:
        """Start a tier from what the warm-up used most. The warm-up is then not replayed in any tier."""
        self.first_step = step = self._workload.first_scored
        self.stack.orders["row"] = row = self._workload.first_scored_row
        if self._params.in_bytes:
            self._buffers.sizes_bytes[keys] = sizes
        self._buffers.keys["miss_cause"][keys] = CAPACITY
        if self._is_prefix:
            chains = np.searchsorted(self._steps.first_keys, keys, side="right") - 1
            np.maximum.at(self._chains["computed_stop"], chains, keys + 1)
        preload(store, step, row, int(self._steps.time_us[step]), keys, sizes)
