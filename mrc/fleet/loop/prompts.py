"""Looking a request up in the tiers, fetching what is found, and counting each token by its source and cause."""

from typing import NamedTuple, Self

import numpy as np

from mrc.curves.checkpoints import Needs
from mrc.fleet.loop.kv_tiers import ALL_BLOCKS, KvTiers
from mrc.fleet.loop.params import CAPACITY, CAUSES, CHECKPOINT, COLD, INVALIDATION, FleetParams
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.step_time import StepTime, attention_pairs

#: The conversation's last prompt had `earlier_blocks`, so a new block within that depth replaces an old one. Filled in
#: are the tokens that a tier held but were quicker to compute, and the time that the fetch took.
PROMPT = record(i8="input_tokens is_refused earlier_blocks declined_tokens", f8="fetch_s")
#: What the request at hand takes from a tier: blocks, the tokens in them, and the keys of a checkpoint.
_SHARE = record(i8="blocks tokens checkpoint_keys", f8="ready_s")


@struct(inlined=False)
class Prompts(NamedTuple):
    tiers: KvTiers
    prompts: Array
    #: By request, source and cause. The last source is recomputing, and hits of the top tier are under the first cause.
    tokens: Array
    #: Per tier, and then for none.
    shares: Array
    needs: Needs
    block_tokens: int
    timing: StepTime
    #: Of a node. A rank alone computes a prompt that many times slower than `timing` gives for the node.
    attention_ranks: int

    @classmethod
    def of(cls, params: FleetParams, workload: PrefixWorkload, tiers: KvTiers) -> Self:
        blocks, trace = workload.steps, workload.trace
        prompts = np.zeros(len(blocks), PROMPT)
        prompts["input_tokens"] = blocks.input_tokens
        if limit := params.scheduling.max_context:
            prompts["is_refused"] = blocks.input_tokens + trace.numbers("output_tokens", np.int64) > limit
        if trace.has("conversation"):
            previous = workload.lineage.previous
            # A shorter prompt is a new thread of the conversation, such as a sub-agent, and not a rewritten one.
            goes_on = (previous >= 0) & (blocks.input_tokens >= blocks.input_tokens[previous])
            goes_on &= trace.table["conversation"].is_valid().to_numpy()
            prompts["earlier_blocks"] = goes_on * (blocks.input_tokens[previous] // blocks.block_tokens)
        tokens = np.zeros((len(blocks), len(params.tiers) + 1, len(CAUSES)), np.int32)
        shares, speed = np.zeros(len(params.tiers) + 1, _SHARE), (params.timing, params.attention_ranks)
        return cls(tiers, prompts, tokens, shares, workload.needs, blocks.block_tokens, *speed)

    def worth(self, request: int, blocks: int) -> int:
        """The tokens in the request's first blocks."""
        return as_int(min(blocks * self.block_tokens, self.prompts[request]["input_tokens"]))

    def open(self, request: int) -> int:
        """Make the prompt the step at hand, and return its blocks."""
        blocks = as_int(self.tiers.finder.prompt_blocks[request])
        self.tiers.finder.open(request, blocks, 0, ALL_BLOCKS)
        return blocks

    def look_up(self, rank: int, request: int, is_counted: bool, now_s: float) -> tuple[int, float]:
        """Fetch the blocks that the request takes from the tiers. Returns how many, and when they are there."""
        stack = self.tiers.finder.stack
        self.open(request)
        matched = self.tiers.finder.survey(rank, is_counted)
        taken = usable = self._resumable(rank, request, matched)
        if stack.is_timed and stack.last_resort == len(stack.tiers):
            taken = self._worth_fetching(rank, request, usable, now_s)
        if is_counted:
            self._classify(rank, request, matched, usable, taken)
        self._resumable(rank, request, taken)
        ready_s = self.fetch(rank, request, taken, 0, now_s)
        self.prompts[request]["fetch_s"] = ready_s - now_s
        return taken, ready_s

    def _resumable(self, rank: int, request: int, depth: int) -> int:
        """How many of the first `depth` blocks lie before a checkpoint that some tier holds, if one is needed.

        It notes where that checkpoint's keys are.
        """
        finder, needs, shares = self.tiers.finder, self.needs, self.shares
        position, run_depth = 0, 0
        while True:
            for tier in range(len(shares)):
                shares[tier]["checkpoint_keys"] = 0
            first = end = 0
            while depth and first == end and len(needs.following):
                run = finder.found.runs[position]
                if depth > run_depth + run["stop"] - run["start"]:
                    position, run_depth = position + 1, run_depth + run["stop"] - run["start"]
                elif depth <= run_depth:
                    position = run_depth = 0
                else:
                    first, end = needs.after(run["start"] + depth - 1 - run_depth, request)
                    depth -= first == end
            for piece in range(first, end):
                key = needs.starts[piece]
                chain = finder.steps.chain_of(key)
                while key < needs.stops[piece]:
                    tier, stop = finder.locate(rank, chain, key, needs.stops[piece], 0)
                    shares[tier]["checkpoint_keys"] += stop - key
                    key = stop
            if shares[len(shares) - 1]["checkpoint_keys"] == 0:
                return depth
            depth -= 1

    def _share_out(self, request: int, depth: int) -> None:
        """Note how many of the first `depth` keys each tier has."""
        found, start = self.tiers.finder.found, 0
        # Only a prompt's last block can be short.
        end_tokens = self.worth(request, depth) if depth <= self.tiers.finder.prompt_blocks[request] else 2**62
        for tier in range(len(self.shares)):
            self.shares[tier]["blocks"] = self.shares[tier]["tokens"] = 0
        for position in range(found.length[0]):
            run = found.runs[position]
            stop, share = min(depth, start + run["stop"] - run["start"]), self.shares[run["value"]]
            share["blocks"] += stop - start
            share["tokens"] += max(0, min(stop * self.block_tokens, end_tokens) - start * self.block_tokens)
            start = stop

    def _worth_fetching(self, rank: int, request: int, matched: int, now_s: float) -> int:
        """How many of the matched blocks to take, so that fetching them and computing the rest is quickest."""
        found, stack = self.tiers.finder.found, self.tiers.finder.stack
        best, best_gain_s, depth = 0, 0.0, 0
        for position in range(found.length[0]):
            if depth == matched:
                break
            run = found.runs[position]
            depth = min(matched, depth + run["stop"] - run["start"])
            if depth < matched and found.runs[position + 1]["value"] == run["value"]:
                continue
            usable, wait_s = self._resumable(rank, request, depth), 0.0
            self._share_out(request, usable)
            for tier in range(stack.top_tiers, len(stack.tiers)):
                share, params = self.shares[tier], stack.tiers[tier]
                keys, key_bytes = (
                    share["blocks"] + share["checkpoint_keys"],
                    self.tiers.block_bytes * params["bytes_factor"],
                )
                if 0 < share["tokens"] < params["least_fetch_tokens"]:
                    wait_s = np.inf
                elif keys:
                    wait_s = max(wait_s, stack.links.quote_s(tier, rank, keys, key_bytes, now_s))
            tokens = float(self.worth(request, usable))
            gain_s = self.attention_ranks * self.timing.marginal_s(tokens, attention_pairs(0.0, tokens), 0.0) - wait_s
            if gain_s >= best_gain_s:
                best, best_gain_s = usable, gain_s
        return best

    def _classify(self, rank: int, request: int, matched: int, usable: int, taken: int) -> None:
        """Class each token of the prompt, in place of any earlier attempt's count."""
        finder, prompt, absent = self.tiers.finder, self.prompts[request], len(self.shares) - 1
        for source in range(absent + 1):
            for cause in range(self.tokens.shape[2]):
                self.tokens[request, source, cause] = 0
        gap_cause, depth, earlier = CAPACITY, 0, prompt["earlier_blocks"]
        for position in range(finder.found.length[0]):
            run = finder.found.runs[position]
            key, used_stop = run["start"], finder.chains[run["chain"]]["used_stop"]
            while key < run["stop"]:
                source, cause, stop = run["value"] if depth < taken else absent, COLD, run["stop"]
                for edge in (taken - depth, usable - depth, earlier - depth, used_stop - key):
                    stop = min(stop, key + edge) if edge > 0 else stop
                if source >= finder.stack.top_tiers:
                    cause, stop = finder.cause(rank, run["chain"], key, stop, source)
                if cause == COLD and source == absent and depth < earlier and key >= used_stop:
                    cause = INVALIDATION
                if usable <= depth < matched:
                    cause = CHECKPOINT
                elif depth == matched:
                    gap_cause = cause
                elif depth > matched and cause == CAPACITY and run["value"] < absent:
                    # The block is there, so what made the gap before it is to blame.
                    cause = gap_cause
                self.tokens[request, source, cause] += self.worth(request, depth + stop - key) - self.worth(
                    request, depth
                )
                key, depth = stop, depth + stop - key
        self.tokens[request, absent, COLD] += prompt["input_tokens"] - self.worth(request, depth)
        prompt["declined_tokens"] = self.worth(request, usable) - self.worth(request, taken)

    def fetch(self, rank: int, request: int, taken: int, is_ahead: int, now_s: float) -> float:
        """Send for the first `taken` keys found, and for the checkpoint last noted. Returns when all are there."""
        finder, stack, ready_s = self.tiers.finder, self.tiers.finder.stack, now_s
        self._share_out(request, taken)
        for tier in range(len(stack.tiers)):
            share, params, is_counting = self.shares[tier], stack.tiers[tier], stack.links.state[0]["is_counting"]
            keys = share["checkpoint_keys"] * (1 - is_ahead)
            size_bytes = (share["tokens"] + keys * self.block_tokens) * (self.tiers.block_bytes // self.block_tokens)
            share["ready_s"] = stack.read(tier, rank, share["blocks"] + keys, size_bytes, False, now_s)
            params["checkpoint_reads"] += keys * is_counting
            params["prefetch_read_bytes"] += size_bytes * is_counting * is_ahead * (tier >= stack.top_tiers)
            ready_s = max(ready_s, share["ready_s"])
        for position in range(finder.found.length[0]):
            run = finder.found.runs[position]
            known = finder.chains[run["chain"]]
            if taken > 0 and run["value"] >= stack.top_tiers:
                self.tiers.expect(rank, run["chain"], run["start"], self.shares[run["value"]]["ready_s"], now_s)
            elif (
                taken > 0
                and known["fetch_rank"] == rank
                and min(run["stop"], run["start"] + taken) > known["fetch_start"]
            ):
                # Another request's fetch may still be bringing it.
                ready_s = max(ready_s, known["fetched_s"])
            taken -= run["stop"] - run["start"]
        return ready_s
