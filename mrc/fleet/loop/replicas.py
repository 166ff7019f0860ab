"""The nodes of one role: a request's way into a rank's KV, through its iterations, and out again."""

from typing import NamedTuple

from mrc.fleet.loop.iterations import Iterations
from mrc.fleet.loop.kv_tiers import ALL_BLOCKS, KvTiers
from mrc.fleet.loop.params import DECODES, LATEST_S, PREFILLS
from mrc.fleet.loop.prompts import Prompts
from mrc.fleet.loop.routers import LLM_D, Router
from mrc.fleet.loop.scheduler import PREFILLING, TRANSFERRING, WAITING, Scheduler
from mrc.fleet.loop.timers import Timers
from mrc.jit import struct
from mrc.jit.bits import as_int
from mrc.policies.cache import COMPLETES, GOES_ON, IS_CUT_SHORT, NONE, PENDING, STARTS, WHOLE

#: Grouping looks at this many of the oldest waiting requests.
_GROUP_WINDOW = 64


@struct(inlined=False)
class Replicas(NamedTuple):
    role: int
    tiers: KvTiers
    prompts: Prompts
    router: Router
    scheduler: Scheduler
    iterations: Iterations
    #: Of all nodes, those that only prefill last, and the timer of its first one.
    timers: Timers
    first_timer: int

    def focus(self, is_scored: bool, now_s: float) -> None:
        """Set the clock of the caches and of the schedule, and whether what follows is counted."""
        self.router.live.update(now_s)
        stack = self.tiers.finder.stack
        stack.orders[0]["now_us"] = as_int(min(now_s, LATEST_S) * 1e6 + 0.5)
        stack.links.state[0]["is_counting"] = is_scored

    def route(self, number: int, now_s: float) -> int:
        for place in range(self.router.live.ranks() * self.tiers.finder.stack.has_ttl):
            self.tidy(self.router.live.by_place[place], number, now_s)
        blocks, tokens = self.prompts.open(number), self.prompts.prompts[number]["input_tokens"]
        return self.router.route(self.tiers.finder, number, blocks, tokens, now_s)

    def submit(self, number: int, now_s: float) -> int:
        """Queue the request on the rank that the router picks. Returns that rank's node."""
        scheduler, sequence, engine = self.scheduler, self.scheduler.sequences[number], self.scheduler.engine[0]
        for place in range(self.router.live.ranks() * (self.router.settings[0]["rule"] == LLM_D)):
            rank = self.router.live.by_place[place]
            load, metrics = scheduler.ranks[rank], self.router.loads[rank]
            free_tokens = scheduler.free_tokens(rank) - self.iterations.grown_tokens(rank, now_s)
            metrics["waiting"], metrics["kv_use"] = load["waiting"], 1 - free_tokens / engine["capacity_tokens"]
        sequence["rank"], sequence["queued_s"] = self.route(number, now_s), now_s
        sequence["is_preempted"] = sequence["reached_tokens"] = 0
        scheduler.enqueue(number, False)
        return self.wake(number, now_s)

    def wake(self, number: int, now_s: float) -> int:
        """Let the request's node form a new batch once its iteration ends."""
        node = self.scheduler.sequences[number]["rank"] // self.iterations.attention_ranks
        self.timers.set(self.first_timer + node, self.iterations.interrupt(node, now_s))
        return as_int(node)

    def tidy(self, rank: int, number: int, now_s: float) -> None:
        """Drop what has expired, and what running requests have grown into."""
        tiers, before = self.tiers, self.tiers.aside_blocks[rank]
        self._set_aside(rank, now_s)
        if tiers.finder.stack.has_ttl or tiers.aside_blocks[rank] > before:
            tiers.finder.open(number, 0, 0, 0)
            tiers.place(rank, number, 0, 0, ALL_BLOCKS, WHOLE, now_s)

    def _set_aside(self, rank: int, now_s: float) -> None:
        self.tiers.aside_blocks[rank] = self.scheduler.aside_blocks(rank, self.iterations.grown_tokens(rank, now_s))

    def next_in(self, rank: int, queue: int, now_s: float) -> int:
        """The oldest waiting request. With grouping, the one with the longest prefix in GPU memory, or NONE."""
        scheduler, finder = self.scheduler, self.tiers.finder
        number = as_int(scheduler.queues[rank, queue, 0])
        if number == NONE or now_s >= scheduler.overdue_s(number):
            return number
        best, longest, seen = NONE, -1, 0
        while number != NONE and seen < _GROUP_WINDOW:
            self.prompts.open(number)
            finder.survey(rank, False)
            depth, is_coming = 0, False
            for position in range(finder.found.length[0]):
                run = finder.found.runs[position]
                chain, key = run["chain"], run["start"]
                if run["value"] >= finder.stack.gpu_tiers:
                    # One whose next block is being computed does better to wait for it.
                    is_coming = key < finder.steps.first_keys[chain] + self.tiers.holders.held(rank, chain)
                    is_coming &= finder.presence_at(finder.stack.gpu_tiers - 1, rank, chain, key, key + 1)[0] == PENDING
                    break
                depth += run["stop"] - key
            if depth > longest and not is_coming:
                best, longest = number, depth
            number, seen = scheduler.sequences[number]["newer"], seen + 1
        return best

    def admit(self, number: int, now_s: float) -> None:
        """Give the request its KV, and send for what the tiers have of it."""
        scheduler, sequence = self.scheduler, self.scheduler.sequences[number]
        rank, is_new, engine = sequence["rank"], sequence["is_preempted"] == 0, scheduler.engine[0]
        self.tidy(rank, number, now_s)
        taken, ready_s = self.prompts.look_up(rank, number, is_new, now_s)
        scheduler.dequeue(number)
        scheduler.hold(number, 1)
        self.show(rank, number, sequence["shown_blocks"], taken, taken, is_new, now_s)
        sequence["prefill_tokens"] = (
            sequence["prompt_tokens"] + sequence["decoded_iterations"] * engine["tokens_per_iteration"]
        )
        sequence["done_tokens"] = min(self.prompts.worth(number, taken), sequence["prefill_tokens"] - 1)
        sequence["state"] = TRANSFERRING if self.role == DECODES and is_new else PREFILLING
        # Layers arrive in order, so its first chunk can be computed while the later ones are on their way.
        first_chunk_tokens = float(min(sequence["prefill_tokens"] - sequence["done_tokens"], engine["chunk_tokens"]))
        sequence["ready_s"] = ready_s
        sequence["joins_s"] = ready_s - self.prompts.timing.marginal_s(first_chunk_tokens, 0.0, 0.0)

    def show(
        self, rank: int, number: int, blocks: int, hit_blocks: int, ready_depth: int, is_use: bool, now_s: float
    ) -> None:
        """Show the tiers a request that begins, with its checkpoints."""
        tiers, finder, sequence = self.tiers, self.tiers.finder, self.scheduler.sequences[number]
        is_timed = finder.stack.is_timed
        if is_timed:
            finder.open(number, blocks, 0, ALL_BLOCKS)
            tiers.pin(rank, 1)
            sequence["unheld_blocks"] = sequence["prompt_blocks"] - blocks
            self.scheduler.ranks[rank]["unheld_blocks"] += sequence["unheld_blocks"]
            self._set_aside(rank, now_s)
        finder.open(number, finder.stored_blocks[number], ALL_BLOCKS, ALL_BLOCKS)
        tiers.touch(rank, number, as_int(is_use))
        finder.open(number, blocks, ALL_BLOCKS * (self.role != DECODES), ready_depth)
        if not is_timed:
            tiers.publish(rank, now_s)
        stage = (STARTS if is_use else GOES_ON) if is_timed else WHOLE
        tiers.place(rank, number, hit_blocks, ready_depth, NONE, stage, now_s)
        finder.stack.orders[0]["step"] += 1
        if is_timed and len(tiers.pins):
            # Blocks that the policy turned away still take memory while their request runs.
            finder.open(number, blocks, 0, ALL_BLOCKS)
            refused = tiers.pin(rank, 0)
            sequence["unheld_blocks"] += refused
            self.scheduler.ranks[rank]["unheld_blocks"] += refused

    def publish(self, number: int, now_s: float) -> None:
        """Others may now hit what the request has computed, and once that is its whole prompt, its checkpoints."""
        sequence = self.scheduler.sequences[number]
        is_whole = sequence["done_tokens"] >= sequence["prompt_tokens"]
        blocks = sequence["prompt_blocks"] if is_whole else sequence["done_tokens"] // self.prompts.block_tokens
        self.tiers.finder.open(number, min(blocks, sequence["prompt_blocks"]), ALL_BLOCKS * is_whole, ALL_BLOCKS)
        self.tiers.publish(sequence["rank"], now_s)

    def release(self, number: int, stage: int, now_s: float) -> None:
        """Take the request out of its queue, or give its KV back to the cache, with the reply if it COMPLETES."""
        scheduler, tiers, finder = self.scheduler, self.tiers, self.tiers.finder
        sequence = scheduler.sequences[number]
        rank, blocks, shown = sequence["rank"], sequence["prompt_blocks"], sequence["shown_blocks"]
        if sequence["state"] == WAITING:
            scheduler.dequeue(number)
            if sequence["is_preempted"] and finder.stack.sees_ends:
                finder.open(number, 0, 0, 0)
                tiers.place(rank, number, 0, 0, ALL_BLOCKS, IS_CUT_SHORT, now_s)
        elif sequence["state"]:
            self.tidy(rank, number, now_s)
            scheduler.hold(number, -1)
            self._set_aside(rank, now_s)
            finder.open(number, shown, 0, ALL_BLOCKS)
            tiers.pin(rank, -1)
            done_blocks = min(sequence["done_tokens"] // self.prompts.block_tokens, blocks)
            ready_depth = ALL_BLOCKS if stage == COMPLETES else done_blocks
            # A node that only prefills never has the reply.
            stage = IS_CUT_SHORT if stage == COMPLETES and self.role == PREFILLS else stage
            kept_blocks = finder.stored_blocks[number] if stage == COMPLETES else max(blocks, shown)
            finder.open(number, kept_blocks, 0, ready_depth)
            tiers.touch(rank, number, 0)
            tiers.publish(rank, now_s)
            tiers.place(rank, number, ALL_BLOCKS, ready_depth, shown, stage, now_s)

    def fetch_ahead(self, number: int, now_s: float) -> None:
        """Bring what the tiers have of a request that has ended, checkpoints included, back to its rank's top tier."""
        finder, rank = self.tiers.finder, self.scheduler.sequences[number]["rank"]
        if not finder.is_live[rank]:
            return
        stored_blocks = finder.stored_blocks[number]
        self.tidy(rank, number, now_s)
        finder.open(number, stored_blocks, ALL_BLOCKS, ALL_BLOCKS)
        taken = finder.survey(rank, False)
        self.prompts.fetch(rank, number, taken, 1, now_s)
        finder.open(number, taken, taken - stored_blocks, ALL_BLOCKS)
        self.tiers.touch(rank, number, 0)
        self.tiers.place(rank, number, min(taken, stored_blocks), ALL_BLOCKS, NONE, WHOLE, now_s)
