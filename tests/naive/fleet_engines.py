"""A fleet in time, one iteration and one block at a time: clients, engines, and transfers between them."""

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from itertools import dropwhile, groupby

from tests.naive.checkpoints import resumed_blocks
from tests.naive.fleet_routers import ROUTERS
from tests.naive.fleet_tiers import Tiers

#: Under a schedule, a node's number is its place in the fleet times this, plus the hour in which it started.
MOST_HOURS = 1000


@dataclass(eq=False)
class Request:
    """What its client sees. A time of None never came."""

    number: int
    step: object
    #: The request whose reply it follows, and its wait after that.
    follows: "Request | None"
    think_s: float | None
    overhead_s: float
    status: str = "unsent"
    sent_s: float | None = None
    first_token_s: float | None = None
    finished_s: float | None = None
    deadline_s: float = math.inf
    attempts: int = 0
    preemptions: int = 0
    node: int = -1
    prefill_node: int = -1
    #: The node time of its prompt, that of attempts given up, and that of what preemption made it compute again.
    prefill_s: float = 0
    wasted_s: float = 0
    recomputed_s: float = 0
    #: Tokens by tier, at its last lookup that was not after a preemption.
    hits: Counter = field(default_factory=Counter)
    #: Of its latest attempt: the one that prefills, and then any that only decodes.
    sequences: list = field(default_factory=list)


class Sequence:
    """A request on one rank. It is waiting, prefilling, transferring, decoding or gone."""

    def __init__(self, request, pool):
        row, uses, block_tokens = request.step.row, request.step.uses, pool.block_tokens
        self.request, self.conversation, self.input_tokens = request, row["conversation"], row["input_tokens"]
        self.prompt = [use.key for use in uses if use.worth]
        self.reply = [use.key for use in uses if not use.worth and not use.is_checkpoint]
        self.checkpoints = [use.key for use in uses if use.is_checkpoint]
        # Even an empty prompt is computed. The first token comes with the prompt.
        self.prompt_tokens = max(1, self.input_tokens)
        later_tokens = 0 if pool.role == "prefill" else max(0, row["output_tokens"] - 1)
        self.iterations, self.decoded = math.ceil(later_tokens / pool.gain), 0
        state_blocks = pool.state_blocks(self.input_tokens + later_tokens)
        self.private_tokens = self.input_tokens % block_tokens + state_blocks * block_tokens
        order = pool.options.class_order
        self.priority = order.index(row["class"]) if row["class"] in order else len(order)
        self.state, self.is_preempted, self.is_prefilled = "waiting", False, False
        self.most_done = 0


