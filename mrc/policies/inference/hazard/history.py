"""What `hazard` remembers of a prefix trace: runs, the consecutive blocks that one request used last."""

from typing import Any, NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.plugins.vllm_hazard import (
    FIRST_LEVELS,
    FIRST_TOKENS,
    GAP_S,
    MOST_FORKS,
    NEW_TOKENS,
    PAUSE_S,
    PROMPT,
    REPLY,
    REPLY_TOKENS,
    SHARED,
    STEPS,
    TURN,
    USES,
    history_limits,
)
from mrc.policies import NONE, Cache, Setup
from mrc.policies.cache import COMPLETES, GOES_ON, STARTS, WHOLE
from mrc.policies.inference.hazard.chances import BUCKETS, COLUMNS, Chances
from mrc.policies.structures.stack import Stack

#: `inherited` keys came from the run before, at whose end `forks` requests in a row had branched off. `ended_us` and
#: `wait` are NONE while the request of its `row` runs.
_RUN = record(i8="number ended_us wait row", i4="kind size inherited forks turn uses", f4="worth")
#: The runs that a request made as it began, and the levels of the features that were known then.
_REQUEST = record(i8="first_run end_run", i4="turn", u1="turn_level first_level new_level pause_level")
_FIRST, _END, _KEYS = range(3)
_KIND = COLUMNS - 1


