"""Routers that work everything out anew for each request, by the rules in the sources of the real ones.

A rank offers `in_flight`, `waiting`, `kv_use()`, `leading(keys)` and `backlog_s(tier, now_s)`.
"""

from dataclasses import dataclass, field
from fractions import Fraction


class Router:
    """Round robin. Where a real router draws lots among the best, the first from the rank whose turn it is wins."""

    def __init__(self, params, ranks, block_tokens, role, reached):
        self.params, self.settings, self.ranks, self.block_tokens = params, params.router, ranks, block_tokens
        self.role, self.reached, self.turn = role, reached, 0

    def route(self, request, now_s):
        first, self.turn = self.turn % len(self.ranks), self.turn + 1
        rank = min(self.ranks[first:] + self.ranks[:first], key=lambda rank: self.cost(rank, request, now_s))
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
    """The weighted sum of the queue, KV use and prefix scorers. The estimate's index is large enough to forget none."""

    def __init__(self, *given):
        super().__init__(*given)
        self.index = {rank: set() for rank in self.ranks}

    def hashes(self, request):
        return request.prompt[: self.settings.estimate_tokens // self.block_tokens]

    def prefix_score(self, rank, request):
        if self.settings.estimate_tokens:
            hashes = self.hashes(request)
            return Fraction(len(self.index[rank] & set(hashes)), len(hashes) or 1)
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
        self.index[rank].update(self.hashes(request))


@dataclass
class Branch:
    text: list
    #: The worker that made it. A split leaves it to both halves.
    last_tenant: object
    children: dict = field(default_factory=dict)


class Sglang(Router):
    """`select_worker` in cache_aware.rs on the radix tree of tree.rs, with blocks for characters and no eviction."""

    def __init__(self, *given):
        super().__init__(*given)
        self.root = Branch([], None)

    def route(self, request, now_s):
        settings, loads = self.settings, [len(rank.in_flight) for rank in self.ranks]
        is_imbalanced = max(loads) - min(loads) > settings.load_gap and max(loads) > min(loads) * settings.load_ratio
        parent, branch, shared, matched = self.match(request.prompt)
        is_matched = matched * self.block_tokens > settings.match_share * request.input_tokens
        rank = branch.last_tenant if is_matched and not is_imbalanced else self.ranks[loads.index(min(loads))]
        self.reached["imbalanced"] += is_imbalanced and is_matched
        if shared < len(branch.text):
            tail, branch = branch, Branch(branch.text[:shared], branch.last_tenant)
            tail.text = tail.text[shared:]
            parent.children[branch.text[0]], branch.children[tail.text[0]] = branch, tail
        if rest := request.prompt[matched:]:
            branch.children[rest[0]] = Branch(rest, rank)
        return rank

    def match(self, text):
        """The branch where the match ends and its parent, and the length of the match in that branch and in all."""
        parent, branch, shared, matched = None, self.root, 0, 0
        while shared == len(branch.text) and matched < len(text) and text[matched] in branch.children:
            parent, branch = branch, branch.children[text[matched]]
            # A key names its whole prefix, so none is equal behind one that differs.
            shared = sum(own == other for own, other in zip(branch.text, text[matched:], strict=False))
            matched += shared
        return parent, branch, shared, matched


ROUTERS = {
    "round-robin": Router,
    "least-loaded": LeastLoaded,
    "sticky": Sticky,
    "kv-aware": Dynamo,
    "cache-aware": Sglang,
    "llm-d": LlmD,
    "topology-aware": TopologyAware,
}
