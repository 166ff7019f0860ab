"""Which requests form a conversation, and what each did to it, as far as a trace shows."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.rng import Flags, Ints
from mrc.trace import PrefixTrace
from mrc.trace.columns import latest, starts_run
from mrc.trace.entries import first_seen_ids
from mrc.trace.transform import group_codes

# Many hits end where a system prompt ends. A few that do so are a conversation's retries, unless they are far apart.
_MANY_HITS = 30
_FEW_HITS = 4
_FAR_APART_SHARE = 0.25


@dataclass(frozen=True)
class Matches:
    """Each request's longest match in an unbounded cache."""

    blocks: Ints
    #: The match's last block, and the request that touched it last. Both are -1 without a match.
    key: Ints
    source: Ints

    @classmethod
    def of(cls, lru: LruStats) -> "Matches":
        steps, runs = lru.blocks, lru.runs
        blocks = np.bincount(runs.step, runs.length, len(steps)).astype(np.int64)
        key, source = np.full((2, len(steps)), -1)
        is_deepest = runs.depth + runs.length == blocks[runs.step]
        source[runs.step[is_deepest]] = runs.previous_step[is_deepest]
        matched = np.flatnonzero(blocks)
        key[matched] = lru.keys_at(matched, blocks[matched] - 1)
        return cls(blocks, key, source)


def logged_conversations(trace: PrefixTrace) -> Ints | None:
    """The trace's own conversations, numbered from 0. None if it has no two requests of one."""
    if not trace.has("conversation"):
        return None
    numbers = first_seen_ids(group_codes(trace, "conversation"))
    return numbers if numbers.max() + 1 < len(trace) else None


def inferred_conversations(lru: LruStats, matches: Matches) -> Ints:
    """A request continues another if it repeats most of that prompt, beyond any system prompt."""
    _, first, group, hits = np.unique(matches.key, return_index=True, return_inverse=True, return_counts=True)
    last_s = np.full(len(hits), -np.inf)
    np.maximum.at(last_s, group, lru.time_s)
    is_far_apart = last_s - lru.time_s[first] > _FAR_APART_SHARE * np.ptp(lru.time_s)
    is_public = (hits >= _MANY_HITS) | ((hits >= _FEW_HITS) & is_far_apart)
    repeats_most = 2 * matches.blocks >= lru.blocks.lookup_blocks[matches.source]
    rows = np.flatnonzero((matches.key >= 0) & ~is_public[group] & repeats_most)
    links = coo_array((np.ones(len(rows), np.int8), (rows, matches.source[rows])), shape=(len(group),) * 2)
    return np.asarray(connected_components(links, directed=False)[1], np.int64)


class FollowUps:
    """Per request: its place in its conversation. The flags that describe a follow-up exclude one another."""

    def __init__(self, lru: LruStats, matches: Matches, conversation: Ints) -> None:
        self.conversation = conversation
        order = np.argsort(conversation, kind="stable")
        first = latest(starts_run(conversation[order]))
        self.turn, self.previous, opener = np.empty((3, len(order)), np.int64)
        self.turn[order] = np.arange(len(order)) - first
        self.previous[order] = np.roll(order, 1)
        opener[order] = order[first]
        self.opens: Flags = self.turn == 0

        lookup_blocks, input_tokens = lru.blocks.lookup_blocks, lru.blocks.input_tokens
        #: What the conversation's first request found already there: its system prompt.
        self.shared_blocks: Ints = matches.blocks[opener]
        repeatable = np.minimum(lookup_blocks, lookup_blocks[self.previous]) - self.shared_blocks
        self.restarts: Flags = ~self.opens & (2 * (matches.blocks - self.shared_blocks) < repeatable)
        continues = ~self.opens & ~self.restarts
        #: The request that a follow-up builds on. Where sub-agents interleave, it is not the previous one.
        self.base: Ints = np.where(matches.blocks > self.shared_blocks, matches.source, self.previous)
        is_same = (input_tokens == input_tokens[self.base]) & (matches.blocks == lookup_blocks)
        self.regenerates: Flags = continues & is_same
        dropped = lookup_blocks[self.base] - matches.blocks
        self.edits: Flags = continues & (dropped > 0) & (2 * dropped >= (lookup_blocks - matches.blocks)[self.base])
        self.edits &= ~is_same
        self.appends: Flags = continues & ~is_same & ~self.edits
