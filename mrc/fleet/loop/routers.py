"""Which rank serves a step. Where a real router draws lots on a tie, ties here go round the ranks in turn.

Sources: Dynamo's lib/kv-router/src/scheduling/selector.rs and sequences/prompt_registry.rs; SGLang's
sgl-model-gateway/src/policies/cache_aware.rs and tree.rs; the scorers of llm-d/llm-d-inference-scheduler 520af47.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import asdict

from mrc.fleet.loop.holders import Holders
from mrc.fleet.loop.params import DECODES, PREFILLS, ROUTERS, FleetParams, as_record
from mrc.fleet.loop.runs import RunTables
from mrc.fleet.loop.schedule import LiveRanks
from mrc.fleet.loop.stack import Stack
from mrc.fleet.loop.steps import Steps
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int, mix
from mrc.policies.cache import fact
from mrc.policies.workload import PrefixWorkload, Workload

ROUND_ROBIN, RANDOM, LEAST_LOADED, STICKY, PREFIX_HASH, KV_AWARE, CACHE_AWARE, LLM_D, TOPOLOGY_AWARE, RECORDED = range(
    len(ROUTERS)
)
#: How often SGLang's router trims its history.
_SWEEP_S = 60.0
#: The work that a rank has been given and has not finished. The loop fills in its engine's metrics, `waiting` and
#: `kv_use`. `matched` is for the step at hand.
_LOAD = record(i8="requests blocks prefill_tokens waiting matched", f8="kv_use")
_BOOKING = record(i4="rank is_open blocks prefill_tokens")


@struct(inlined=False)
class Router(NamedTuple):
    #: One record: the fields of `RouterParams`, and those added in `of`.
    settings: Array
    steps: Steps
    live: LiveRanks
    loads: Array
    bookings: Array
    #: Per step, or one for all: its conversation, and its rank where that is known beforehand.
    conversations: Array
    placement: Array
    #: Per step, for `prefix-hash`: the hash of its head, or 0 for none.
    hashes: Array
    #: Per conversation, 1 + its rank.
    homes: Array
    #: Per tier, and then 0 for none: what a block there is worth.
    credits: Array
    #: For Dynamo, the prompts in flight.
    active: Holders
    #: A table for each rank of the prompts sent there, and then one of 1 + the first rank to get each block.
    history: RunTables

    @classmethod
    def of(
        cls,
        params: FleetParams,
        workload: Workload,
        steps: Steps,
        stack: Stack,
        live: LiveRanks,
        placement: Array | None,
        most_runs: int,
    ) -> Self:
        router, ranks, rule = params.router, params.ranks, list(ROUTERS).index(params.router.name)
        block_tokens = workload.steps.block_tokens if isinstance(workload, PrefixWorkload) else 1
        if placement is not None or ranks == 1:
            rule = ROUND_ROBIN if placement is None else RECORDED
        elif rule == TOPOLOGY_AWARE and params.role == DECODES:
            rule = LEAST_LOADED
        hash_blocks = max(1, router.hash_tokens // block_tokens)
        estimates = rule == LLM_D and router.estimate_tokens > 0
        keeps_history = rule == CACHE_AWARE or estimates
        shares_blocks = rule == KV_AWARE and params.role not in (PREFILLS, DECODES)
        settings = asdict(router) | {
            "rule": rule,
            "role": params.role,
            "turn": 0,
            "attention_ranks": params.attention_ranks,
            "draws": params.seed << 40 & (2**62 - 1),
            "next_sweep_s": _SWEEP_S,
            "block_tokens": block_tokens,
            "block_s": float(params.timing.marginal_s(block_tokens, 0, 0)) * params.attention_ranks,
            "looks_inside": rule in (KV_AWARE, LLM_D, TOPOLOGY_AWARE)
            and not (estimates or (rule == KV_AWARE and params.role == DECODES)),
            "shares_blocks": shares_blocks,
            "remembered_blocks": max(1, router.estimate_tokens // block_tokens) if estimates else keeps_history << 62,
            "history_blocks": (router.estimate_history_tokens if estimates else router.history_tokens) // block_tokens,
        }
        credits = stack.tiers["path_credit" if rule == TOPOLOGY_AWARE else "router_credit"]
        if rule == LLM_D:
            credits = np.where(np.arange(len(credits)) < params.gpu_tiers, 1.0, router.offload_credit * (credits > 0))
        conversations = (
            workload.lineage.conversations if isinstance(workload, PrefixWorkload) and rule == STICKY else None
        )
        if conversations is None and rule == STICKY and workload.trace.has("tenant"):
            conversations = workload.steps.per_step(workload.trace.labels("tenant")[0])  # type: ignore[union-attr]
        conversations = np.zeros(1, np.int32) if conversations is None else conversations.astype(np.int32)
        return cls(
            as_record(settings),
            steps,
            live,
            np.zeros(ranks, _LOAD),
            np.zeros(len(steps.time_us), _BOOKING),
            conversations,
            np.full(1, -1, np.int32) if placement is None else placement.astype(np.int32),
            _hashes(workload, hash_blocks) if rule == PREFIX_HASH else np.zeros(1, np.uint64),
            np.zeros(int(conversations.max()) + 1, np.int32),
            np.append(credits, 0.0),
            Holders.empty(steps, ranks * shares_blocks),
            RunTables.empty((ranks + 1) * keeps_history, steps.chain_count, most_runs * keeps_history),
        )

    def route(self, caches: Any, step: int, blocks: int, tokens: int, now_s: float) -> int:
        """Choose a rank for a prompt of so many full blocks and tokens, which `caches` has open, and book it there."""
        settings, live = self.settings[0], self.live
        rule, conversation = settings["rule"], fact(self.conversations, step)
        rank, credit, remembered = self._in_turn(settings["turn"]), 0.0, min(blocks, settings["remembered_blocks"])
        matched = self._match(step, remembered, now_s) if settings["remembered_blocks"] else 0
        if rule == RECORDED:
            rank = rank if fact(self.placement, step) < 0 else fact(self.placement, step)
        elif rule == RANDOM:
            rank = live.by_place[as_int(mix(settings["draws"] + settings["turn"]) % np.uint64(live.ranks()))]
        elif rule == PREFIX_HASH:
            rank = self._hashed(self.hashes[step]) if self.hashes[step] else rank
        elif rule == STICKY and self.homes[conversation] and live.is_live[self.homes[conversation] - 1]:
            rank = as_int(self.homes[conversation]) - 1
        elif rule == CACHE_AWARE:
            rank = self._owner_or_least_loaded(step, matched, tokens)
        elif rule != ROUND_ROBIN:
            rank, credit = self._cheapest(caches, step, blocks, tokens, now_s)
        settings["turn"] += 1
        self.homes[conversation] = rank + 1
        if remembered:
            self._remember(rank, step, remembered, matched)
        if settings["shares_blocks"]:
            self.active.hold(rank, step, blocks)
        booking, load = self.bookings[step], self.loads[rank]
        booking["rank"], booking["is_open"], booking["blocks"] = rank, True, blocks
        booking["prefill_tokens"] = max(0, tokens - int(credit * settings["block_tokens"] + 0.5))
        load["requests"] += 1
        load["blocks"] += blocks
        load["prefill_tokens"] += booking["prefill_tokens"]
        return as_int(rank)

    def _in_turn(self, turn: int) -> int:
        """Each node's first rank, then each one's second, and so on."""
        node_ranks = self.settings[0]["attention_ranks"]
        if node_ranks == 1:
            # It is asked for every rank and request, and divisions are slow.
            return as_int(self.live.by_place[turn % self.live.ranks()])
        nodes = self.live.ranks() // node_ranks
        return as_int(self.live.by_place[turn % nodes * node_ranks + turn // nodes % node_ranks])

    def _hashed(self, word: Any) -> int:
        """A hash that falls on an empty place is drawn again, so only prefixes of nodes that come or go are moved."""
        places = np.uint64(len(self.live.by_place))
        while as_int(word % places) >= self.live.ranks():
            word = mix(word)
        return as_int(self.live.by_place[as_int(word % places)])

    def end_prefill(self, step: int) -> None:
        booking = self.bookings[step]
        self.loads[booking["rank"]]["prefill_tokens"] -= booking["prefill_tokens"]
        booking["prefill_tokens"] = 0

    def end(self, step: int) -> None:
        booking = self.bookings[step]
        if booking["is_open"]:
            booking["is_open"], load = False, self.loads[booking["rank"]]
            self.end_prefill(step)
            load["requests"] -= 1
            load["blocks"] -= booking["blocks"]
            if self.settings[0]["shares_blocks"]:
                self.active.hold(as_int(booking["rank"]), step, 0)

    def _cheapest(self, caches: Any, step: int, blocks: int, tokens: int, now_s: float) -> tuple[int, float]:
        """The rank, and the credit for the blocks that it has."""
        settings, ranks = self.settings[0], self.live.ranks()
        rule, best, best_credit, lowest, fewest = settings["rule"], 0, 0.0, np.inf, 0
        longest_queue, shortest_queue = 0, 2**62
        for place in range(ranks * (rule == LLM_D)):
            waiting = self.loads[self.live.by_place[place]]["waiting"]
            longest_queue, shortest_queue = max(longest_queue, waiting), min(shortest_queue, waiting)
        for offset in range(ranks):
            rank = self._in_turn(settings["turn"] + offset)
            load, credit, wait_s = self.loads[rank], 0.0, 0.0
            if settings["looks_inside"]:
                credit, wait_s = caches.credit(rank, self.credits, now_s)
            cost, requests = max(0.0, (load["prefill_tokens"] + tokens) / settings["block_tokens"] - credit), 0
            if rule == KV_AWARE:
                cost = load["blocks"] if settings["role"] == DECODES else settings["prefill_scale"] * cost
                if settings["shares_blocks"]:
                    cost += self.active.blocks[rank] + self.active.lacking(rank, step, blocks)
            elif rule == LLM_D:
                prefix = (credit + load["matched"]) / max(1, min(blocks, settings["remembered_blocks"] or blocks))
                queue = (load["waiting"] - shortest_queue) / max(1, longest_queue - shortest_queue)
                cost = settings["queue"] * queue + settings["kv_use"] * load["kv_use"] - settings["prefix"] * prefix
            else:
                cost = cost + min(wait_s / settings["block_s"], credit) if rule == TOPOLOGY_AWARE else 0.0
                requests = load["requests"]
            if cost < lowest or (cost == lowest and requests < fewest):
                best, best_credit, lowest, fewest = rank, credit, cost, requests
        return best, best_credit

    def _match(self, step: int, blocks: int, now_s: float) -> int:
        """Note how many leading blocks each rank's history has, and return the most."""
        settings, steps, most = self.settings[0], self.steps, 0
        sweeps = settings["rule"] == LLM_D or now_s >= settings["next_sweep_s"]
        settings["next_sweep_s"] = (now_s // _SWEEP_S + 1) * _SWEEP_S
        for place in range(self.live.ranks()):
            rank = self.live.by_place[place]
            if sweeps:
                self.history.trim(rank, settings["history_blocks"])
            matched, value = 0, 1
            for span in range(steps.offsets[step], steps.offsets[step + 1]):
                key, stop = 0, min(steps.span_keys(span), blocks - matched)
                while value and key < stop:
                    value, end = self.history.at(rank, as_int(steps.chains[span]), key, stop)
                    key = end if value else key
                matched += key
            self.loads[rank]["matched"], most = matched, max(most, matched)
        return most

    def _owner_or_least_loaded(self, step: int, matched: int, tokens: int) -> int:
        """The first rank to get the last matched block, or else the lowest that has it. Ties go to the lowest."""
        settings, loads, steps, live = self.settings[0], self.loads, self.steps, self.live
        least, most_requests, owner = live.by_place[live.ranks() - 1], 0, 0
        for place in range(live.ranks() - 1, -1, -1):
            rank = live.by_place[place]
            least = rank if loads[rank]["requests"] <= loads[least]["requests"] else least
            owner = rank if loads[rank]["matched"] == matched else owner
            most_requests = max(most_requests, loads[rank]["requests"])
        fewest = loads[least]["requests"]
        is_uneven = most_requests - fewest > settings["load_gap"] and most_requests > settings["load_ratio"] * fewest
        if is_uneven or min(tokens, matched * settings["block_tokens"]) <= settings["match_share"] * tokens:
            return as_int(least)
        span, key = steps.offsets[step], matched - 1
        while key >= steps.span_keys(span):
            span, key = span + 1, key - steps.span_keys(span)
        first = self.history.at(len(loads), as_int(steps.chains[span]), key, key + 1)[0] - 1
        return first if live.is_live[first] and loads[first]["matched"] == matched else owner

    def _remember(self, rank: int, step: int, blocks: int, matched: int) -> None:
        """Deepest first, so that tails are forgotten before heads."""
        steps, first_span, depth = self.steps, self.steps.offsets[step], 0
        span = first_span
        while depth < blocks:
            span, depth = span + 1, depth + steps.span_keys(span)
        while span > first_span:
            span -= 1
            depth -= steps.span_keys(span)
            chain, stop = as_int(steps.chains[span]), min(steps.span_keys(span), blocks - depth)
            self.history.assign(rank, chain, 0, stop, 1, 1)
            self.history.assign(len(self.loads), chain, max(0, matched - depth), stop, rank + 1, rank + 1)


def _hashes(workload: Workload, hash_blocks: int) -> Array:
    """Of the identity of each step's last hashed key. 0 for a step without any."""
    if isinstance(workload, PrefixWorkload):
        depths = np.minimum(workload.blocks.lookup_blocks, hash_blocks) - 1
        identities = _block_makers(workload, depths) << 32 | depths
    else:
        offsets = workload.steps.offsets
        lasts = slice(None) if offsets is None else np.minimum(offsets[:-1] + hash_blocks, offsets[1:]) - 1
        identities, depths = workload.facts.identities[workload.steps.keys[lasts]], np.zeros(1)
    hashes = mix((identities & (2**63 - 1)).astype(np.uint64))
    return np.where(depths < 0, np.uint64(0), hashes)


def _block_makers(workload: PrefixWorkload, depths: Array) -> Array:
    """Per request, the first to have had its block at that depth. It is one with a span on that chain as long."""
    blocks = workload.blocks
    owners = np.repeat(np.arange(len(blocks)), np.diff(blocks.span_offsets))
    chains, makers = blocks.span_chains.astype(np.int64), np.zeros(len(blocks), np.int64)
    # Along each chain, the longest span so far only grows.
    order = np.argsort(chains, kind="stable")
    reached = np.maximum.accumulate((chains << 32 | blocks.span_blocks)[order])
    offsets = depths[owners] - blocks.chain_depths[chains]
    is_last = (offsets >= 0) & (offsets < blocks.span_blocks)
    makers[owners[is_last]] = owners[order[np.searchsorted(reached, (chains << 32 | offsets + 1)[is_last])]]
    return makers
