"""Logs whose cached tokens come from a plain model of a fleet, in which a fault can be planted."""

import random
from collections import OrderedDict

from tests.traffic import requests

DURATION_S, BLOCK_TOKENS, NODES = 3600, 64, 4


def traffic(seed, conversations):
    """(time, conversation, path) in order. Four tenants each have a system prompt."""
    rng, rows = random.Random(seed), []
    for number in range(conversations):
        time_s, tokens = rng.uniform(0, DURATION_S), rng.randrange(4, 40) * BLOCK_TOKENS
        for _ in range(rng.randrange(1, 10)):
            rows += [(time_s, number, [(number % 4, 512), (4 + number, tokens)])] * (time_s < DURATION_S)
            time_s, tokens = time_s + rng.lognormvariate(3.8, 0.9), tokens + rng.randrange(1, 10) * BLOCK_TOKENS
    return sorted(rows)


def logged(
    seed=0,
    fault=None,
    start_s=1800,
    end_s=DURATION_S,
    *,
    room_blocks=10**9,
    only=None,
    has_nodes=True,
    conversations=400,
):
    """`only` is a column and the label that the fault is confined to."""
    rng, rows, caches = random.Random(seed), traffic(seed, conversations), [OrderedDict() for _ in range(NODES)]
    columns, restarted = {"node": [], "tenant": [], "model": [], "cached_tokens": []}, set()
    for time_s, number, path in rows:
        node = number // 4 % NODES
        labels = {"node": f"pod-{node}", "tenant": f"team-{number % 4}", "model": f"model-{number % 2}"}
        acting = fault if start_s <= time_s < end_s and (not only or labels[only[0]] == only[1]) else None
        if acting == "routing":
            labels["node"] = f"pod-{(node := rng.randrange(NODES))}"
        if acting == "restart" and node not in restarted:
            caches[node].clear()
            restarted.add(node)
        cache, ttl_s = caches[node], 40 if acting == "ttl" else 1e9
        keys = [(chain, block) for chain, tokens in path for block in range(tokens // BLOCK_TOKENS)]
        while len(cache) > (150 if acting == "capacity" else room_blocks):
            cache.popitem(last=False)
        hit = next((at for at, key in enumerate(keys) if time_s - cache.get(key, -1e9) >= ttl_s), len(keys))
        for key in reversed(keys):
            cache[key] = time_s
            cache.move_to_end(key)
        for name, value in (labels | {"cached_tokens": hit * BLOCK_TOKENS * (acting != "caching-off")}).items():
            columns[name].append(value)
    if not has_nodes:
        del columns["node"]
    times_s, numbers, paths = zip(*rows, strict=True)
    return requests(times_s, paths, conversation=numbers, **columns)
