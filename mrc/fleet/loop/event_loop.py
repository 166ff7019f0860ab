"""Serve requests as events in time: sends, ends of iterations, transfers, timeouts and signals of a return."""

from typing import NamedTuple

import numpy as np

from mrc.fleet.loop.arrivals import Arrivals
from mrc.fleet.loop.links import READ, WRITE
from mrc.fleet.loop.params import DECODES, PREFILLS
from mrc.fleet.loop.replicas import Replicas
from mrc.fleet.loop.scheduler import PREFILLING, TRANSFERRING
from mrc.fleet.loop.sequential import serve_in_turn
from mrc.fleet.loop.timers import Timers
from mrc.jit import inplace_kernel, struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.jit.slices import Slice
from mrc.policies.cache import COMPLETES, GOES_ON, IS_CUT_SHORT, NONE
from mrc.pricing.step_time import attention_pairs

#: Until its first token a request is SENT, and its timer is its timeout, unless its KV is ARRIVING before that.
UNSENT, DUE, SENT, ARRIVING, ANSWERING, DONE, FAILED, REFUSED = range(8)
#: What became of a request, with times as its client sees them. `wasted_s` is the prefill of attempts that were given
#: up, and `recomputed_s` what preemption made it repeat. It needs at most `kv_blocks`, and its windows and recurrent
#: state take `state_bytes` of a transfer.
REQUEST = record(
    i8="state node prefill_node attempts preemptions kv_blocks state_bytes",
    f8="sent_s admitted_s first_token_s finished_s deadline_s outside_s prefill_s wasted_s recomputed_s",
)
#: When the first scored request was sent.
CLOCK = record(f8="scored_from_s")


