"""Routers that work everything out anew for each request, by the rules in the sources of the real ones.

A rank offers `in_flight`, `waiting`, `kv_use()`, `leading(keys)` and `backlog_s(tier, now_s)`.
"""

from collections import defaultdict
from fractions import Fraction
from itertools import takewhile

EVICTION_INTERVAL_S = 60


class Router:
    """Round robin. Where a real router draws lots among the best, the first from the rank whose turn it is wins."""

    def __init__(self, params, ranks, block_tokens, role, reached):
        self.params, self.settings, self.ranks, self.block_tokens = params, params.router, ranks, block_tokens
        self.role, self.reached, self.turn = role, reached, 0

    def route(self, request, now_s):
        first, self.turn = self.turn % len(self.ranks), self.turn + 1
        each = self.params.attention_ranks
        turns = [rank for place in range(each) for rank in self.ranks[place::each]]
        rank = min(turns[first:] + turns[:first], key=lambda rank: self.cost(rank, request, now_s))
        self.note(rank, request)
        return rank

    def cost(self, rank, request, now_s):
        return 0

    def note(self, rank, request):
        pass


class LeastLoaded(Router):
    def cost(self, rank, request, now_s):
        return len(rank.in_flight)


class Sticky(Router):
    def __init__(self, *given):
        super().__init__(*given)
        self.homes = {}

    def cost(self, rank, request, now_s):
        return rank is not self.homes.get(request.conversation), len(rank.in_flight)

    def note(self, rank, request):
        self.homes[request.conversation] = rank


class Dynamo(Router):
    """`worker_logit` in selector.rs, with the loads of prompt_registry.rs.

    In a disaggregated fleet, the prefill router tracks no active blocks, and the decode router assumes no reuse.
    """

    def __init__(self, *given):
        super().__init__(*given)
        self.uncached_tokens = {}

    def credit(self, at):
        return self.params.tiers[at].router_credit

    def credited(self, rank, request):
        """The tiers of the leading blocks that the router knows of."""
        found = [*rank.leading(request.prompt), None]
        return found[: next(depth for depth, at in enumerate(found) if at is None or not self.credit(at))]

    def overlap_blocks(self, rank, request):
        return sum(map(self.credit, self.credited(rank, request)))

    def prefill_blocks(self, rank, request):
        active_tokens = sum(self.uncached_tokens[other] for other in rank.in_flight if not other.is_prefilled)
        return max(0, (active_tokens + request.input_tokens) / self.block_tokens - self.overlap_blocks(rank, request))

    def cost(self, rank, request, now_s):
        active = [key for other in [*rank.in_flight, request] for key in other.prompt]
        if self.role == "decode":
            return len(active)
        prefill_blocks = self.settings.prefill_scale * self.prefill_blocks(rank, request)
        return prefill_blocks + (0 if self.role == "prefill" else len(set(active)))

    def note(self, rank, request):
        cached_tokens = int(self.overlap_blocks(rank, request) * self.block_tokens + 0.5)
        self.uncached_tokens[request] = max(0, request.input_tokens - cached_tokens)


class TopologyAware(Dynamo):
    """A block is worth the share of its prefill that a fetch saves, and a link's backlog can take that away."""

    @property
    def block_s(self):
        return self.params.timing.marginal_s(self.block_tokens, 0, 0) * self.params.attention_ranks

    def credit(self, at):
        tier = self.params.tiers[at]
        slowest = min(self.params.links[link].read_bytes_per_s for link in tier.route)
        return max(0, 1 - self.params.block_bytes * tier.bytes_factor / slowest / self.block_s) if at else 1

    def cost(self, rank, request, now_s):
        if self.role == "decode":
            return len(rank.in_flight)
        backlog_s = max((rank.backlog_s(at, now_s) for at in self.credited(rank, request)), default=0)
        lost_blocks = min(backlog_s / self.block_s, self.overlap_blocks(rank, request))
        return self.prefill_blocks(rank, request) + lost_blocks, len(rank.in_flight)


