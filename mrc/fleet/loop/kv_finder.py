"""Where the blocks of a request are, and why they are not nearer."""

from typing import NamedTuple

from mrc.fleet.loop.links import READ
from mrc.fleet.loop.params import CAPACITY, COLD, EXPIRY, ROUTING
from mrc.fleet.loop.runs import RunList, RunTables
from mrc.fleet.loop.stack import CACHE, COMPLETE, Stack
from mrc.fleet.loop.steps import Steps
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies.cache import ABSENT, PENDING, RESIDENT

#: A chain's keys before each stop have been computed, have been asked for, or are of the request at hand. Its latest
#: fetch brings those from `fetch_start` on to `fetch_rank`.
CHAIN = record(i8="computed_stop used_stop step_stop fetch_start fetch_rank", f8="fetched_s")
#: The tables of the whole fleet: 1 + the last rank to use each block and, for TTLs, 1 + when that was and whether the
#: block last left a cache by expiring. Those of single caches follow them.
LAST_RANKS, LAST_USES, EXPIRED, FIRST_CACHE_TABLE = range(4)
#: Added to the value of a run of `KvFinder.step` that belongs to the reply.
OF_REPLY = 8


@struct(inlined=False)
class KvFinder(NamedTuple):
    """A query about a key also narrows `stop`, to a later key of its chain up to which the answer holds."""

    stack: Stack
    steps: Steps
    #: Per step: the blocks of its prompt, and those with its reply. Any further ones hold checkpoints.
    prompt_blocks: Array
    stored_blocks: Array
    chains: Array
    tables: RunTables
    #: Of caches that see single keys: by cache and key, and what is known of each key. Both are empty without any.
    presence: Array
    keys: Array
    #: The request at hand. Each run's value is the presence that it would enter a cache with.
    step: RunList
    #: The same as `survey` found it, with the nearest tier for a value.
    found: RunList
    #: By rank. One that has been taken away lends nothing to others.
    is_live: Array

    def open(self, step: int, blocks: int, checkpoint_blocks: int, ready_depth: int) -> None:
        """Make the first blocks of a request, and the first of its checkpoints, the step at hand."""
        steps, runs, depth = self.steps, self.step, 0
        for index in range(runs.length[0]):
            self.chains[runs.runs[index]["chain"]]["step_stop"] = 0
        runs.length[0] = 0
        for span in range(steps.offsets[step], steps.offsets[step + 1]):
            chain, length = as_int(steps.chains[span]), steps.span_keys(span)
            start, is_block = steps.first_keys[chain], depth < self.stored_blocks[step]
            stop = start + min(length, (blocks if is_block else self.stored_blocks[step] + checkpoint_blocks) - depth)
            ready_stop = start + (ready_depth - steps.depths[chain]) * (1 if is_block else length)
            reply_start = start + self.prompt_blocks[step] - depth if is_block else stop
            while start < stop:
                is_ready, is_prompt = start < ready_stop, start < reply_start
                end = min(stop, ready_stop if is_ready else stop, reply_start if is_prompt else stop)
                runs.add(chain, start, end, (RESIDENT if is_ready else PENDING) + (0 if is_prompt else OF_REPLY))
                self.chains[chain]["step_stop"] = start = end
            depth += length

    def presence_at(self, tier: int, rank: int, chain: int, key: int, stop: int) -> tuple[int, int]:
        params, cache = self.stack.tiers[tier], self.stack.cache_number(tier, rank)
        if params["kind"] != CACHE:
            return ABSENT, stop
        if not params["is_by_key"]:
            return self.tables.at(cache, chain, key, stop)
        presence, end = self.presence[cache, key], key + 1
        while end < stop and self.presence[cache, end] == presence:
            end += 1
        return as_int(presence), end

    def locate(self, rank: int, chain: int, key: int, stop: int, first_tier: int) -> tuple[int, int]:
        """The nearest tier from `first_tier` on that can give the key to `rank`, or the number of tiers."""
        absent, computed_stop = len(self.stack.tiers), self.chains[chain]["computed_stop"]
        for tier in range(first_tier, absent):
            kind = self.stack.tiers[tier]["kind"]
            if kind == CACHE:
                presence, stop = self.presence_at(tier, rank, chain, key, stop)
                is_here = ABSENT < presence < PENDING
            elif kind == COMPLETE:
                is_here = key < computed_stop
                stop = min(stop, computed_stop) if is_here else stop
            else:
                is_here, stop = self._is_elsewhere(rank, chain, key, stop, absent)
            if is_here:
                return tier, stop
        return absent, stop

    def survey(self, rank: int, passes_gaps: bool) -> int:
        """Find the step's blocks. Returns how many lie in some tier before the first gap."""
        found, matched, has_gap = self.found, 0, False
        found.length[0] = 0
        for index in range(self.step.length[0]):
            run = self.step.runs[index]
            key = run["start"]
            while key < run["stop"] and (passes_gaps or not has_gap):
                tier, stop = self.locate(rank, run["chain"], key, run["stop"], 0)
                found.add(run["chain"], key, stop, tier)
                has_gap = has_gap or tier == len(self.stack.tiers)
                matched += 0 if has_gap else stop - key
                key = stop
        return matched

    def cause(self, rank: int, chain: int, key: int, stop: int, source: int) -> tuple[int, int]:
        """Why a key that comes from `source` was not nearer."""
        computed_stop = self.chains[chain]["computed_stop"]
        if key >= computed_stop:
            return COLD, stop
        is_elsewhere, stop = self._is_elsewhere(rank, chain, key, min(stop, computed_stop), source)
        if is_elsewhere or not self.stack.has_ttl:
            return (ROUTING if is_elsewhere else CAPACITY), stop
        if len(self.keys) == 0:
            has_expired, stop = self.tables.at(EXPIRED, chain, key, stop)
            return (EXPIRY if has_expired else CAPACITY), stop
        cause, end = self.keys[key]["miss_cause"], key + 1
        while end < stop and self.keys[end]["miss_cause"] == cause:
            end += 1
        return as_int(cause), end

    def _is_elsewhere(self, rank: int, chain: int, key: int, stop: int, above: int) -> tuple[bool, int]:
        """Whether the last rank to use the key holds it, out of this one's reach, in a tier above that one."""
        other, stop = self.tables.at(LAST_RANKS, chain, key, stop)
        for tier in range(above if other and self.is_live[other - 1] else 0):
            if self.stack.cache_number(tier, other - 1) != self.stack.cache_number(tier, rank):
                presence, stop = self.presence_at(tier, other - 1, chain, key, stop)
                if ABSENT < presence < PENDING:
                    return True, stop
        return False, stop

    def credit(self, rank: int, credits: Array, now_s: float) -> tuple[float, float]:
        """What the step's leading blocks are worth by each tier's credit, and the longest backlog on the way."""
        credit = wait_s = 0.0
        self.survey(rank, False)
        for index in range(self.found.length[0]):
            run = self.found.runs[index]
            if credits[run["value"]] == 0:
                break
            credit += credits[run["value"]] * (run["stop"] - run["start"])
            if self.stack.is_timed:
                wait_s = max(wait_s, self.stack.links.backlog_s(run["value"], rank, READ, now_s))
        return credit, wait_s
