"""One node's engine: queues of waiting requests, admission into GPU memory, and iterations of prefill and decode."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.params import NO_LIMIT, FleetParams, as_record
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies.cache import NONE, USED
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.step_time import StepTime, attention_pairs

WAITING, PREFILLING, DECODING, DONE, BACKING_OFF, FAILED = range(1, 7)

#: At least one token of a prompt is computed. Of the `held_blocks` of GPU memory, the stored ones are pinned in the
#: cache and the private ones are outside it. `wasted_s` is the prefill of attempts that were given up.
REQUEST = record(
    i8="""state queue older newer attempts prompt_tokens done_tokens chunk_tokens decode_iterations
    decoded_iterations stored_blocks held_blocks private_blocks""",
    f8="sent_s admitted_s ready_s joins_s first_token_s finished_s prefill_s wasted_s",
)
#: A stretch is `planned_iterations` iterations, each `growth_s` longer than the one before. The totals leave out the
#: warm-up. A node is stalled while it has work, but waits for a fetch.
NODE = record(
    i8="running waiting committed_blocks planned_iterations",
    f8="stretch_start_s iteration_s growth_s stretch_stall_s busy_s stalled_s iterations",
)


@struct
class Scheduler(NamedTuple):
    #: One record: every number and switch of `SchedulerOptions`, and those added in `of`.
    engine: Array
    requests: Array
    nodes: Array
    #: By node and queue: the oldest and the newest waiting request.
    queues: Array
    #: By node: its requests in order of admission.
    running: Array
    #: By node and key: how many running requests hold it.
    pins: Array
    #: By tier cache: the cells of `Cache.state`.
    states: Array
    timing: StepTime

    @classmethod
    def of(cls, params: FleetParams, workload: PrefixWorkload, time_us: Array, pins: Array, states: Array) -> Self:
        blocks, options = workload.blocks, params.scheduling
        engine = options.to_dict() | {
            "capacity_blocks": min(NO_LIMIT, sum(tier.capacity for tier in params.tiers[: params.gpu_tiers])),
            "tokens_per_iteration": options.tokens_per_iteration,
            "scored_from_s": time_us[workload.first_scored] / 1e6,
            "served": 0,
        }
        requests, order = np.zeros(len(blocks), REQUEST), options.class_order
        codes, names = workload.trace.labels("class")
        requests["queue"] = np.array([order.index(name) if name in order else len(order) for name in names])[codes]
        requests["prompt_tokens"] = np.maximum(blocks.input_tokens, 1)
        decoded_tokens = np.maximum(workload.trace.numbers("output_tokens", np.int64) - 1, 0)
        requests["decode_iterations"] = np.ceil(decoded_tokens / options.tokens_per_iteration)
        whole_blocks = -(-(blocks.input_tokens + decoded_tokens) // blocks.block_tokens)
        # A running request has windows and state of its own. The checkpoints that it leaves may be evicted.
        own_state = workload.checkpoint_keys(blocks.input_tokens + decoded_tokens)
        requests["stored_blocks"] = blocks.stored_blocks
        requests["held_blocks"] = np.maximum(whole_blocks, blocks.stored_blocks) + own_state
        queues = np.full((params.nodes, len(order) + 1, 2), NONE, np.int64)
        nodes, running = np.zeros(params.nodes, NODE), np.zeros((params.nodes, options.max_batch), np.int64)
        return cls(as_record(engine), requests, nodes, queues, running, pins, states, params.timing)

    def enqueue(self, node: int, number: int) -> None:
        request = self.requests[number]
        newest = self.queues[node, request["queue"], 1]
        request["state"], request["older"], request["newer"] = WAITING, newest, NONE
        if newest == NONE:
            self.queues[node, request["queue"], 0] = number
        else:
            self.requests[newest]["newer"] = number
        self.queues[node, request["queue"], 1] = number
        self.nodes[node]["waiting"] += 1

    def dequeue(self, node: int, number: int) -> None:
        request = self.requests[number]
        if request["older"] == NONE:
            self.queues[node, request["queue"], 0] = request["newer"]
        else:
            self.requests[request["older"]]["newer"] = request["newer"]
        if request["newer"] == NONE:
            self.queues[node, request["queue"], 1] = request["older"]
        else:
            self.requests[request["newer"]]["older"] = request["older"]
        self.nodes[node]["waiting"] -= 1

    def has_room(self, node: int, number: int, keys: Array) -> bool:
        """Whether the request's prompt and whole reply fit beside those running. One alone always runs."""
        length = self.requests[number]["stored_blocks"]
        needed = self.requests[number]["held_blocks"] - length
        for position in range(length):
            needed += self.pins[node, keys[position]] == 0
        replica = self.nodes[node]
        fits = replica["committed_blocks"] + needed <= self.engine[0]["capacity_blocks"]
        return bool(replica["running"] == 0 or (fits and replica["running"] < self.running.shape[1]))

    def hold(self, node: int, cache: int, number: int, keys: Array, change: int) -> None:
        """Take (1) or give back (-1) the request's GPU memory."""
        length = self.requests[number]["stored_blocks"]
        private = self.requests[number]["held_blocks"] - length
        for position in range(length):
            before = as_int(self.pins[node, keys[position]])
            self.pins[node, keys[position]] = before + change
            self.nodes[node]["committed_blocks"] += change * (before == 0 or before + change == 0)
        self.nodes[node]["committed_blocks"] += change * private
        if change > 0:
            self.running[node, self.nodes[node]["running"]] = number
            self.nodes[node]["running"] += 1
            self.set_aside(cache, number, private)
        else:
            kept = 0
            for slot in range(self.nodes[node]["running"]):
                self.running[node, kept] = self.running[node, slot]
                kept += self.running[node, slot] != number
            self.nodes[node]["running"] = kept
            self.set_aside(cache, number, -self.requests[number]["private_blocks"])

    def set_aside(self, cache: int, number: int, blocks: int) -> None:
        """Count blocks that the policy does not hold against its capacity. It evicts for them at its next miss."""
        self.requests[number]["private_blocks"] += blocks
        self.states[cache, USED] += blocks

    def take_chunk(self, number: int, budget_tokens: int, now_s: float) -> int:
        request = self.requests[number]
        is_due = request["state"] == PREFILLING and request["joins_s"] <= now_s
        request["chunk_tokens"] = min(request["prompt_tokens"] - request["done_tokens"], budget_tokens) if is_due else 0
        return as_int(request["chunk_tokens"])

    def plan(self, node: int, now_s: float) -> float:
        """Start an iteration with the chunks taken, or a stretch of decoding. Returns when the node is next due."""
        engine, replica = self.engine[0], self.nodes[node]
        chunk_tokens = prefilling = decoding = 0
        pairs = context = 0.0
        iterations, fetched_s, joins_s = 2**62, now_s, np.inf
        for slot in range(replica["running"]):
            request = self.requests[self.running[node, slot]]
            if request["state"] == DECODING:
                decoding += 1
                context += request["prompt_tokens"] + request["decoded_iterations"] * engine["tokens_per_iteration"]
                iterations = min(iterations, request["decode_iterations"] - request["decoded_iterations"])
            elif request["chunk_tokens"]:
                chunk_pairs = attention_pairs(request["done_tokens"], request["chunk_tokens"])
                request["prefill_s"] += self.timing.marginal_s(float(request["chunk_tokens"]), chunk_pairs, 0.0)
                prefilling += 1
                chunk_tokens += request["chunk_tokens"]
                pairs += chunk_pairs
                fetched_s = max(fetched_s, request["ready_s"])
            else:
                joins_s = min(joins_s, request["joins_s"])
        replica["stretch_start_s"], replica["stretch_stall_s"] = now_s, 0.0
        if chunk_tokens + decoding == 0:
            replica["planned_iterations"] = 0
            return joins_s
        tokens, sequences = float(chunk_tokens), float(decoding)
        iteration_s = self.timing.rank_s(sequences, float(prefilling), tokens, pairs, context, sequences, tokens)
        replica["iteration_s"] = max(iteration_s, fetched_s - now_s)
        replica["stretch_stall_s"] = replica["iteration_s"] - iteration_s
        replica["growth_s"] = self.timing.marginal_s(0.0, 0.0, decoding * engine["tokens_per_iteration"])
        replica["planned_iterations"] = 1 if chunk_tokens else iterations
        return self.interrupt(node, joins_s)

    def interrupt(self, node: int, at_s: float) -> float:
        """End the stretch with the first iteration that ends at or after `at_s`. Returns when that is."""
        replica = self.nodes[node]
        low, high = 1, as_int(replica["planned_iterations"])
        if high == 0:
            return at_s
        while low < high:
            middle = (low + high) // 2
            if self._end_s(node, middle) >= at_s:
                high = middle
            else:
                low = middle + 1
        replica["planned_iterations"] = high
        return self._end_s(node, high)

    def _end_s(self, node: int, iterations: int) -> float:
        replica = self.nodes[node]
        growth_s = replica["growth_s"] * (iterations * (iterations - 1) // 2)
        return float(replica["stretch_start_s"] + iterations * replica["iteration_s"] + growth_s)

    def close_stall(self, node: int, now_s: float) -> None:
        """Book a stall now, since the request that it waits for is about to go."""
        if self.nodes[node]["planned_iterations"] == 0:
            self.close_stretch(node, now_s)

    def close_stretch(self, node: int, now_s: float) -> int:
        """Book the time since the node was last due, and return the iterations that it made."""
        replica, iterations = self.nodes[node], as_int(self.nodes[node]["planned_iterations"])
        elapsed_s = max(0.0, now_s - max(replica["stretch_start_s"], self.engine[0]["scored_from_s"]))
        stalled_s = min(replica["stretch_stall_s"], elapsed_s) if iterations else elapsed_s * (replica["running"] > 0)
        replica["stalled_s"] += stalled_s
        replica["busy_s"] += elapsed_s - stalled_s if iterations else 0.0
        replica["iterations"] += iterations * (elapsed_s > 0)
        replica["planned_iterations"], replica["stretch_start_s"] = 0, now_s
        return iterations