class LlmD(Router):
    """The weighted sum of the queue, KV use and prefix scorers.

    The estimate's index is an LRU for each rank. Of the oldest prompt it loses the tail first, and llm-d's the head.
    """

    def __init__(self, *given):
        super().__init__(*given)
        self.index = defaultdict(dict)

    def hashes(self, request):
        return request.prompt[: self.settings.estimate_tokens // self.block_tokens]

    def prefix_score(self, rank, request):
        if self.settings.estimate_tokens:
            hashes = self.hashes(request)
            return Fraction(sum(key in self.index[rank] for key in hashes), len(hashes) or 1)
        found, tiers = rank.leading(request.prompt), self.params.tiers
        known = next((depth for depth, at in enumerate(found) if not tiers[at].router_credit), len(found))
        return Fraction(sum(self.settings.offload_credit if at else 1 for at in found[:known])) / (
            len(request.prompt) or 1
        )

    def cost(self, rank, request, now_s):
        queues = [len(other.waiting) for other in self.ranks]
        spread = max(queues) - min(queues)
        queue_score = Fraction(max(queues) - len(rank.waiting), spread) if spread else 1
        scores = self.prefix_score(rank, request), queue_score, 1 - rank.kv_use()
        weights = self.settings.prefix, self.settings.queue, self.settings.kv_use
        return -sum(Fraction(weight) * score for weight, score in zip(weights, scores, strict=True))

    def note(self, rank, request):
        remember(self.index[rank], self.hashes(request))
        most_keys = self.settings.estimate_history_tokens // self.block_tokens
        self.reached["estimate forgotten"] += forget(self.index[rank], most_keys)


class Sglang(Router):
    """`select_worker` in cache_aware.rs, on the tree of tree.rs with a node for each block.

    So a sweep cuts a worker's history to the block, where SGLang drops whole leaves. Where SGLang takes any worker that
    has a node, this takes the lowest.
    """

    def __init__(self, *given):
        super().__init__(*given)
        #: By key, the worker that made its node. No later one takes its place.
        self.last_tenant, self.histories, self.sweeps = {}, defaultdict(dict), 0

    def tenants(self, key):
        return [rank for rank in self.ranks if key in self.histories[rank]]

    def route(self, request, now_s):
        settings, loads = self.settings, [len(rank.in_flight) for rank in self.ranks]
        while (self.sweeps + 1) * EVICTION_INTERVAL_S <= now_s:
            self.sweeps += 1
            for history in self.histories.values():
                self.reached["history swept"] += forget(history, settings.history_tokens // self.block_tokens)
        is_imbalanced = max(loads) - min(loads) > settings.load_gap and max(loads) > min(loads) * settings.load_ratio
        matched, rank = list(takewhile(self.tenants, request.prompt)), self.ranks[loads.index(min(loads))]
        is_matched = len(matched) * self.block_tokens > settings.match_share * request.input_tokens
        self.reached["imbalanced"] += is_imbalanced and is_matched
        if is_matched and not is_imbalanced:
            rank, tenants = self.last_tenant[matched[-1]], self.tenants(matched[-1])
            self.reached["the owner has forgotten"] += rank not in tenants
            self.reached["the owner is not the lowest"] += rank in tenants[1:]
            rank = rank if rank in tenants else tenants[0]
        self.last_tenant |= dict.fromkeys(request.prompt[len(matched) :], rank)
        remember(self.histories[rank], request.prompt)
        return rank


def remember(history, keys):
    for key in reversed(keys):
        history[key] = history.pop(key, None)


def forget(history, most_keys):
    """Returns how many."""
    oldest = list(history)[: max(0, len(history) - most_keys)]
    for key in oldest:
        del history[key]
    return len(oldest)


ROUTERS = {
    "round-robin": Router,
    "least-loaded": LeastLoaded,
    "sticky": Sticky,
    "kv-aware": Dynamo,
    "cache-aware": Sglang,
    "llm-d": LlmD,
    "topology-aware": TopologyAware,
}
