"""Replay a trace through vLLM's own offloading manager, and set its hits beside those that mrc predicts.

It needs vLLM 0.35 or 0.36 beside mrc, and no GPU: see docs/vllm-plugin.md. Requests are served one at a time, and
`time.monotonic` gives the trace's clock. The manager is called as vLLM's connector calls it.

    python scripts/replay_vllm.py trace.parquet --policy lru,arc,hazard,my_module:MyPolicy --sizes 1638,6553
"""

import argparse
import gc
import json
import os
import sys
import time
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path
from unittest import mock

import numpy as np

# Tests import this as scripts.replay_vllm.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from measuring import print_machine, print_table

import mrc
from mrc.ingest import load
from mrc.policies.inference.hazard.prefixes import AGE_PER_UNTIMED_STEP_US, turn_endings
from mrc.policies.setup import Setup
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules

PLUGIN = "mrc.plugins.vllm_hazard:HazardPolicy"
#: The facts that clients send, and the policy of mrc that then stands for the plug-in.
HINTS = {
    "none": ((), "vllm-hazard"),
    "sent": (("after_tool_result",), "vllm-hazard:hints=true"),
    "all": (("after_tool_result", "stops_for_tool"), "hazard"),
}
QUARTERS = 4


class Connector:
    """What vLLM's connector does with its manager for one request, for a model with one kind of KV."""

    def __init__(self, policy, capacity_blocks):
        from vllm.v1.kv_offload import base
        from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

        module, _, name = (PLUGIN if policy == "hazard" else policy).rpartition(":")
        self.base, self.manager = base, CPUOffloadingManager(capacity_blocks, name, module or None)
        # In 0.35 the counts are properties, which the connector's own subclass fills in.
        self.older_context = type("Context", (base.ReqContext,), {"num_prompt_tokens": None, "num_tokens": None})

    def context(self, name, params, positions, prompt_tokens, all_tokens):
        counts = {"num_prompt_tokens": prompt_tokens, "num_tokens": all_tokens}
        if hasattr(self.base.ReqContext, "get_prefix_keys"):
            return self.base.ReqContext(name, params, **counts, _offload_key_positions=positions)
        context = self.older_context(name, params)
        vars(context).update(counts)
        context._offload_key_positions.update(positions)
        return context

    def serve(self, context, keys, prompt_blocks, gpu_blocks):
        """Returns the leading blocks that hit, on the GPU or in the tier."""
        manager, hit, trigger = self.manager, self.base.LookupResult.HIT, self.base.StoreTrigger.ON_COMPUTE
        manager.on_new_request(context)
        loaded = list(takewhile(lambda key: manager.lookup(key, context) is hit, keys[gpu_blocks:prompt_blocks]))
        if loaded:
            manager.prepare_load(loaded, context)
            manager.complete_load(loaded, context)
        # After a load it offers only what follows. Without one it offers all, hits on the GPU included.
        if offered := keys[gpu_blocks + len(loaded) :] if loaded else keys:
            stored = manager.prepare_store(offered, context, trigger=trigger)
            manager.complete_store(stored.keys_to_store if stored else [], context, trigger=trigger)
        manager.on_request_finished(context)
        return gpu_blocks + len(loaded)


def replay(workload, policy, capacity_blocks, hints="none", gpu_hits=None):
    """Per request: the tokens that hit, and the seconds that the manager took with its policy."""
    blocks, first_keys = workload.steps, workload.span_first_keys.tolist()
    time_us = np.arange(len(blocks)) * AGE_PER_UNTIMED_STEP_US if workload.time_us is None else workload.time_us
    endings = turn_endings(Setup(workload, capacity_blocks), after_tool_result=True, stops_for_tool=True).tolist()
    hit_blocks, took_s, now_s = np.zeros(len(blocks), np.int64), np.zeros(len(blocks)), 0.0
    connector = Connector(policy, capacity_blocks)
    # As the engine does once it has started, so that no collection walks all that PyTorch has loaded.
    gc.freeze()
    with mock.patch("time.monotonic", lambda: now_s):
        for row, (reply_tokens, *facts) in enumerate(endings):
            spans = range(blocks.span_offsets[row], blocks.span_offsets[row + 1])
            numbers = [first_keys[span] + block for span in spans for block in range(blocks.span_blocks[span])]
            # As in mrc, a request that is larger than the tier is cut to its head.
            keys = [connector.base.make_offload_key(key.to_bytes(32), 0) for key in numbers[:capacity_blocks]]
            positions = {key: (depth + 1) * blocks.block_tokens for depth, key in enumerate(keys)}
            sent = {name: bool(fact) for name, fact in zip(HINTS[hints][0], facts, strict=False) if not np.isnan(fact)}
            prompt_tokens, now_s = int(blocks.input_tokens[row]), int(time_us[row]) / 1e6
            params = {"mrc": sent} if sent else None
            context = connector.context(str(row), params, positions, prompt_tokens, prompt_tokens + int(reply_tokens))
            gpu_blocks = 0 if gpu_hits is None else int(gpu_hits[row]) // blocks.block_tokens
            start_s = time.perf_counter()
            hit_blocks[row] = connector.serve(context, keys, int(blocks.lookup_blocks[row]), gpu_blocks)
            took_s[row] = time.perf_counter() - start_s
            connector.manager.get_stats()
    return blocks.hit_tokens(hit_blocks), took_s