class Rank:
    def __init__(self, pool, number):
        self.pool, self.number, self.node = pool, number, number // pool.params.attention_ranks
        self.tiers, self.block_tokens, self.reached = pool.tiers, pool.block_tokens, pool.reached
        self.capacity_tokens = pool.params.tiers[0].capacity * pool.block_tokens
        self.waiting, self.running = [], []
        #: The batch: prompt tokens by sequence, and those that decode.
        self.chunks, self.batch = {}, []

    @property
    def in_flight(self):
        return self.waiting + self.running

    def in_state(self, *states):
        return [sequence for sequence in self.running if sequence.state in states]

    def leading(self, keys):
        return self.tiers.leading(self.number, keys)

    def backlog_s(self, at, now_s):
        return self.tiers.links.backlog_s(self.tiers.tiers[at].route, self.number, "read", now_s)

    def own_tokens(self, sequences):
        return sum(sequence.private_tokens + sequence.decoded * self.pool.gain for sequence in sequences)

    def kv_tokens(self, sequences):
        shared = {key for sequence in sequences for key in sequence.prompt}
        return len(shared) * self.block_tokens + self.own_tokens(sequences)

    def kv_use(self):
        return Fraction(self.kv_tokens(self.running)) / self.capacity_tokens

    def next_tokens(self):
        return len(self.in_state("decoding")) * self.pool.gain

    def has_room(self, sequence):
        together, params = [*self.running, sequence], self.pool.params
        reserve = params.reply_reserve * self.pool.gain * sum(other.iterations - other.decoded for other in together)
        free_tokens = self.capacity_tokens - self.kv_tokens(together)
        is_full = len(self.running) == params.scheduling.max_batch
        self.reached["held by the reserve"] += self.next_tokens() <= free_tokens < reserve and not is_full
        return not self.running or (not is_full and max(self.next_tokens(), reserve) <= free_tokens)

    def form_batch(self, now_s):
        is_blocked = self.preempt(now_s)
        self.chunks, budget = {}, self.pool.options.chunk_tokens
        # Within a class, prompts under way go first. The queue stops at the first request that does not fit.
        for sequence in self.candidates(now_s):
            if sequence.state == "waiting" and budget:
                is_blocked = is_blocked or not self.has_room(sequence)
                if not is_blocked:
                    self.admit(sequence, now_s)
            if sequence.state == "prefilling" and sequence.joins_s <= now_s and budget:
                self.chunks[sequence] = min(budget, sequence.goal - sequence.done)
                self.reached["chunked"] += budget < sequence.goal - sequence.done
                budget -= self.chunks[sequence]
        self.batch = self.in_state("decoding")
        if self.chunks and self.batch:
            self.reached["mixed" if self.pool.params.mixes_prefill else "decoding paused"] += 1
            self.batch *= self.pool.params.mixes_prefill

    def candidates(self, now_s):
        for priority in sorted({sequence.priority for sequence in self.in_flight}):
            yield from [sequence for sequence in self.in_state("prefilling") if sequence.priority == priority]
            queue = [sequence for sequence in self.waiting if sequence.priority == priority]
            while sequence := queue and self.next_in(queue, now_s):
                queue.remove(sequence)
                yield sequence

    def next_in(self, queue, now_s):
        """Until the oldest has waited long enough: the longest prefix in the GPU, unless its next block is coming."""
        if now_s >= queue[0].overdue_s:
            return queue[0]
        cache, held = self.tiers.cache(0, self.number), {key for other in self.running for key in other.prompt}
        lacking = {sequence: list(dropwhile(cache.get, sequence.prompt)) for sequence in queue}
        ready = [sequence for sequence in queue if not set(lacking[sequence][:1]) & held & cache.keys()]
        best = max(ready, key=lambda sequence: len(sequence.prompt) - len(lacking[sequence]), default=None)
        self.reached["grouped"] += best is not queue[0]
        return best

    def preempt(self, now_s):
        """The newest requests go back to the front of the queue until the next tokens fit. Returns whether any did."""
        waiting = len(self.waiting)
        while self.next_tokens() and self.kv_tokens(self.running) + self.next_tokens() > self.capacity_tokens:
            *others, newest = self.in_state("prefilling", "decoding")
            if not others:
                break
            self.reached[f"preempted while {newest.state}"] += 1
            self.release(newest, False, now_s)
            newest.state, newest.is_preempted = "waiting", True
            newest.request.preemptions += 1
            self.waiting.insert(0, newest)
        return len(self.waiting) > waiting

    def place(self, now_s, keys=(), computed=(), reply=()):
        """With no keys, the cache only makes way for the replies that have grown."""
        pinned = {key for sequence in self.running for key in sequence.prompt}
        aside_blocks = math.ceil(self.own_tokens(self.running) / self.block_tokens)
        self.tiers.place(self.number, list(keys), computed, reply, pinned, aside_blocks, now_s)

    def worth_taking(self, sequence, now_s):
        """The blocks, and the checkpoint behind them, that give the soonest first token. It ends where a tier's do."""
        pool, step, found = self.pool, sequence.request.step, self.leading(sequence.prompt)
        best, best_gain_s, end, usable = ([], []), 0, 0, 0
        for _, stretch in groupby(found):
            end, checkpoint = end + len(list(stretch)), []
            usable = end
            if step.resumes and pool.role != "decode":
                usable = resumed_blocks(step, end, lambda key: self.tiers.locate(self.number, key) is not None)
                checkpoint = step.resumes.get(usable, [])
            blocks, tokens = sequence.prompt[:usable], usable * self.block_tokens
            saved_s = pool.params.attention_ranks * pool.timing.marginal_s(tokens, tokens * tokens / 2, 0)
            gain_s = saved_s - self.tiers.quote_s(self.number, blocks, checkpoint, now_s)
            if gain_s >= best_gain_s:
                best, best_gain_s = (blocks, checkpoint), gain_s
        self.reached["computed in place of a fetch"] += len(best[0]) < usable
        self.reached["resumed at a checkpoint"] += bool(best[1])
        return best

    def admit(self, sequence, now_s):
        pool, tiers = self.pool, self.tiers
        self.place(now_s)
        blocks, checkpoint = self.worth_taking(sequence, now_s)
        if not sequence.is_preempted and pool.role != "decode":
            sequence.request.hits = Counter(self.leading(blocks) * self.block_tokens)
        sequence.ready_s = tiers.fetch(self.number, blocks, checkpoint, now_s)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if not sequence.is_preempted:
            tiers.count_uses(self.number, sequence.prompt + sequence.reply + sequence.checkpoints)
        checkpoints = sequence.checkpoints * (pool.role != "decode")
        self.place(now_s, sequence.prompt + checkpoints, blocks + [key for key in checkpoints if key[1] in blocks])
        # A preempted request computes its reply so far again. The last token is always computed.
        sequence.goal = sequence.prompt_tokens + int(sequence.decoded * pool.gain)
        sequence.done = min(len(blocks) * self.block_tokens, sequence.goal - 1)
        # The first chunk overlaps with the end of the fetch.
        first_chunk = min(sequence.goal - sequence.done, pool.options.chunk_tokens)
        sequence.joins_s = sequence.ready_s - pool.timing.marginal_s(first_chunk, 0, 0)
        sequence.state = "prefilling"
        if pool.role == "decode" and not sequence.is_preempted:
            sequence.state = "transferring"
            pool.fleet.transfer(sequence.request, now_s)

    def fetch_ahead(self, sequence, now_s):
        self.place(now_s)
        keys = sequence.prompt + sequence.reply + sequence.checkpoints
        found = self.leading(keys)
        self.reached["fetched ahead"] += any(found)
        self.tiers.fetch(self.number, keys[: len(found)], [], now_s)
        self.place(now_s, keys[: len(found)], keys, sequence.reply)

    def publish(self, sequence):
        checkpoints = sequence.checkpoints * (sequence.done >= sequence.prompt_tokens)
        self.tiers.publish(self.number, sequence.prompt[: sequence.done // self.block_tokens] + checkpoints)

    def release(self, sequence, is_complete, now_s):
        if sequence.state == "waiting":
            self.waiting.remove(sequence)
        else:
            self.place(now_s)
            self.running.remove(sequence)
            self.chunks.pop(sequence, None)
            self.batch = [other for other in self.batch if other is not sequence]
            keys = sequence.prompt + sequence.reply * (is_complete and self.pool.role != "prefill")
            computed = keys if is_complete else keys[: sequence.done // self.block_tokens]
            self.tiers.publish(self.number, computed)
            self.place(now_s, keys, computed, sequence.reply)
        sequence.state, self.pool.left_s[self.node] = "gone", now_s

    def iteration_s(self, node_decoding, node_tokens):
        pairs = sum(tokens * (sequence.done + tokens / 2) for sequence, tokens in self.chunks.items())
        context = sum(sequence.prompt_tokens + sequence.decoded * self.pool.gain for sequence in self.batch)
        own = len(self.batch), len(self.chunks), sum(self.chunks.values()), pairs, context
        return float(self.pool.timing.rank_s(*own, node_decoding, node_tokens))

    def compute(self, sequence, tokens):
        request, pairs = sequence.request, tokens * (sequence.done + tokens / 2)
        if request.first_token_s is None and sequence.done >= sequence.most_done:
            request.prefill_s += self.pool.timing.marginal_s(tokens, pairs, 0)
        else:
            request.recomputed_s += self.pool.timing.marginal_s(tokens, pairs, 0)
        sequence.done += tokens
        sequence.most_done = max(sequence.most_done, sequence.done)

    def end_iteration(self, now_s):
        for sequence in self.batch:
            sequence.decoded += 1
        for sequence in self.running:
            if sequence in self.chunks:
                self.compute(sequence, self.chunks[sequence])
                self.publish(sequence)
                if sequence.done == sequence.goal:
                    sequence.is_prefilled = True
                    self.pool.fleet.end_prefill(sequence, now_s)
        self.chunks, self.batch = {}, []
        for sequence in self.in_state("decoding"):
            if sequence.decoded == sequence.iterations:
                self.release(sequence, True, now_s)
                self.pool.fleet.end(sequence.request, "done", now_s)


class Pool:
    """The nodes of one role: "both", "prefill" or "decode"."""

    def __init__(self, fleet, params, role, nodes_by_hour):
        self.fleet, self.params, self.role = fleet, params, role
        self.options, self.timing, self.gain = params.scheduling, params.timing, params.scheduling.tokens_per_iteration
        self.block_tokens, self.state_blocks, self.reached = fleet.block_tokens, fleet.state_blocks, fleet.reached
        self.tiers = Tiers(params, self.block_tokens, self.reached)
        #: The ranks that get requests, and by node those of all that ever started.
        self.ranks, self.nodes, self.nodes_by_hour, self.hour = [], {}, nodes_by_hour, 0
        for node in range(0 if nodes_by_hour else params.nodes):
            self.start(node)
        self.router = ROUTERS[params.router.name](params, self.ranks, self.block_tokens, role, self.reached)
        self.is_busy, self.iterations, self.busy_s = Counter(), Counter(), Counter()
        #: By node, when a request last left it.
        self.left_s = Counter()

    def start(self, node):
        each = self.params.attention_ranks
        self.nodes[node] = [Rank(self, node * each + place) for place in range(each)]
        self.ranks += self.nodes[node]

    def scale(self, now_s):
        each, fleet = self.params.attention_ranks, self.fleet
        while self.hour < len(self.nodes_by_hour) and self.hour * fleet.hour_s / fleet.load <= now_s:
            nodes = self.nodes_by_hour[self.hour]
            self.reached["drained"] += any(rank.in_flight for rank in self.ranks[nodes * each :])
            del self.ranks[nodes * each :]
            for place in range(len(self.ranks) // each, nodes):
                self.reached["started again"] += any(node // MOST_HOURS == place for node in self.nodes)
                self.start(place * MOST_HOURS + self.hour)
            self.hour += 1

    def submit(self, request, now_s):
        sequence = Sequence(request, self)
        # Where entries can expire, caches are brought up to date before a router looks.
        for rank in self.ranks * any(tier.ttl_us for tier in self.params.tiers):
            rank.place(now_s)
        sequence.rank, sequence.overdue_s = self.router.route(sequence, now_s), now_s + self.options.group_delay_s
        sequence.rank.waiting.append(sequence)
        request.sequences.append(sequence)
        self.wake(sequence.rank.node, now_s)
        return sequence.rank.node

    def wake(self, node, at_s):
        """An iteration under way is never cut short."""
        if not self.is_busy[node]:
            self.set_timer(node, at_s)

    def set_timer(self, node, at_s):
        self.fleet.events[2 if self.role == "prefill" else 1, node] = at_s, partial(self.iterate, node)

    def iterate(self, node, now_s):
        """The ranks of a node end an iteration together, and the next lasts as long as the slowest needs."""
        ranks = self.nodes[node]
        for rank in ranks * self.is_busy[node]:
            rank.end_iteration(now_s)
        for rank in ranks:
            rank.form_batch(now_s)
        decoding, tokens = sum(len(rank.batch) for rank in ranks), sum(sum(rank.chunks.values()) for rank in ranks)
        self.is_busy[node] = decoding + tokens > 0
        if self.is_busy[node]:
            took_s = max(rank.iteration_s(decoding, tokens) for rank in ranks)
            end_s = max([now_s + took_s, *(sequence.ready_s for rank in ranks for sequence in rank.chunks)])
            self.set_timer(node, end_s)
            self.iterations[node] += 1
            self.busy_s[node] += took_s
            self.reached["lockstep"] += sum(bool(rank.batch or rank.chunks) for rank in ranks) > 1
        else:
            times_s = [sequence.joins_s for rank in ranks for sequence in rank.in_state("prefilling")]
            times_s += [sequence.overdue_s for rank in ranks for sequence in rank.waiting if sequence.overdue_s > now_s]
            if times_s:
                self.set_timer(node, min(times_s))


class Fleet:
    """`state_blocks` gives the size of the windows and state of a request with so many tokens.

    `by_hour` has the numbers of nodes that requests reach first, and of any that only decode.
    """

    def __init__(
        self, params, steps, follows, thinks_s, block_tokens, state_blocks, load=1, by_hour=((), ()), hour_s=0
    ):
        self.params, self.options, self.load, self.hour_s = params, params.scheduling, load, hour_s
        self.block_tokens, self.state_blocks, self.reached = block_tokens, state_blocks, Counter()
        self.front = Pool(self, params, "prefill" if params.decode else "both", by_hour[0])
        self.back = Pool(self, params.decode, "decode", by_hour[1]) if params.decode else self.front
        #: One at most for each request and node. Of those at one time, requests go first and nodes that prefill last.
        self.events, self.requests, conversations = {}, [], {}
        for number, (step, earlier, think_s) in enumerate(zip(steps, follows, thinks_s, strict=True)):
            overhead_s = params.timing.request_s(step.row["input_tokens"])
            request = Request(number, step, self.requests[earlier] if earlier >= 0 else None, think_s, overhead_s)
            self.requests.append(request)
            conversations.setdefault(step.row["conversation"], []).append(request)
        #: Without clients, the whole trace is as one conversation. `begun` has each request's, and its start.
        self.unbegun, self.begun = list(conversations.values()) if self.options.clients else [self.requests], {}

    def run(self):
        for _ in range(self.options.clients or 1):
            self.begin_conversation(0, 0)
        while self.events:
            now_s, action = self.events.pop(min(self.events, key=lambda owner: (self.events[owner][0], owner)))
            self.front.scale(now_s)
            self.back.scale(now_s)
            action(now_s)
        return self

    def at(self, time_s, action, request):
        self.events[0, request.number] = time_s, partial(action, request)

    def schedule(self, request, due_s, now_s):
        def signal(request, now_s):
            self.at(due_s, self.send, request)
            if request.follows and request.follows.status == "done":
                earlier = request.follows.sequences[0]
                if earlier.rank in self.front.ranks:
                    earlier.rank.fetch_ahead(earlier, now_s)
                else:
                    self.reached["nowhere to fetch ahead to"] += 1

        lead_s = self.options.prefetch_lead_s
        self.at(max(now_s, due_s - lead_s), signal if lead_s else self.send, request)

    def begin_conversation(self, at_s, now_s):
        conversation = self.unbegun.pop(0) if self.unbegun else []
        self.begun |= dict.fromkeys(conversation, (conversation, at_s))
        for request in conversation:
            if not self.waits(request):
                self.schedule(request, self.logged_s(request), now_s)

    def logged_s(self, request):
        conversation, start_s = self.begun[request]
        return start_s + (request.step.time_us - conversation[0].step.time_us) / 1e6 / self.load

    def waits(self, request):
        rule = self.options.arrivals or ("closed" if self.options.clients else "think")
        is_held = rule == "closed" or (rule == "think" and request.think_s is not None)
        return is_held and request.follows in self.begun[request][0]

    def end(self, request, status, now_s):
        request.status, request.finished_s = status, now_s + request.overhead_s
        self.reached[status] += 1
        conversation, _ = self.begun[request]
        for turn in conversation:
            if turn.follows is request and self.waits(turn):
                if turn.think_s is None:
                    self.reached["held for a reply"] += request.finished_s > self.logged_s(turn)
                    self.schedule(turn, max(request.finished_s, self.logged_s(turn)), now_s)
                else:
                    self.reached["thinks"] += 1
                    self.schedule(turn, request.finished_s + turn.think_s / self.load, now_s)
        if all(turn.finished_s is not None for turn in conversation):
            self.reached["client goes on"] += bool(self.unbegun)
            self.begin_conversation(request.finished_s, now_s)

    def send(self, request, now_s):
        row, options = request.step.row, self.options
        request.sent_s = request.sent_s if request.attempts else now_s
        request.attempts, request.sequences = request.attempts + 1, []
        if row["input_tokens"] + row["output_tokens"] > (options.max_context or math.inf):
            self.end(request, "refused", now_s)
            return
        node = self.front.submit(request, now_s)
        request.prefill_node, request.node = (node, -1) if self.params.decode else (-1, node)
        if options.timeout_s:
            request.deadline_s = now_s + max(0, options.timeout_s - request.overhead_s)
            self.at(request.deadline_s, self.give_up, request)

    def give_up(self, request, now_s):
        self.reached[f"timed out while {request.sequences[-1].state}"] += 1
        for sequence in request.sequences:
            self.leave(sequence, False, now_s)
        request.wasted_s, request.prefill_s = request.wasted_s + request.prefill_s, 0
        if request.attempts > self.options.retries:
            self.end(request, "failed", now_s)
        else:
            self.reached["retried"] += 1
            self.at(
                now_s + request.overhead_s + self.options.backoff_s * 2 ** (request.attempts - 1), self.send, request
            )

    def leave(self, sequence, is_complete, now_s):
        sequence.rank.release(sequence, is_complete, now_s)
        sequence.rank.pool.wake(sequence.rank.node, now_s)

    def end_prefill(self, sequence, now_s):
        request = sequence.request
        if sequence.rank.pool.role == "prefill" and request.step.row["output_tokens"] > 1:
            # It keeps its KV until a decode node has room, and has read it.
            sequence.state, request.node = "transferring", self.back.submit(request, now_s)
        else:
            self.answer(sequence, now_s)

    def answer(self, sequence, now_s):
        request, sequence.state = sequence.request, "decoding"
        if request.first_token_s is None:
            request.first_token_s = now_s + request.overhead_s
            self.events.pop((0, request.number), None)

    def transfer(self, request, now_s):
        (source, target), params = request.sequences, self.params
        tokens = target.prompt_tokens - target.done * params.decode_reuses_prefix
        size_bytes = tokens * params.transfer_token_bytes + self.state_blocks(target.input_tokens) * params.block_bytes
        arrives_s = max(
            rank.tiers.links.send(rank.pool.params.transfer_route, rank.number, direction, 1, size_bytes, False, now_s)
            for rank, direction in ((source.rank, "write"), (target.rank, "read"))
        )
        self.reached["transfer of a part"] += tokens < target.prompt_tokens
        if arrives_s <= request.deadline_s:
            self.at(arrives_s, self.arrive, request)

    def arrive(self, request, now_s):
        source, target = request.sequences
        target.done = target.prompt_tokens
        target.rank.publish(target)
        self.leave(source, True, now_s)
        self.answer(target, now_s)
        self.back.wake(target.rank.node, now_s)