@struct(inlined=False)
class Fleet(NamedTuple):
    """A request's time outside the engine delays nothing else, so it is added to the times that its client sees."""

    requests: Array
    arrivals: Arrivals
    #: The nodes that prefill, and those that decode. They are the same unless the fleet is disaggregated.
    front: Replicas
    back: Replicas
    #: Of requests. Those of nodes are apart, since they are few and go off far more often.
    timers: Timers
    clocks: Array
    #: Of a transfer.
    token_bytes: float
    decode_reuses_prefix: bool

    def focus(self, number: int, now_s: float) -> None:
        is_scored = number >= self.front.router.steps.first_scored
        self.front.focus(is_scored, now_s)
        self.back.focus(is_scored, now_s)

    def on_timer(self, number: int, now_s: float) -> None:
        request, send = self.requests[number], self.arrivals.sends[number]
        self.focus(number, now_s)
        if request["state"] == UNSENT and self.arrivals.lead_s:
            request["state"] = DUE
            self.timers.set(number, send["due_s"])
            if send["follows"] != NONE and self.requests[send["follows"]]["state"] == DONE:
                self.front.fetch_ahead(send["follows"], now_s)
        elif request["state"] <= DUE:
            self._send(number, now_s)
        elif request["state"] == ARRIVING:
            sequence = self.back.scheduler.sequences[number]
            sequence["done_tokens"] = sequence["reached_tokens"] = sequence["prompt_tokens"]
            self.back.publish(number, now_s)
            self._leave(self.front, number, COMPLETES, now_s)
            self._answer(self.back, number, now_s)
            self.back.wake(number, now_s)
        else:
            self._give_up(number, now_s)

    def _send(self, number: int, now_s: float) -> None:
        request, timeout_s = self.requests[number], self.front.scheduler.engine[0]["timeout_s"]
        if request["attempts"] == 0:
            request["sent_s"] = now_s
            if number >= self.front.router.steps.first_scored:
                self.clocks[0]["scored_from_s"] = min(self.clocks[0]["scored_from_s"], now_s)
        request["state"], request["attempts"] = SENT, request["attempts"] + 1
        if self.front.prompts.prompts[number]["is_refused"]:
            self._end(number, REFUSED, now_s)
            return
        request["node"] = self.front.submit(number, now_s)
        if self.front.role == PREFILLS:
            request["prefill_node"], request["node"] = request["node"], NONE
        request["deadline_s"] = now_s + max(0.0, timeout_s - request["outside_s"]) if timeout_s else np.inf
        self.timers.set(number, request["deadline_s"])

    def _give_up(self, number: int, now_s: float) -> None:
        """What it had not yet computed stays pending, until another request computes it or it is evicted."""
        engine, request = self.front.scheduler.engine[0], self.requests[number]
        self._leave(self.front, number, IS_CUT_SHORT, now_s)
        self._leave(self.back, number, IS_CUT_SHORT, now_s)
        request["wasted_s"] += request["prefill_s"]
        request["prefill_s"], request["state"] = 0.0, DUE
        if request["attempts"] > engine["retries"]:
            self._end(number, FAILED, now_s)
        else:
            backoff_s = engine["backoff_s"] * (1 << request["attempts"] - 1)
            self.timers.set(number, now_s + request["outside_s"] + backoff_s)

    def _leave(self, replicas: Replicas, number: int, stage: int, now_s: float) -> None:
        if replicas.scheduler.sequences[number]["state"]:
            replicas.release(number, stage, now_s)
            replicas.router.end(number)
            replicas.wake(number, now_s)

    def _end(self, number: int, state: int, now_s: float) -> None:
        request = self.requests[number]
        request["state"], request["finished_s"] = state, now_s + request["outside_s"]
        self.arrivals.end(number, request["finished_s"], now_s)

    def _answer(self, replicas: Replicas, number: int, now_s: float) -> None:
        """The request's KV is whole, so it has its first token, unless it had that before it was preempted."""
        request = self.requests[number]
        if request["state"] != ANSWERING:
            request["state"], request["first_token_s"] = ANSWERING, now_s + request["outside_s"]
            self.timers.set(number, np.inf)
        replicas.scheduler.start_decoding(number)

    def advance(self, replicas: Replicas, rank: int, iterations: int, now_s: float) -> None:
        """Book what a rank's batch has done in a stretch, and then let go of the requests that are complete."""
        scheduler, load = replicas.scheduler, replicas.scheduler.ranks[rank]
        slot = complete = 0
        for position in range(load["running"]):
            number = as_int(scheduler.running[rank, position])
            sequence = scheduler.sequences[number]
            sequence["decoded_iterations"] += iterations * sequence["is_in_batch"]
            load["decoded_iterations"] += iterations * sequence["is_in_batch"]
            if sequence["chunk_tokens"]:
                self._end_chunk(replicas, number, now_s)
            complete += (
                sequence["state"] > TRANSFERRING and sequence["decoded_iterations"] == sequence["decode_iterations"]
            )
        while complete:
            number = as_int(scheduler.running[rank, slot])
            sequence = scheduler.sequences[number]
            if sequence["state"] > TRANSFERRING and sequence["decoded_iterations"] == sequence["decode_iterations"]:
                self.focus(number, now_s)
                replicas.release(number, COMPLETES, now_s)
                replicas.router.end(number)
                self._end(number, DONE, now_s)
                complete -= 1
            else:
                slot += 1

    def _end_chunk(self, replicas: Replicas, number: int, now_s: float) -> None:
        request, sequence = self.requests[number], replicas.scheduler.sequences[number]
        tokens, done_tokens = float(sequence["chunk_tokens"]), sequence["done_tokens"]
        chunk_s = replicas.prompts.timing.marginal_s(tokens, attention_pairs(float(done_tokens), tokens), 0.0)
        is_repeated = request["state"] == ANSWERING or done_tokens < sequence["reached_tokens"]
        request["recomputed_s"] += chunk_s * is_repeated
        request["prefill_s"] += chunk_s * (not is_repeated)
        sequence["done_tokens"], sequence["chunk_tokens"] = done_tokens + sequence["chunk_tokens"], 0
        sequence["reached_tokens"] = max(sequence["reached_tokens"], sequence["done_tokens"])
        self.focus(number, now_s)
        replicas.publish(number, now_s)
        if sequence["done_tokens"] == sequence["prefill_tokens"]:
            replicas.router.end_prefill(number)
            if replicas.role == PREFILLS and self.back.scheduler.sequences[number]["decode_iterations"]:
                sequence["state"], request["node"] = TRANSFERRING, self.back.submit(number, now_s)
            else:
                self._answer(replicas, number, now_s)

    def fill(self, replicas: Replicas, rank: int, now_s: float) -> None:
        """Form a rank's next batch: preempt what no longer fits, or else admit what does."""
        scheduler, load, has_preempted = replicas.scheduler, replicas.scheduler.ranks[rank], False
        while True:
            number = scheduler.victim(rank)
            if number == NONE:
                break
            self.focus(number, now_s)
            replicas.release(number, GOES_ON, now_s)
            scheduler.enqueue(number, True)
            self.requests[number]["preemptions"] += 1
            scheduler.sequences[number]["is_preempted"] = has_preempted = True
        budget_tokens, is_blocked = scheduler.engine[0]["chunk_tokens"], has_preempted
        for queue in range(scheduler.queues.shape[1]):
            for slot in range(load["running"] * (load["running"] > load["decoding"])):
                sequence = scheduler.sequences[scheduler.running[rank, slot]]
                if sequence["state"] == PREFILLING and sequence["queue"] == queue:
                    budget_tokens -= scheduler.take_chunk(as_int(scheduler.running[rank, slot]), budget_tokens, now_s)
            while budget_tokens > 0 and not is_blocked and scheduler.queues[rank, queue, 0] != NONE:
                number = replicas.next_in(rank, queue, now_s)
                if number == NONE:
                    break
                is_blocked = not scheduler.has_room(number)
                if not is_blocked:
                    self._admit(replicas, number, now_s)
                    budget_tokens -= scheduler.take_chunk(number, budget_tokens, now_s)
        scheduler.form_batch(rank, budget_tokens < scheduler.engine[0]["chunk_tokens"], now_s)
        load["most_iterations"] = 1 if has_preempted else load["most_iterations"]

    def _admit(self, replicas: Replicas, number: int, now_s: float) -> None:
        request, sequence = self.requests[number], replicas.scheduler.sequences[number]
        self.focus(number, now_s)
        replicas.admit(number, now_s)
        if sequence["state"] == TRANSFERRING:
            # The fabric is the route after those of the tiers.
            size_bytes = (
                sequence["prompt_tokens"] - sequence["done_tokens"] * self.decode_reuses_prefix
            ) * self.token_bytes
            size_bytes, ready_s = size_bytes + request["state_bytes"], now_s
            for side in (self.front, self.back):
                stack, rank = side.tiers.finder.stack, side.scheduler.sequences[number]["rank"]
                direction = READ if side.role == DECODES else WRITE
                sent_s = stack.links.send(len(stack.tiers), rank, direction, 1, size_bytes, True, now_s)
                ready_s = max(ready_s, sent_s)
            if ready_s <= request["deadline_s"]:
                request["state"] = ARRIVING
                self.timers.set(number, ready_s)
        elif not sequence["is_preempted"]:
            request["admitted_s"] = now_s


