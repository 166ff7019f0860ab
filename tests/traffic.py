"""Traces written out by hand."""

import numpy as np
import pyarrow as pa

import mrc
from mrc.trace import path_column


def requests(times_s, paths, output_tokens=1, **columns):
    """Each path is a list of (chain, tokens)."""
    entries = np.array([entry for path in paths for entry in path], np.int64).reshape(-1, 2)
    offsets = np.cumsum([0, *map(len, paths)])
    return pa.table(
        {
            "time_s": np.asarray(times_s, float),
            "input_tokens": [sum(tokens for _, tokens in path) for path in paths],
            "output_tokens": np.full(len(paths), output_tokens),
            "path": path_column(offsets, entries[:, 0].copy(), entries[:, 1].copy()),
        }
        | columns
    )


def unshared(times_s, input_tokens, **columns):
    lengths = np.broadcast_to(input_tokens, len(times_s)).tolist()
    return requests(times_s, [[(chain, tokens)] for chain, tokens in enumerate(lengths)], **columns)


def conversations(
    count, turns, pause_s=10.0, think_s=None, output_tokens=100, *, gap_s=2.0, turn_tokens=2048, stores_replies=False
):
    """One starts every `gap_s`, and each turn adds to the prompt before it."""
    cells = sorted((number * gap_s + turn * pause_s, number, turn) for number in range(count) for turn in range(turns))
    times_s, numbers, places = map(np.array, zip(*cells, strict=True))
    reply_tokens = output_tokens * stores_replies
    ends = (places + 1) * (turn_tokens + reply_tokens)
    columns = {"conversation": numbers, "input_tokens": ends - reply_tokens}
    columns |= {} if think_s is None else {"think_s": pa.array(np.full(len(cells), think_s), mask=places == 0)}
    return requests(times_s, [[entry] for entry in zip(numbers, ends, strict=True)], output_tokens, **columns)


def picker(seed):
    random = np.random.default_rng(seed)
    return lambda *values: values[random.integers(len(values))]


def random_fleet(pick):
    """Options of `simulate` for closed loops, preemption, refusals, attention ranks and nodes that only prefill."""
    experts = {"model": "qwen3-30b-a3b", "gpus": 4}
    return {
        **pick({}, experts, experts | {"attention_dp": 4, "expert_parallel": 4}, experts | {"attention_dp": 2}),
        **pick({}, {}, {"prefill_nodes": 1}, {"prefill_nodes": 2, "prefill_gpus": pick(4, 16)}),
        **pick({}, {}, {"arrivals": "logged"}, {"arrivals": "closed"}, {"clients": pick(1, 16)}),
        "nodes": pick(1, 1, 3),
        "router": pick("round-robin", "kv-aware", "cache-aware", "llm-d"),
        "kv_tokens": pick(None, 8000, 70_000),
        "max_context": pick(None, None, 5000, 65_000),
        "draft_tokens": pick(0, 0, 4),
    }


def poisson_s(rate, count, seed=0):
    return np.cumsum(np.random.default_rng(seed).exponential(1 / rate, count))


def simulated(trace, **options):
    return mrc.simulate(trace, **{"tipping": False} | options)


def by_name(rows, field, key="name"):
    return {row[key]: row[field] for row in rows}
