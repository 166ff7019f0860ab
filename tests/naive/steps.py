"""Random small traces, each with the steps that a plain reading of the counting rules gives."""

import random
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from mrc.trace import ObjectTrace, PrefixTrace, Provenance, path_column

CLASSES = ["disposable", "batch", "other", "other", "interactive", "shared", "uncacheable"]
STOP_REASONS = ["end_turn", "tool_calls", "length", "tool_use", None]


@dataclass
class Use:
    key: object
    row: dict
    #: What a hit counts. Zero for a block that is stored but not looked up.
    worth: int = 1
    size: int = 1
    depth: int = 0
    parent: object = None
    identity: int = 0
    is_checkpoint: bool = False


@dataclass
class Step:
    time_us: int
    uses: list = field(default_factory=list)
    #: For requests.
    stored_tokens: int | None = None
    row: dict | None = None
    #: Where a model needs checkpoints: by depth in blocks, the keys that resuming there takes.
    resumes: dict | None = None


def random_requests(seed, count=60):
    """Forks at any token, repeats, replies, empty prompts, unlogged tails and equal times."""
    rng = random.Random(seed)
    rows, lengths, time_s = [], [], 0.0
    for index in range(count):
        base = rng.choice(rows[-8:]) if rows and rng.random() < 0.85 else {"tokens": [], "conversation": None}
        kept = len(base["tokens"]) if rng.random() < 0.6 else rng.randint(0, len(base["tokens"]))
        tokens = base["tokens"][:kept] if len(base["tokens"]) < 40 else base["tokens"][:5]
        added = rng.choice([0, 0, 1, 3, 4, 8, 13])
        if added:
            chain = tokens[-1][0] if tokens and tokens[-1][1] + 1 == lengths[tokens[-1][0]] else len(lengths)
            if chain == len(lengths) or rng.random() < 0.3:
                chain = len(lengths)
                lengths.append(0)
            tokens = tokens + [(chain, lengths[chain] + offset) for offset in range(added)]
            lengths[chain] += added
        reply = rng.choice([0, 0, rng.randint(0, len(tokens))])
        time_s += rng.choice([0, 0.5, 1, 1, 7])
        rows.append(
            {
                "index": index,
                "tokens": tokens,
                "time_s": time_s,
                "input_tokens": len(tokens) - reply + (rng.randint(1, 9) if rng.random() < 0.1 else 0),
                "output_tokens": rng.choice([reply, 40, 300]),
                "conversation": base["conversation"] if kept and rng.random() < 0.7 else index,
                "class": rng.choice(CLASSES),
                "priority": rng.choice([None, None, 10, 80]),
                "stop_reason": STOP_REASONS[added % 5],
                "after_tool_result": [None, True, False][kept % 3],
            }
        )
    rows[0]["class"] = "uncacheable"
    return rows


def prefix_trace(rows):
    offsets, chains, used = [0], [], []
    for row in rows:
        for chain, offset in dict(row["tokens"]).items():
            chains.append(chain * 7 - 3)
            used.append(offset + 1)
        offsets.append(len(chains))
    names = "time_s", "input_tokens", "output_tokens", "conversation", "class", "priority"
    names += "stop_reason", "after_tool_result"
    columns = {name: [row.get(name) for row in rows] for name in names}
    path = path_column(*(np.array(values, np.int64) for values in (offsets, chains, used)))
    return PrefixTrace.build(pa.table(columns | {"path": path}), Provenance(), "requests")


def request_steps(rows, block_tokens, partial_block=False, engine=False):
    steps, makers, last_in_conversation = [], {}, {}
    for row in rows:
        prompt = row["input_tokens"]
        tokens = row["tokens"] + [("private", row["index"])] * max(0, prompt - len(row["tokens"]))
        if engine and len(tokens) > prompt:
            tokens = tokens[:-1]
        ends = list(range(block_tokens, len(tokens) + 1, block_tokens))
        if partial_block and len(tokens) % block_tokens:
            ends.append(len(tokens))
        step = Step(round((row["time_s"] - rows[0]["time_s"]) * 1e6), stored_tokens=len(tokens))
        before = last_in_conversation.get(row["conversation"])
        row = row | {"turn": before["turn"] + 1 if before else 0}
        last_in_conversation[row["conversation"]] = row
        row["prompt_blocks"] = sum(end <= prompt for end in ends)
        for depth, end in enumerate(ends):
            key = tokens[end - 1], end
            worth = end - depth * block_tokens if end <= prompt - engine else 0
            identity = makers.setdefault(key, row["index"]) << 32 | depth
            step.uses.append(Use(key, row, worth, 1, depth, step.uses[-1].key if depth else None, identity))
        step.row = row
        steps.append(step)
    return steps


def random_accesses(seed, count=300, grouped=False, sizes="fixed"):
    """Hot keys, sequential runs and negative keys. Sizes are "fixed" per key, "changing" or "equal"."""
    rng = random.Random(seed)
    rows, key, step, time_s = [], 0, 0, 0.0
    for _ in range(count):
        key = key + 1 if rng.random() < 0.3 else int(rng.paretovariate(0.4)) % 50 - 5
        if not grouped or rng.random() < 0.3:
            step += 1
            time_s += rng.choice([0, 0.5, 1, 1, 7])
        size_bytes = {"fixed": key * key % 7 + 1, "changing": rng.randint(0, 9), "equal": 3}[sizes]
        row = {"key": key, "step": step, "time_s": time_s, "size_bytes": size_bytes, "cost": float(key % 3 + 1)}
        rows.append(row | {"class": rng.choice(CLASSES), "tenant": rng.choice("aaabc")})
    rows[0]["class"] = "uncacheable"
    return rows


def object_trace(rows):
    return ObjectTrace.build(pa.Table.from_pylist(rows), Provenance(), "accesses")


def access_steps(rows, in_bytes=False):
    steps, index = {}, 0
    for row in rows:
        step = steps.setdefault(row["step"], Step(round((row["time_s"] - rows[0]["time_s"]) * 1e6)))
        if all(use.key != row["key"] for use in step.uses):
            facts = row | {"index": index, "conversation": row["tenant"], "turn": 0}
            step.uses.append(Use(row["key"], facts, 1, row["size_bytes"] if in_bytes else 1, identity=row["key"]))
            index += 1
    return list(steps.values())