@inplace_kernel
def serve_requests(fleet: Fleet, part: Slice) -> None:
    """In time or in turn. One kernel does both, so that the tiers are compiled once."""
    front, timers, requests = fleet.front, fleet.front.timers, len(fleet.requests)
    if not front.tiers.finder.stack.is_timed:
        serve_in_turn(front, part)
        return
    for _ in range(0 if fleet.arrivals.started[0] else min(fleet.arrivals.clients, len(fleet.arrivals.groups))):
        fleet.arrivals.start_group(0.0, 0.0)
    while True:
        is_request = fleet.timers.first_s() <= timers.first_s()
        timer, now_s = (fleet.timers if is_request else timers).pop()
        if now_s == np.inf:
            return
        if is_request:
            fleet.on_timer(timer, now_s)
        else:
            replicas = front if timer >= front.first_timer else fleet.back
            node, ranks = timer - replicas.first_timer, replicas.iterations.attention_ranks
            iterations = replicas.iterations.close(node, fleet.clocks[0]["scored_from_s"], now_s)
            for rank in range(node * ranks, (node + 1) * ranks * (iterations > 0)):
                fleet.advance(replicas, rank, iterations, now_s)
            for rank in range(node * ranks, (node + 1) * ranks):
                fleet.fill(replicas, rank, now_s)
            timers.set(timer, replicas.iterations.plan(node, now_s))
        # Requests may be under way after the last is admitted.
        admitted = min(front.tiers.finder.stack.orders[0]["step"], requests - 1)
        if admitted >= part.stop:
            part.expire()
        if part.ends_at(admitted):
            return
