"""Estimates of what prompts hold: system prompts, first messages, follow-ups and replies."""

from bisect import bisect_left

import numpy as np
from scipy.optimize import minimize_scalar

from mrc.generators.conversations import MOST_TENANTS
from mrc.generators.fitting.follow_ups import FollowUps, Matches
from mrc.generators.fitting.lru_stats import LruStats
from mrc.generators.fitting.pacing import percentiles
from mrc.generators.keys import Document
from mrc.generators.rng import Flags, Ints

_SHAPE = "p10 p50 p90 p99 max"
_RARE_SHARE, _NEARLY_ALL = 0.005, 0.95


def sharing(lru: LruStats, matches: Matches, opens: Flags) -> Document:
    """The preamble and system prompts, from what first requests found in the cache."""
    shared_tokens = matches.blocks[opens] * lru.blocks.block_tokens
    common_tokens = _common_blocks(lru, matches, np.flatnonzero(opens)) * lru.blocks.block_tokens
    keys: Document = {"common_tokens": common_tokens} if common_tokens else {}
    has_more = shared_tokens > common_tokens
    if has_more.mean() < _RARE_SHARE or has_more.sum() < 2:
        return keys
    _, prompt, uses = np.unique(matches.key[opens][has_more], return_inverse=True, return_counts=True)
    # A match stops at a block's edge, on average half a block before the prompt ends.
    system_tokens = shared_tokens[has_more] - common_tokens + lru.blocks.block_tokens // 2
    return keys | {
        "tenants": min(len(uses), MOST_TENANTS),
        "tenant_zipf": _zipf_exponent(np.sort(uses)[::-1]),
        # A prompt's first use finds nothing, and so looks like a conversation with none.
        "system_share": min((len(prompt) + len(uses)) / len(has_more), 1),
        "system_tokens": percentiles(system_tokens, "p10 p50 p90 max", 1),
    }


def _common_blocks(lru: LruStats, matches: Matches, rows: Ints) -> int:
    """The length of the longest prefix that nearly all the rows found in the cache."""

    def is_rare(depth: int) -> bool:
        keys = lru.keys_at(rows[matches.blocks[rows] > depth], depth)
        return bool(np.unique(keys, return_counts=True)[1].max(initial=0) < _NEARLY_ALL * len(rows))

    return bisect_left(range(matches.blocks[rows].max()), True, key=is_rare)


def _zipf_exponent(uses: Ints) -> float:
    """The maximum-likelihood exponent for counts in descending order."""
    log_ranks = np.log(np.arange(1, len(uses) + 1))

    def surprise(exponent: float) -> float:
        return float(exponent * (uses @ log_ranks) / uses.sum() + np.log(np.exp(-exponent * log_ranks).sum()))

    return float(minimize_scalar(surprise, bounds=(0, 4), method="bounded").x) if len(uses) > 1 else 1.0


def lengths(lru: LruStats, follow_ups: FollowUps, opens: Flags, output_tokens: Ints) -> Document:
    input_tokens = lru.blocks.input_tokens
    history_tokens = input_tokens - follow_ups.shared_blocks * lru.blocks.block_tokens
    keys: Document = {
        "first_tokens": percentiles(history_tokens[opens | follow_ups.restarts], "p10 p25 p50 p75 p90 p99 max", 1),
        "reply_tokens": percentiles(output_tokens, "p10 p50 p90 max", 1) if output_tokens.any() else 0,
        "context_limit_tokens": max(int((input_tokens + output_tokens).max()), 32),
        "cache_replies": bool(np.mean(lru.blocks.stored_tokens > input_tokens) > 0.5),
    }
    count = max(1, np.count_nonzero(~follow_ups.opens))
    shares = {"edit": follow_ups.edits, "regenerate": follow_ups.regenerates, "restart": follow_ups.restarts}
    keys |= {name: flags.sum() / count for name, flags in shares.items() if flags.mean() >= _RARE_SHARE / 5}
    if not follow_ups.appends.any():
        return keys | {"message_tokens": keys.pop("first_tokens")}
    base = follow_ups.base[follow_ups.appends]
    growth_tokens, replied_tokens = input_tokens[follow_ups.appends] - input_tokens[base], output_tokens[base]
    # A prompt that grew by less than the last reply cannot have repeated all of it.
    repeated_share = float(np.clip(np.quantile(growth_tokens / np.maximum(replied_tokens, 1), 0.25), 0, 1))
    keys |= {"reasoning": 1 - repeated_share} if repeated_share < 0.9 else {}
    message_tokens = growth_tokens - replied_tokens * (1 - keys.get("reasoning", 0))
    return keys | {"message_tokens": percentiles(message_tokens, _SHAPE, 1)}
