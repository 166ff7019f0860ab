"""Which node serves a step. Ties go round the nodes in turn."""

from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import asdict

from mrc.fleet.loop.hierarchy import Hierarchy
from mrc.fleet.loop.links import READ
from mrc.fleet.loop.params import ROUTERS, FleetParams, as_record
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int, mix
from mrc.policies.cache import fact
from mrc.policies.workload import PrefixWorkload, Workload

ROUND_ROBIN, LEAST_LOADED, STICKY, PREFIX_HASH, KV_AWARE, CACHE_AWARE, TOPOLOGY_AWARE, RECORDED = range(len(ROUTERS))
_LOAD = record(i8="requests", f8="prefill_blocks decode_blocks")
_BOOKING = record(i4="node", f4="prefill_blocks decode_blocks")


@struct
class Router(NamedTuple):
    #: One record: the fields of `RouterParams`, and those added in `of`.
    settings: Array
    #: Per node: the work that it has been given and has not finished.
    loads: Array
    #: Per step: its node and its part of that load.
    bookings: Array
    #: Per step, and for each conversation 1 + its node.
    conversations: Array
    homes: Array
    recorded: Array
    #: By node and key: whether the key was ever sent there.
    history: Array

    @classmethod
    def of(cls, params: FleetParams, workload: Workload, recorded: Array | None, block_s: float) -> Self:
        rule = RECORDED if recorded is not None else list(ROUTERS).index(params.router.name)
        settings = asdict(params.router) | {"rule": rule, "turn": 0, "hash_blocks": 1, "block_s": block_s}
        conversations = workload.facts.conversations
        if isinstance(workload, PrefixWorkload):
            settings["hash_blocks"] = max(1, params.router.hash_tokens // workload.steps.block_tokens)
        elif len(conversations) > 1:
            conversations = workload.steps.per_step(conversations)
        return cls(
            as_record(settings),
            np.zeros(params.nodes, _LOAD),
            np.zeros(len(workload.steps), _BOOKING),
            np.ascontiguousarray(conversations, np.int32),
            np.zeros(int(conversations.max()) + 1, np.int32),
            np.zeros(1, np.int32) if recorded is None else recorded.astype(np.int32),
            np.zeros((params.nodes, workload.steps.key_count if rule == CACHE_AWARE else 0), np.bool_),
        )

    def looks_inside(self) -> bool:
        rule = self.settings[0]["rule"]
        return bool(len(self.loads) > 1 and (rule == KV_AWARE or rule == TOPOLOGY_AWARE))

    def route(self, tiers: Hierarchy, step: int, length: int, now_s: float) -> int:
        """Choose a node for the first `length` of `tiers.step_keys`, and book the load there."""
        settings, nodes = self.settings[0], len(self.loads)
        rule, conversation = settings["rule"], fact(self.conversations, step)
        chosen, prefill_blocks = as_int(settings["turn"] % nodes), float(length)
        if rule == RECORDED:
            chosen = fact(self.recorded, step)
        elif rule == STICKY and self.homes[conversation]:
            chosen = as_int(self.homes[conversation]) - 1
        elif rule == PREFIX_HASH and length:
            identity = fact(tiers.identities, tiers.step_keys[min(length, settings["hash_blocks"]) - 1])
            chosen = as_int(mix(identity & (2**63 - 1)) % np.uint64(nodes))
        elif rule != ROUND_ROBIN and nodes > 1:
            chosen, prefill_blocks = self._cheapest(tiers, length, now_s)
        settings["turn"] += 1
        self.homes[conversation] = chosen + 1
        for position in range(length if rule == CACHE_AWARE else 0):
            self.history[chosen, tiers.step_keys[position]] = True
        booking, load = self.bookings[step], self.loads[chosen]
        booking["node"], booking["prefill_blocks"], booking["decode_blocks"] = chosen, prefill_blocks, length
        load["requests"] += 1
        load["prefill_blocks"] += booking["prefill_blocks"]
        load["decode_blocks"] += booking["decode_blocks"]
        return chosen

    def node_of(self, step: int) -> int:
        return as_int(self.bookings[step]["node"])

    def end_prefill(self, step: int) -> None:
        booking = self.bookings[step]
        self.loads[booking["node"]]["prefill_blocks"] -= booking["prefill_blocks"]
        booking["prefill_blocks"] = 0

    def end(self, step: int) -> None:
        self.end_prefill(step)
        load = self.loads[self.node_of(step)]
        load["requests"] -= 1
        load["decode_blocks"] -= self.bookings[step]["decode_blocks"]

    def _cheapest(self, tiers: Hierarchy, length: int, now_s: float) -> tuple[int, float]:
        settings, nodes = self.settings[0], len(self.loads)
        follows_history = settings["rule"] == CACHE_AWARE and not self._is_uneven()
        best, lowest, prefill_blocks = 0, (np.inf, 0), float(length)
        for offset in range(nodes):
            node = as_int((settings["turn"] + offset) % nodes)
            load, cost, uncached_blocks = self.loads[node], 0.0, float(length)
            if self.looks_inside():
                credit, wait_s = self._credit(tiers, node, length, now_s)
                uncached_blocks -= credit
                cost = load["prefill_blocks"] + uncached_blocks
                if settings["rule"] == KV_AWARE:
                    cost = settings["prefill_scale"] * cost + load["decode_blocks"]
                else:
                    cost += min(wait_s / settings["block_s"], credit)
            elif follows_history:
                matched = 0
                while matched < length and self.history[node, tiers.step_keys[matched]]:
                    matched += 1
                cost = -float(matched) if matched > settings["match_share"] * length else 0.0
            if (cost, as_int(load["requests"])) < lowest:
                best, lowest, prefill_blocks = node, (cost, as_int(load["requests"])), uncached_blocks
        return best, prefill_blocks

    def _is_uneven(self) -> bool:
        most, least = 0, 2**62
        for node in range(len(self.loads)):
            most, least = max(most, self.loads[node]["requests"]), min(least, self.loads[node]["requests"])
        return bool(most - least > self.settings[0]["load_gap"] and most > self.settings[0]["load_ratio"] * least)

    def _credit(self, tiers: Hierarchy, node: int, length: int, now_s: float) -> tuple[float, float]:
        """The blocks of prefill that the node's tiers would save, and the longest backlog on the way to them."""
        credit, wait_s, previous = 0.0, 0.0, -1
        for position in range(length):
            tier = tiers.locate(node, as_int(tiers.step_keys[position]))
            if tier < len(tiers.tiers):
                params = tiers.tiers[tier]
                worth = params["router_credit"] if self.settings[0]["rule"] == KV_AWARE else params["path_credit"]
                if worth == 0 and tiers.buffers.is_prefix:
                    break
                credit += worth
                if tier != previous and tiers.is_timed:
                    wait_s, previous = max(wait_s, tiers.links.backlog_s(tier, node, READ, now_s)), tier
            elif tiers.buffers.is_prefix:
                break
        return credit, wait_s