def predicted_hits(workload, policy, capacity_blocks, hints, gpu_blocks):
    """None for a policy that mrc does not simulate."""
    own = {"lru": "lru", "arc": "vllm-arc", "hazard": HINTS[hints][1]}.get(policy)
    counting = {"block_size": workload.steps.block_tokens}
    if own and gpu_blocks:
        tiers = [f"hbm={gpu_blocks}", f"dram={capacity_blocks},write=write-through,policy={own}"]
        return mrc.simulate(workload.trace, untimed=True, nodes=1, tier=tiers, **counting)["hits"]
    return own and mrc.analyze(workload.trace, policy=own, sizes=capacity_blocks, **counting)["curves"][0]["hits"]


def compare(workload, policies, sizes, hints="none", gpu_blocks=0):
    gpu_hits = Runner(workload, None, 0).run(Cell(PolicySpec.parse("lru"), gpu_blocks)).hits if gpu_blocks else None
    for capacity_blocks in sizes:
        for policy in policies:
            hits, took_s = replay(workload, policy, capacity_blocks, hints, gpu_hits)
            yield {
                "policy": policy,
                "capacity": capacity_blocks,
                "hits": int(hits.sum()),
                "predicted_hits": predicted_hits(workload, policy, capacity_blocks, hints, gpu_blocks),
                "total": int(workload.steps.input_tokens.sum()),
                "request_s": took_s.mean(),
                "request_s_by_quarter": [part.mean() for part in np.array_split(took_s, min(QUARTERS, len(hits)))],
                "longest_request_s": took_s.max(),
            }


def cells(row, rows):
    lru = next((other for other in rows if (other["policy"], other["capacity"]) == ("lru", row["capacity"])), None)
    ratios = (row["hits"], row["predicted_hits"])
    return [
        row["policy"],
        f"{row['capacity']:,}",
        f"{row['hits']:,}",
        *("" if hits is None else f"{100 * hits / row['total']:.2f}" for hits in ratios),
        f"{row['request_s'] * 1e6:,.0f}",
        f"{row['request_s'] / lru['request_s']:.2f}" if lru else "",
        ", ".join(f"{part_s * 1e6:,.0f}" for part_s in row["request_s_by_quarter"]),
        f"{row['longest_request_s'] * 1e3:,.0f}",
    ]


def block_counts(text):
    if not all(count.strip().isdecimal() and int(count) for count in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts of blocks, such as 1638,6553")
    return [int(count) for count in text.split(",")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="+", help="a prefix trace, or any log that mrc reads")
    parser.add_argument("--policy", default="lru,arc,hazard", help="vLLM's own names, hazard, or MODULE:CLASS")
    parser.add_argument("--sizes", type=block_counts, required=True, help="of the CPU tier, in blocks")
    parser.add_argument("--block-size", type=int, help="in tokens; by default as mrc chooses")
    parser.add_argument("--gpu-blocks", type=int, default=0, help="put an LRU cache of this size in front")
    parser.add_argument("--hints", choices=HINTS, default="none", help="send after_tool_result, or stops_for_tool too")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    policies = [policy.strip() for policy in given.policy.split(",")]
    try:
        with redirect_stdout(sys.stderr):
            for policy in policies:
                Connector(policy, 1)
    except (ImportError, AttributeError, ValueError, RuntimeError) as error:
        parser.error(f"vLLM or the policy {policy!r} did not load: {error}")
    try:
        trace = load(given.trace)
        if trace.kind != "prefix" or given.gpu_blocks < 0 or (given.block_size or 1) < 1:
            parser.error("give a trace of requests, and no negative size")
        workload, _ = Rules(block_size=given.block_size).prepare(trace)
        rows = list(compare(workload, policies, given.sizes, given.hints, given.gpu_blocks))
    except mrc.MrcError as error:
        parser.error(str(error))
    if given.json:
        print(json.dumps(rows, indent=1))
        return
    print_machine()
    times = ["µs a request", "Times LRU's", "By quarter of the run", "Longest, ms"]
    print_table(["Policy", "Blocks", "Hit tokens", "Hits, %", "mrc", *times], [cells(row, rows) for row in rows])


if __name__ == "__main__":
    main()