@struct(inlined=False)
class History(NamedTuple):
    """Runs are numbered as they are made, and forgotten in that order. The arrays of runs are rings of slots."""

    #: By key: 1 + the number of its run, or 0.
    owners: Array
    runs: Array
    levels: Array
    promises: Array
    #: By row, and a last one for a request that is shown whole.
    requests: Array
    #: The slots of runs whose request has ended, for the policy to take.
    ended: Stack
    state: Array
    chances: Chances
    #: By feature: its first level, and the values at which it steps up.
    first_levels: Array
    steps: Array
    #: By row: the features from REPLY_TOKENS on that are known once the reply is, or NaN.
    endings: Array
    prompt_blocks: Array
    input_tokens: Array
    block_tokens: int
    most_runs: int
    most_keys: int

    @classmethod
    def empty(cls, setup: Setup, endings: Array) -> "History":
        blocks, (most_runs, most_keys) = setup.requests.steps, history_limits(setup.capacity)
        # A key may come to a tier twice for each request: with it, and when it is demoted.
        slots = min(most_runs + 2 * setup.workload.largest_step, 1 + 2 * int(blocks.stored_blocks.sum()))
        width = max(map(len, STEPS))
        return cls(
            owners=setup.per_key(np.uint32),
            runs=np.zeros(slots, _RUN),
            levels=np.zeros((slots, COLUMNS), np.uint8),
            promises=np.zeros((slots, BUCKETS), np.float32),
            requests=np.zeros(len(blocks) + 1, _REQUEST),
            ended=Stack.empty(slots),
            state=np.zeros(3, np.int64),
            chances=Chances.empty(min(most_runs, slots)),
            first_levels=np.array(FIRST_LEVELS),
            steps=np.array([(*steps, *[np.inf] * (width - len(steps))) for steps in STEPS]),
            endings=endings,
            prompt_blocks=blocks.lookup_blocks,
            input_tokens=blocks.input_tokens,
            block_tokens=blocks.block_tokens,
            most_runs=most_runs,
            most_keys=most_keys,
        )

    def first_run(self) -> int:
        return as_int(self.state[_FIRST])

    def slot_of(self, key: int) -> int:
        """Of the key's run, or NONE if none is remembered."""
        number = as_int(self.owners[key]) - 1
        return number % len(self.runs) if number >= self.state[_FIRST] else NONE

    def prompt_length(self, cache: Cache) -> int:
        """How many of the step's keys are blocks of the prompt. Those of the reply and of checkpoints follow."""
        length = cache.step_length()
        while length and not self._is_in_prompt(cache, cache.step_key(length - 1)):
            length -= 1
        return length

    def show(self, cache: Cache, now_us: int, worth: float) -> None:
        stage, length = cache.stage(), self.prompt_length(cache)
        if stage == GOES_ON:
            return
        request = self.requests[len(self.requests) - 1 if stage == WHOLE else cache.row()]
        if stage == WHOLE or stage == STARTS:
            self._start(cache, request, length, now_us)
        first_later = as_int(self.state[_END])
        self._use(cache, length, cache.step_length(), REPLY, now_us)
        for number in range(first_later, self.state[_END]):
            self.runs[number % len(self.runs)]["turn"] = request["turn"]
        if stage == STARTS:
            request["end_run"] = self.state[_END]
            return
        has_reply = stage == WHOLE or stage == COMPLETES
        for first, end in ((request["first_run"], request["end_run"]), (first_later, self.state[_END])):
            for number in range(max(first, self.state[_FIRST]), end):
                self._end(number % len(self.runs), request, has_reply, now_us, worth)
        self.chances.fit_if_due(now_us)

    def _is_in_prompt(self, cache: Cache, key: int) -> bool:
        return bool(cache.depth(key) < self.prompt_blocks[cache.row()] and not cache.is_checkpoint(key))

    def _start(self, cache: Cache, request: Any, length: int, now_us: int) -> None:
        while self.state[_END] - self.state[_FIRST] > self.most_runs or self.state[_KEYS] > self.most_keys:
            self._forget_oldest()
        known = 0
        while known < length and self.slot_of(cache.step_key(known)) != NONE:
            known += 1
        known_blocks = cache.depth(cache.step_key(known - 1)) + 1 if known else 0
        new_tokens = float(self.input_tokens[cache.row()] - known_blocks * self.block_tokens)
        request["first_run"] = self.state[_END]
        turn, pause_us = self._use(cache, 0, length, PROMPT, now_us)
        request["end_run"], request["turn"], request["turn_level"] = self.state[_END], turn, self._level(TURN, turn)
        request["first_level"] = 0 if turn else self._level(FIRST_TOKENS, new_tokens)
        request["new_level"] = self._level(NEW_TOKENS, new_tokens) if turn else 0
        request["pause_level"] = self._level(PAUSE_S, pause_us / 1e6) if turn else 0
        for number in range(request["first_run"], request["end_run"]):
            self.runs[number % len(self.runs)]["turn"] = turn

    def _use(self, cache: Cache, start: int, stop: int, own_kind: int, now_us: int) -> tuple[int, int]:
        """Give some keys of the step to new runs. Returns the turn that they make the request, and the pause."""
        turn, pause_us, slot = 0, 0, NONE
        while start < stop:
            before, end = self.slot_of(cache.step_key(start)), start + 1
            while end < stop and self._has_same_run(cache.step_key(start), cache.step_key(end)):
                end += 1
            taken, kind, inherited, forks, uses, age_us = end - start, own_kind, 0, 0, 1, 0
            if before == NONE:
                self.state[_KEYS] += taken
            else:
                # A request that takes most of a run is its next turn. Any other shares a prefix with it.
                old = self.runs[before]
                age_us = 0 if old["ended_us"] == NONE else now_us - as_int(old["ended_us"])
                forks = as_int(old["forks"]) + 1 if taken == old["inherited"] and taken < old["size"] else 0
                is_back = 2 * taken > old["size"] and forks <= MOST_FORKS
                if is_back:
                    self.chances.end_wait(as_int(old["wait"]), age_us)
                if is_back and old["kind"] != SHARED:
                    inherited, turn, pause_us = taken, as_int(old["turn"]) + 1, age_us
                else:
                    kind, forks, uses = SHARED, 0, as_int(old["uses"]) + 1
                old["size"] -= taken
            uses_level = self._level(USES, uses) if kind == SHARED else 0
            gap_level = self._level(GAP_S, age_us / 1e6) if kind == SHARED else 0
            if slot == NONE or self.levels[slot, USES] != uses_level or self.levels[slot, GAP_S] != gap_level:
                slot = self._add_run(cache.row(), kind, inherited, forks, uses)
                self.levels[slot, USES], self.levels[slot, GAP_S] = uses_level, gap_level
            self.runs[slot]["size"] += taken
            for position in range(start, end):
                self.owners[cache.step_key(position)] = self.state[_END]
            start = end
        return turn, pause_us

    def _has_same_run(self, key: int, other: int) -> bool:
        return bool(max(self.owners[key], self.state[_FIRST]) == max(self.owners[other], self.state[_FIRST]))

    def _add_run(self, row: int, kind: int, inherited: int, forks: int, uses: int) -> int:
        number = as_int(self.state[_END])
        if number - self.state[_FIRST] == len(self.runs):
            self._forget_oldest()
        self.state[_END] += 1
        slot = number % len(self.runs)
        run = self.runs[slot]
        run["number"], run["ended_us"], run["wait"], run["row"], run["size"] = number, NONE, NONE, row, 0
        run["kind"], run["inherited"], run["forks"], run["uses"] = kind, inherited, forks, uses
        for column in range(_KIND):
            self.levels[slot, column] = 0
        self.levels[slot, _KIND] = kind
        return slot

    def _end(self, slot: int, request: Any, has_reply: bool, now_us: int, worth: float) -> None:
        run, levels = self.runs[slot], self.levels[slot]
        if run["size"] == 0 or run["ended_us"] != NONE:
            return
        if run["kind"] != SHARED:
            levels[TURN], levels[FIRST_TOKENS] = request["turn_level"], request["first_level"]
            levels[NEW_TOKENS], levels[PAUSE_S] = request["new_level"], request["pause_level"]
            for index in range(self.endings.shape[1] * has_reply):
                levels[REPLY_TOKENS + index] = self._level(REPLY_TOKENS + index, self.endings[run["row"], index])
        self.chances.write_promises(levels, self.promises[slot])
        run["ended_us"], run["wait"], run["worth"] = now_us, self.chances.begin_wait(levels, now_us), worth
        self.ended.push(slot)

    def _forget_oldest(self) -> None:
        run = self.runs[self.state[_FIRST] % len(self.runs)]
        self.chances.end_wait(as_int(run["wait"]), -1)
        self.state[_KEYS] -= run["size"]
        self.state[_FIRST] += 1

    def _level(self, feature: int, value: float) -> int:
        level = as_int(self.first_levels[feature])
        for step in self.steps[feature]:
            level += as_int(value >= step)
        return 0 if np.isnan(value) else level
