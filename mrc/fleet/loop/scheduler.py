"""Each rank's engine: queues of waiting requests, the KV that running ones take, and the batch of an iteration."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.holders import Holders
from mrc.fleet.loop.params import NO_LIMIT, PREFILLS, FleetParams, as_record
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies.cache import NONE
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.step_time import attention_pairs

#: A request is TRANSFERRING on both sides while its KV goes from a prefill node to a decode node.
IDLE, WAITING, PREFILLING, TRANSFERRING, DECODING = range(5)

#: A request on the nodes of one role. It computes `prefill_tokens`: its prompt, and after preemption its reply so far.
#: Of those it has had `reached_tokens` before. While it runs, it holds the `prompt_blocks` that others may share, and
#: alone `private_tokens` and what it has decoded. Caches are shown `shown_blocks` when it starts, and `unheld_blocks`
#: is how many more it holds than they do.
SEQUENCE = record(
    i8="""state rank queue older newer is_preempted is_in_batch prompt_tokens prefill_tokens done_tokens reached_tokens
    chunk_tokens decode_iterations decoded_iterations prompt_blocks shown_blocks unheld_blocks private_tokens""",
    f8="queued_s ready_s joins_s",
)
#: Sums over its running requests, and from `batch_decoding` on over the batch. That can go on for `most_iterations`.
RANK = record(
    i8="running waiting decoding private_tokens decoded_iterations decode_iterations unheld_blocks most_iterations",
    f8="batch_decoding prefilling chunk_tokens pairs context_tokens fetched_s joins_s",
)


@struct(inlined=False)
class Scheduler(NamedTuple):
    #: One record: every number and switch of `SchedulerOptions`, and those added in `of`.
    engine: Array
    sequences: Array
    ranks: Array
    #: By rank and queue: the oldest and the newest waiting request.
    queues: Array
    #: By rank: its requests in order of admission.
    running: Array
    holders: Holders

    @classmethod
    def of(cls, params: FleetParams, workload: PrefixWorkload, holders: Holders) -> Self:
        blocks, options, gpu_tiers = workload.blocks, params.scheduling, params.tiers[: params.gpu_tiers]
        capacity_blocks = min(NO_LIMIT // blocks.block_tokens, sum(tier.capacity for tier in gpu_tiers))
        engine = options.to_dict() | {
            "arrivals": None,
            "capacity_blocks": capacity_blocks,
            "capacity_tokens": capacity_blocks * blocks.block_tokens,
            "block_tokens": blocks.block_tokens,
            "tokens_per_iteration": float(options.tokens_per_iteration),
            "mixes_prefill": params.mixes_prefill,
            "reply_reserve": float(params.reply_reserve),
        }
        sequences, order = np.zeros(len(blocks), SEQUENCE), options.class_order
        codes, names = workload.trace.labels("class")
        sequences["queue"] = np.array([order.index(name) if name in order else len(order) for name in names])[codes]
        sequences["prompt_tokens"] = np.maximum(blocks.input_tokens, 1)
        decoded_tokens = np.maximum(workload.trace.numbers("output_tokens", np.int64) - 1, 0) * (
            params.role != PREFILLS
        )
        sequences["decode_iterations"] = np.ceil(decoded_tokens / options.tokens_per_iteration)
        sequences["prompt_blocks"] = blocks.lookup_blocks
        # Only LRU can be told of a reply later. Any other policy sees a request once, whole.
        is_lru = all(tier.policy and tier.policy.is_plain_lru for tier in gpu_tiers)
        sequences["shown_blocks"] = blocks.lookup_blocks if is_lru or params.role == PREFILLS else blocks.stored_blocks
        # A running request has windows and state of its own. The checkpoints that it leaves may be evicted.
        state_tokens = workload.checkpoint_keys(blocks.input_tokens + decoded_tokens) * blocks.block_tokens
        tail_tokens = np.maximum(blocks.input_tokens - blocks.lookup_blocks * blocks.block_tokens, 0)
        sequences["private_tokens"] = tail_tokens + state_tokens
        queues = np.full((params.ranks, len(order) + 1, 2), NONE, np.int64)
        running = np.zeros((params.ranks, min(options.max_batch or len(blocks), len(blocks))), np.int32)
        return cls(as_record(engine), sequences, np.zeros(params.ranks, RANK), queues, running, holders)

    def enqueue(self, number: int, is_first: bool) -> None:
        sequence = self.sequences[number]
        ends = self.queues[sequence["rank"], sequence["queue"]]
        older, newer = (NONE, ends[0]) if is_first else (ends[1], NONE)
        sequence["state"], sequence["older"], sequence["newer"] = WAITING, older, newer
        self._link(number, number, number)
        self.ranks[sequence["rank"]]["waiting"] += 1

    def dequeue(self, number: int) -> None:
        sequence = self.sequences[number]
        self._link(number, sequence["older"], sequence["newer"])
        sequence["state"] = IDLE
        self.ranks[sequence["rank"]]["waiting"] -= 1

    def _link(self, number: int, before_newer: int, after_older: int) -> None:
        """Point the request's neighbours in its queue at others."""
        sequence = self.sequences[number]
        if sequence["older"] == NONE:
            self.queues[sequence["rank"], sequence["queue"], 0] = after_older
        else:
            self.sequences[sequence["older"]]["newer"] = after_older
        if sequence["newer"] == NONE:
            self.queues[sequence["rank"], sequence["queue"], 1] = before_newer
        else:
            self.sequences[sequence["newer"]]["older"] = before_newer

    def overdue_s(self, number: int) -> float:
        """From when grouping lets no other request pass this one."""
        return float(self.sequences[number]["queued_s"] + self.engine[0]["group_delay_s"])

    def free_tokens(self, rank: int) -> float:
        engine, load = self.engine[0], self.ranks[rank]
        held_tokens = self.holders.blocks[rank] * engine["block_tokens"] + load["private_tokens"]
        return float(
            engine["capacity_tokens"] - held_tokens - load["decoded_iterations"] * engine["tokens_per_iteration"]
        )

    def aside_blocks(self, rank: int, grown_tokens: float) -> int:
        """The GPU memory that running requests take outside the cache."""
        engine, load = self.engine[0], self.ranks[rank]
        tokens = load["private_tokens"] + load["decoded_iterations"] * engine["tokens_per_iteration"] + grown_tokens
        return max(0, as_int(-(-tokens // engine["block_tokens"]) + load["unheld_blocks"]))

    def has_room(self, number: int) -> bool:
        """For all that it has so far, beside others' next tokens or the engine's reserve. One alone always runs."""
        engine, sequence = self.engine[0], self.sequences[number]
        rank, load = sequence["rank"], self.ranks[sequence["rank"]]
        to_come = load["decode_iterations"] - load["decoded_iterations"]
        to_come += sequence["decode_iterations"] - sequence["decoded_iterations"]
        iterations = sequence["decoded_iterations"] + max(load["decoding"], engine["reply_reserve"] * to_come)
        tokens = self.holders.lacking(rank, number, sequence["prompt_blocks"]) * engine["block_tokens"]
        fits = tokens + sequence["private_tokens"] + iterations * engine["tokens_per_iteration"] <= self.free_tokens(
            rank
        )
        return bool(load["running"] == 0 or (fits and load["running"] < self.running.shape[1]))

    def hold(self, number: int, change: int) -> None:
        """Take (1) or give back (-1) the request's KV."""
        sequence = self.sequences[number]
        rank, load, kept = sequence["rank"], self.ranks[sequence["rank"]], 0
        self.holders.hold(rank, number, sequence["prompt_blocks"] * (change > 0))
        load["private_tokens"] += change * sequence["private_tokens"]
        load["decoded_iterations"] += change * sequence["decoded_iterations"]
        load["decode_iterations"] += change * sequence["decode_iterations"]
        if change > 0:
            self.running[rank, load["running"]] = number
            # Replies that were shown ahead of their time may have filled the cache. The tail then waits for the end.
            spare = max(0, self.engine[0]["capacity_blocks"] - self.holders.blocks[rank]) + load["unheld_blocks"]
            sequence["shown_blocks"] = min(sequence["shown_blocks"], max(0, sequence["prompt_blocks"] + spare))
        else:
            load["decoding"] -= sequence["state"] == DECODING
            load["unheld_blocks"] -= sequence["unheld_blocks"]
            for slot in range(load["running"]):
                self.running[rank, kept] = self.running[rank, slot]
                kept += self.running[rank, slot] != number
        sequence["state"] = sequence["chunk_tokens"] = sequence["is_in_batch"] = sequence["unheld_blocks"] = IDLE
        load["running"] += change

    def start_decoding(self, number: int) -> None:
        self.sequences[number]["state"] = DECODING
        self.ranks[self.sequences[number]["rank"]]["decoding"] += 1

    def victim(self, rank: int) -> int:
        """The newest request, if the next tokens of those that decode do not fit. One alone is never preempted."""
        load, newest = self.ranks[rank], NONE
        if load["decoding"] and load["decoding"] * self.engine[0]["tokens_per_iteration"] > self.free_tokens(rank):
            for slot in range(load["running"] - 1, -1, -1):
                if self.sequences[self.running[rank, slot]]["state"] != TRANSFERRING:
                    if newest != NONE:
                        return newest
                    newest = as_int(self.running[rank, slot])
        return NONE

    def take_chunk(self, number: int, budget_tokens: int, now_s: float) -> int:
        sequence = self.sequences[number]
        is_due = sequence["state"] == PREFILLING and sequence["joins_s"] <= now_s
        sequence["chunk_tokens"] = min(sequence["prefill_tokens"] - sequence["done_tokens"], budget_tokens) * is_due
        return as_int(sequence["chunk_tokens"])

    def form_batch(self, rank: int, has_chunks: bool, now_s: float) -> None:
        """Sum up the chunks taken, and the requests that decode beside them."""
        engine, load = self.engine[0], self.ranks[rank]
        decodes, gain = engine["mixes_prefill"] or not has_chunks, engine["tokens_per_iteration"]
        prefilling = chunk_tokens = pairs = context_tokens = 0.0
        fetched_s, joins_s, iterations = now_s, np.inf, 1 if has_chunks else 2**31
        for slot in range(load["running"]):
            sequence = self.sequences[self.running[rank, slot]]
            sequence["is_in_batch"] = decodes and sequence["state"] == DECODING
            if sequence["is_in_batch"]:
                context_tokens += sequence["prompt_tokens"] + sequence["decoded_iterations"] * gain
                iterations = min(iterations, sequence["decode_iterations"] - sequence["decoded_iterations"])
            elif sequence["chunk_tokens"]:
                prefilling, chunk_tokens = prefilling + 1, chunk_tokens + sequence["chunk_tokens"]
                pairs += attention_pairs(float(sequence["done_tokens"]), float(sequence["chunk_tokens"]))
                fetched_s = max(fetched_s, sequence["ready_s"])
            elif sequence["state"] == PREFILLING and sequence["joins_s"] > now_s:
                joins_s = min(joins_s, sequence["joins_s"])
        for queue in range(self.queues.shape[1]):
            oldest = self.queues[rank, queue, 0]
            if oldest != NONE and self.overdue_s(oldest) > now_s:
                joins_s = min(joins_s, self.overdue_s(oldest))
        if load["decoding"] and load["running"] > 1:
            iterations = max(1, as_int(min(iterations, self.free_tokens(rank) // (load["decoding"] * gain))))
        load["batch_decoding"], load["prefilling"] = load["decoding"] * decodes, prefilling
        load["chunk_tokens"], load["pairs"], load["context_tokens"] = chunk_tokens, pairs, context_tokens
        load["fetched_s"], load["joins_s"], load["most_iterations"] = fetched_s, joins_s, iterations
