"""mrc's `hazard` as the eviction policy of vLLM's CPU tier. It needs NumPy and nothing of mrc.

Give these in the OffloadingConnector's `kv_connector_extra_config`:

    "eviction_policy": "HazardPolicy", "cache_policy_module_path": "mrc.plugins.vllm_hazard"

It has been tested against vLLM's offloading manager on a CPU, and has never run on a GPU. mrc simulates it as
`vllm-hazard`, and takes that policy's numbers from here. See docs/vllm-plugin.md.
"""

import heapq
import inspect
import logging
import operator
import time
from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from itertools import accumulate, chain, count, filterfalse, groupby, islice, takewhile
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

VLLM_VERSIONS = ("0.35", "0.36")

#: Buckets of age: three for each doubling, from a quarter of a second to nine hours. Anything older promises nothing.
AGE_STARTS_US = (0, *(round(250_000 * 2 ** (bucket / 3)) for bucket in range(52)))
#: The kinds of run. Each is also the level that holds its own curve, and level 0 stands for an unknown feature.
PROMPT, SHARED, REPLY = 1, 2, 3
TURN, FIRST_TOKENS, NEW_TOKENS, PAUSE_S, REPLY_TOKENS, AFTER_TOOL_RESULT, STOPS_FOR_TOOL, USES, GAP_S = range(9)
#: By feature: the values at which it steps up a level.
STEPS = (
    (1, 2, 4, 8),
    (1024, 2048, 4096, 8192, 16384, 32768, 65536),
    (256, 512, 1024, 2048, 4096, 8192, 16384),
    (4, 8, 16, 32, 64, 128, 256, 512),
    (32, 64, 128, 256, 512, 1024, 2048, 4096),
    (1,),
    (1,),
    (3, 4, 8, 16),
    (1, 4, 16, 64, 256, 1024),
)
*FIRST_LEVELS, LEVELS = accumulate((len(steps) + 1 for steps in STEPS), initial=REPLY + 1)
FIRST_LOGIT, LEAST_LOGIT, MOST_LOGIT = -4.5, -20.0, 4.0
WAITS_PER_FIT, KEPT_PER_FIT = 16, 0.9995
#: In one bucket. After an idle spell the rest are left to later fits, so that none stalls the engine.
MOST_WAITS_PER_FIT = 256
#: All features take a Newton step at once, so each takes a part of it, and never much.
STEP_SHARE, MOST_STEP = 0.7, 1.0
#: Imagined evidence against moving a kind's curve at one age, a level's at one age, and a level's at all ages.
KIND_PRIOR, AGE_PRIOR, LEVEL_PRIOR = 0.5, 5.0, 2.0
#: How much of the next bucket's evidence counts for a level at this one.
NEIGHBOUR_SHARE, NEIGHBOURS = 0.55, 4
#: In capacities: the uses over which the lead on LRU is remembered, and the deficit at which it is given up.
LEAD_MEMORY, SLACK = 20, 0.1
#: The share of uses that may be staked beyond the lead, and the stake for a block that only LRU would still hold.
ALLOWED_LOSS, BLOCK_RISK = 0.004, 0.25
#: A prefix counts as shared once more requests in a row than this have branched off at its end.
MOST_FORKS = 3
NEVER_US = 2**62

_BUCKETS = len(AGE_STARTS_US) - 1
_STARTS_US = np.array(AGE_STARTS_US)
_HALF_WIDTHS_S = np.diff(_STARTS_US) / 2e6
_DISTANCES = abs(np.arange(_BUCKETS) - np.arange(_BUCKETS)[:, None])
_SMOOTHING = NEIGHBOUR_SHARE**_DISTANCES * (_DISTANCES <= NEIGHBOURS)
# Every span of buckets, and where those from each bucket begin.
_FROM, _UNTIL = np.triu_indices(_BUCKETS + 1, 1)
_FIRST_SPANS = _FROM.searchsorted(range(_BUCKETS))
_HINTS = {"after_tool_result": AFTER_TOOL_RESULT, "stops_for_tool": STOPS_FOR_TOOL}
_MOST_RUNNING, _HEAP_ENTRIES_PER_RUN = 2**14, 8
#: Of promises, in one call. After an idle spell the rest wait for the next.
_MOST_CHANGES = 1024
# vLLM prints only what is logged under its own name.
_logger = logging.getLogger("vllm.mrc_hazard")

Key = bytes


def history_limits(capacity_blocks: int) -> tuple[int, int]:
    """The most runs and the most keys that are remembered, cached or not."""
    return min(max(capacity_blocks // 4, 2**15), 2**18), max(4 * capacity_blocks, 2**18)


class _Chances:
    """The chance of reuse in each bucket of age, as a logistic model with a curve for each level of each feature."""

    def __init__(self, most_waits: int) -> None:
        self._logits, self._evidence = np.zeros((2, LEVELS, _BUCKETS))
        self._level_evidence = np.zeros(LEVELS)
        # A ring of the latest waits.
        self._began_us, self._lasted_us = np.zeros((2, most_waits), np.int64)
        self._levels = np.zeros((most_waits, len(STEPS) + 1), np.uint8)
        self._count = self._count_at_fit = 0
        #: By bucket: the first wait that has not been counted there.
        self._next_waits = np.zeros(_BUCKETS, np.int64)

    def begin_wait(self, levels: list[int], now_us: int) -> int:
        slot = self._count % len(self._levels)
        self._began_us[slot], self._lasted_us[slot], self._levels[slot] = now_us, NEVER_US, levels
        self._count += 1
        return self._count - 1

    def end_wait(self, number: int, lasted_us: int) -> None:
        """Only the first reuse counts. A negative time withdraws the wait."""
        if number >= max(0, self._count - len(self._levels)):
            slot = number % len(self._levels)
            self._lasted_us[slot] = min(self._lasted_us[slot], lasted_us)

    def logits(self, levels: list[int]) -> NDArray[np.float64]:
        return np.asarray(self._logits.take(levels, axis=0).sum(axis=0))

    def fit_if_due(self, now_us: int) -> None:
        if self._count < self._count_at_fit + WAITS_PER_FIT:
            return
        self._count_at_fit = self._count
        slots, buckets = self._passed(now_us)
        cells = self._levels[slots].astype(np.int64) * _BUCKETS + buckets[:, None]
        chances = _logistic(self._logits.take(cells).sum(axis=1))
        errors = (self._lasted_us[slots] < _STARTS_US[buckets + 1]) - chances
        surprise, evidence = (
            np.bincount(cells.ravel(), values.repeat(cells.shape[1]), self._logits.size).reshape(LEVELS, _BUCKETS)
            for values in (errors, chances * (1 - chances))
        )
        kinds, features = slice(PROMPT, REPLY + 1), slice(REPLY + 1, None)
        self._level_evidence = KEPT_PER_FIT * self._level_evidence + evidence.sum(axis=1)
        self._logits[features] += _step(surprise.sum(axis=1), self._level_evidence + LEVEL_PRIOR)[features, None]
        evidence[features] = evidence[features] @ _SMOOTHING
        self._evidence = KEPT_PER_FIT * self._evidence + evidence
        self._logits[kinds] += _step(surprise[kinds], self._evidence[kinds] + KIND_PRIOR)
        self._logits[features] += _step(surprise[features] @ _SMOOTHING, self._evidence[features] + AGE_PRIOR)

    def _passed(self, now_us: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each wait and bucket that it reached, once the whole bucket is past: any sooner, only reuses would count."""
        size, until_us = len(self._levels), now_us - _STARTS_US[1:]
        oldest, newest_end = max(0, self._count - size), self._count % size
        ends = oldest + self._began_us[:newest_end].searchsorted(until_us, "right")
        ends += self._began_us[newest_end : self._count].searchsorted(until_us, "right")
        firsts = np.maximum(self._next_waits, oldest)
        self._next_waits = ends = np.minimum(ends, firsts + MOST_WAITS_PER_FIT)
        counts = ends - firsts
        slots = (np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)) % size
        buckets = np.arange(_BUCKETS).repeat(counts)
        has_reached = self._lasted_us[slots] >= _STARTS_US[buckets]
        return slots[has_reached], buckets[has_reached]


def _logistic(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    odds_against = np.exp(np.minimum(np.maximum(-FIRST_LOGIT - logits, -MOST_LOGIT), -LEAST_LOGIT))
    return np.asarray(1 / (1 + odds_against))


def _promises(logits: NDArray[np.float64]) -> Sequence[float]:
    """By bucket: the most hits per second that holding a run can yield, over all lengths of holding it."""
    unused, to_hold_s = np.ones(_BUCKETS + 1), np.zeros(_BUCKETS + 1)
    (1 - _logistic(logits)).cumprod(out=unused[1:])
    # Summed from the far end, so that the small terms there are not lost.
    ((unused[:-1] + unused[1:]) * _HALF_WIDTHS_S)[::-1].cumsum(out=to_hold_s[-2::-1])
    rates = (unused[_FROM] - unused[_UNTIL]) / (to_hold_s[_FROM] - to_hold_s[_UNTIL])
    return array("f", np.maximum.reduceat(rates, _FIRST_SPANS).astype(np.float32).tobytes())


def _step(surprise: NDArray[Any], evidence: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((STEP_SHARE * surprise / evidence).clip(-MOST_STEP, MOST_STEP))


def _levels_of(kind: int, features: dict[int, float]) -> list[int]:
    levels = [0] * len(STEPS)
    for feature, value in features.items():
        levels[feature] = FIRST_LEVELS[feature] + bisect_right(STEPS[feature], value)
    return [*levels, kind]


def _renew(order: OrderedDict[Key, None], keys: list[Key]) -> None:
    """The head of a request becomes the newest."""
    for key in filter(order.__contains__, reversed(keys)):
        order.move_to_end(key)


class _Guard:
    """Follows what LRU would hold, and says when to evict as LRU does."""

    def __init__(self, capacity_blocks: int, is_cached: Callable[[Key], bool]) -> None:
        self._capacity_blocks, self._is_cached = capacity_blocks, is_cached
        self._lead, self._credit, self.follows_lru = 0.0, 0.0, False
        self._shadow: OrderedDict[Key, None] = OrderedDict()
        self._at_risk: set[Key] = set()

    def compare(self, keys: list[Key]) -> None:
        while len(self._shadow) > self._capacity_blocks:
            self._at_risk.discard(self._shadow.popitem(last=False)[0])
        gained = sum(map(self._is_cached, keys)) - sum(map(self._shadow.__contains__, keys))
        self._lead = (self._lead + gained) * max(0.0, 1 - len(keys) / (LEAD_MEMORY * self._capacity_blocks))
        self._credit += gained + ALLOWED_LOSS * len(keys)
        is_behind = self._lead < -SLACK * self._capacity_blocks
        self.follows_lru = is_behind or len(self._at_risk) * BLOCK_RISK > self._credit

    def store(self, keys: list[Key]) -> None:
        """Many keys of a request may never be stored, and LRU would not have those either."""
        self._shadow.update(dict.fromkeys(keys))
        self._at_risk.difference_update(keys)

    def renew(self, keys: list[Key]) -> None:
        self.store(list(filter(self._is_cached, keys)))
        _renew(self._shadow, keys)

    def remove(self, key: Key) -> None:
        self._shadow.pop(key, None)

    def lose(self, keys: list[Key]) -> None:
        self._at_risk.update(filter(self._shadow.__contains__, keys))


@dataclass(slots=True, eq=False)
class _Run:
    """Consecutive keys that one request used last. They wait from its end until a request takes most of them."""

    kind: int
    features: dict[int, float]
    #: Head first: all that are remembered, and those not yet evicted.
    keys: list[Key]
    cached: list[Key] = field(default_factory=list)
    #: The key before the first.
    parent: Key | None = None
    #: How many of its keys came from the run before, and how many requests in a row had branched off there.
    inherited: int = 0
    forks: int = 0
    number: int = 0
    # The rest is set when its request ends.
    ended_us: int | None = None
    wait: int = -1
    logits: NDArray[np.float64] | None = None
    #: Worked out from the logits when first needed; the one for its age; and when that changes.
    promises: Sequence[float] = ()
    promise: float = inf
    changes_us: int = 0

    def age_us(self, now_us: int) -> int:
        return 0 if self.ended_us is None else now_us - self.ended_us


@dataclass(slots=True)
class _Request:
    keys: list[Key]
    features: dict[int, float] = field(default_factory=dict)
    runs: list[_Run] = field(default_factory=list)


class _Ranking:
    """The runs with cached keys, by what they promise at their age. Each gives up its tail, unless runs follow it."""

    def __init__(self, owners: dict[Key, _Run], is_cached: Callable[[Key], bool]) -> None:
        self._owners, self._is_cached = owners, is_cached
        #: By key: how many runs with cached keys follow it.
        self._followers: Counter[Key | None] = Counter()
        #: By number: those whose request has ended.
        self._waiting: dict[int, _Run] = {}
        # Heaps of numbers, by promise and by the time at which that changes. Both also hold outdated entries.
        self._by_promise: list[tuple[float, int]] = []
        self._by_change: list[tuple[int, int]] = []
        self._now_us = 0

    def place(self, run: _Run, cached: list[Key], parent: Key | None) -> None:
        """Say which of its keys are cached, and which key they follow."""
        left, had_cached = run.parent, bool(run.cached)
        run.cached, run.parent = cached, parent
        if cached:
            self._followers[parent] += 1
        elif self._waiting.pop(run.number, None):
            run.logits, run.promises = None, ()
        if had_cached:
            self._followers[left] -= 1
            if not self._followers[left]:
                del self._followers[left]
                if left and (above := self._owners.get(left)) and above.number in self._waiting:
                    self._rank(above)

    def add(self, run: _Run, logits: NDArray[np.float64]) -> None:
        if run.cached:
            self._waiting[run.number], run.logits = run, logits
            self._rank(run)

    def age(self, now_us: int) -> None:
        self._now_us = now_us
        for _ in range(_MOST_CHANGES):
            if not self._by_change or self._by_change[0][0] > now_us:
                break
            if run := self._waiting.get(heapq.heappop(self._by_change)[1]):
                self._rank(run)
        if len(self._by_promise) + len(self._by_change) > _HEAP_ENTRIES_PER_RUN * (len(self._waiting) + 16):
            self._by_promise = sorted((run.promise, number) for number, run in self._waiting.items() if run.promises)
            self._by_change = sorted(entry for entry in self._by_change if entry[1] in self._waiting)

    def next_victims(self, most: int, can_go: Callable[[Key], bool]) -> list[Key]:
        """The tail of the least promising run. One with none to give is passed over until its promise changes."""
        while self._by_promise:
            promise, number = self._by_promise[0]
            if (run := self._waiting.get(number)) and run.promise == promise:
                self.trim(run)
                if self._by_promise[0] != (promise, number):
                    continue
                tail = takewhile(lambda key: key not in self._followers and can_go(key), reversed(run.cached))
                if keys := list(islice(tail, most)):
                    return keys
            heapq.heappop(self._by_promise)
        return []

    def trim(self, run: _Run) -> None:
        """Let go of the tail that is no longer cached. That of a running request may be yet to come."""
        if run.ended_us is not None and run.cached:
            gone = len(list(takewhile(operator.not_, map(self._is_cached, reversed(run.cached)))))
            if gone == len(run.cached):
                self.place(run, [], None)
            elif gone:
                del run.cached[-gone:]

    def _rank(self, run: _Run) -> None:
        if run.cached[-1] in self._followers or run.logits is None or run.ended_us is None:
            return
        run.promises = run.promises or _promises(run.logits)
        bucket = bisect_right(AGE_STARTS_US, self._now_us - run.ended_us) - 1
        if bucket < _BUCKETS:
            run.promise, changes_us = run.promises[bucket], run.ended_us + AGE_STARTS_US[bucket + 1]
        else:
            run.promise, changes_us = 0.0, self._now_us + AGE_STARTS_US[-1]
        heapq.heappush(self._by_promise, (run.promise, run.number))
        if run.changes_us <= self._now_us:
            run.changes_us = changes_us
            heapq.heappush(self._by_change, (changes_us, run.number))


class _Model:
    """Cuts requests into runs, learns when runs come back, and names the keys to evict."""

    def __init__(self, capacity_blocks: int, is_cached: Callable[[Key], bool]) -> None:
        self._most_runs, self._most_keys = history_limits(capacity_blocks)
        self._runs: deque[_Run] = deque()
        self._owners: dict[Key, _Run] = {}
        self._numbers = count()
        self._chances, self.guard = _Chances(self._most_runs), _Guard(capacity_blocks, is_cached)
        self._ranking = _Ranking(self._owners, is_cached)

    def start(self, keys: list[Key], tokens_after: Callable[[Key | None], int], now_us: int) -> _Request:
        self._ranking.age(now_us)
        self.guard.compare(keys)
        self.guard.renew(keys)
        while len(self._runs) > self._most_runs or len(self._owners) > self._most_keys:
            self._forget(self._runs.popleft())
        known = list(takewhile(self._owners.__contains__, keys))
        new_tokens, request = tokens_after(known[-1] if known else None), _Request(keys)
        if before := self._use(request, keys, PROMPT, None, now_us):
            pause_s = before.age_us(now_us) / 1e6
            request.features |= {TURN: before.features[TURN] + 1, NEW_TOKENS: new_tokens, PAUSE_S: pause_s}
        else:
            request.features |= {TURN: 0, FIRST_TOKENS: new_tokens}
        return request

    def finish(self, request: _Request, reply_keys: list[Key], features: dict[int, float], now_us: int) -> None:
        request.features |= features
        self._use(request, reply_keys, REPLY, request.keys[-1] if request.keys else None, now_us)
        self.guard.renew(request.keys + reply_keys)
        self._ranking.age(now_us)
        for run in request.runs:
            if run.keys:
                levels = _levels_of(run.kind, run.features)
                run.ended_us, run.wait = now_us, self._chances.begin_wait(levels, now_us)
                self._ranking.add(run, self._chances.logits(levels))
        self._chances.fit_if_due(now_us)

    def next_victims(self, oldest: deque[Key], most: int, can_go: Callable[[Key], bool], now_us: int) -> list[Key]:
        """Up to `most` keys, or none where LRU is to choose. `oldest` are those that it would, and is used up."""
        if self.guard.follows_lru:
            return []
        while oldest and not can_go(oldest[0]):
            oldest.popleft()
        forgotten = list(islice(takewhile(self._is_untracked, filter(can_go, oldest)), most))
        self._ranking.age(now_us)
        return forgotten or self._ranking.next_victims(most, can_go)

    def lose(self, keys: list[Key]) -> None:
        self.guard.lose(keys)
        for run, _ in groupby(keys, self._owners.get):
            if run:
                self._ranking.trim(run)

    def _is_untracked(self, key: Key) -> bool:
        """It is forgotten, or was stored after a request that overtook its own had ended."""
        run = self._owners.get(key)
        return run is None or key not in reversed(run.cached)

    def _use(self, request: _Request, keys: list[Key], kind: int, parent: Key | None, now_us: int) -> _Run | None:
        """Give the keys to new runs of the request. Returns the run of the turn that it continues, if any."""
        runs: list[_Run] = []
        continued = None
        for before, group in groupby(keys, self._owners.get):
            run = _Run(kind, request.features, list(group))
            if before:
                self._take(before, run, now_us)
                continued = continued if run.kind == SHARED else before
            if runs and _are_alike(runs[-1], run):
                runs[-1].keys += run.keys
            else:
                runs.append(run)
        for run in runs:
            run.number = next(self._numbers)
            self._owners.update(dict.fromkeys(run.keys, run))
            self._ranking.place(run, run.keys.copy(), parent)
            parent = run.keys[-1]
        self._runs += runs
        request.runs += runs
        return continued

    def _take(self, before: _Run, run: _Run, now_us: int) -> None:
        """A request that takes most of a run is its next turn. Any other shares a prefix with it."""
        taken, age_us = set(run.keys), before.age_us(now_us)
        forks = before.forks + 1 if len(taken) == before.inherited < len(before.keys) else 0
        is_back = 2 * len(taken) > len(before.keys) and forks <= MOST_FORKS
        if is_back:
            self._chances.end_wait(before.wait, age_us)
        if is_back and before.kind != SHARED:
            run.inherited, run.forks = len(taken), forks
        else:
            run.kind, run.features = SHARED, {USES: before.features.get(USES, 1) + 1, GAP_S: age_us / 1e6}
        before.keys = list(filterfalse(taken.__contains__, before.keys))
        self._ranking.place(before, list(filterfalse(taken.__contains__, before.cached)), run.keys[-1])

    def _forget(self, run: _Run) -> None:
        self._chances.end_wait(run.wait, -1)
        self._ranking.place(run, [], None)
        while run.keys:
            del self._owners[run.keys.pop()]


def _are_alike(run: _Run, other: _Run) -> bool:
    is_same_request = run.features is other.features
    return is_same_request or _levels_of(run.kind, run.features) == _levels_of(other.kind, other.features)


class Hazard:
    """The hooks of vLLM's `CachePolicy`. They keep the chunks in LRU order, and so work without the model."""

    def __init__(self, cache_capacity: int) -> None:
        self.cache_capacity = cache_capacity
        self._chunks: dict[Key, Any] = {}
        #: The keys without a lease and those with one, each oldest first.
        self._orders: tuple[OrderedDict[Key, None], OrderedDict[Key, None]]
        self._running: dict[str, _Request]
        self._model: _Model | None
        self.clear()

    def clear(self) -> None:
        self._chunks.clear()
        self._orders, self._running = (OrderedDict(), OrderedDict()), {}
        self._model = _Model(max(1, self.cache_capacity), self._chunks.__contains__)

    def get(self, key: Key) -> Any:
        return self._chunks.get(key)

    def insert(self, key: Key, chunk: Any, req_context: Any) -> None:
        self._chunks[key] = chunk
        self._orders[chunk.retained][key] = None

    def remove(self, key: Key) -> None:
        self._pop(key)
        self._ask(lambda model: model.guard.remove(key))

    def on_retention_changed(self, key: Key, retained: bool) -> None:
        if key in self._orders[not retained]:
            self._orders[retained][key] = self._orders[not retained].pop(key)

    def on_request_access(self, keys: Iterable[Key], req_context: Any) -> None:
        """The keys are about to be loaded or stored."""
        if self._model:
            self._ask(self._access, list(keys), req_context)
        else:
            self._renew(list(keys))

    def on_request_finished(
        self,
        key_groups: Sequence[Sequence[Key]],
        insertion_only_keys: set[Key],
        reused_keys: set[Key],
        req_context: Any,
    ) -> None:
        keys = list(chain.from_iterable(key_groups))
        if len(key_groups) > 1:
            keys.sort(key=lambda key: req_context.get_offload_key_position(key) or 0)
        if request := self._running.pop(req_context.req_id, None):
            reply_keys = list(filterfalse(set(request.keys).__contains__, keys))
            keys = request.keys + reply_keys
            self._ask(lambda model: model.finish(request, reply_keys, _final_features(req_context), _now_us()))
        self._renew(keys)

    def evict(self, n: int, protected: set[Key]) -> list[tuple[Key, Any]] | None:
        def oldest_idle(most: int) -> list[Key]:
            """A lease is a wish, which yields when nothing else can go."""
            keys = filterfalse(protected.__contains__, chain(*self._orders))
            return list(islice((key for key in keys if self._chunks[key].ref_cnt == 0), most))

        if len(oldest := oldest_idle(max(n, 0))) < n:
            return None
        evicted: list[tuple[Key, Any]] = []
        self._ask(self._evict_least_promising, oldest, protected, evicted)
        if len(evicted) < n:
            rest = oldest_idle(n - len(evicted)) if evicted else oldest
            evicted += map(self._pop, rest)
            self._ask(_Model.lose, rest)
        return evicted

    def _access(self, model: _Model, keys: list[Key], context: Any) -> None:
        def tokens_after(key: Key | None) -> int:
            return int((context.num_prompt_tokens or 0) - (context.get_offload_key_position(key) if key else 0))

        if context.req_id not in self._running:
            prompt_keys = _prompt_keys(context)
            self._running[context.req_id] = model.start(prompt_keys, tokens_after, _now_us())
            self._renew(prompt_keys)
        model.guard.store(keys)
        if len(self._running) > _MOST_RUNNING:
            model.finish(self._running.pop(next(iter(self._running))), [], {}, _now_us())

    def _evict_least_promising(
        self, model: _Model, oldest: list[Key], protected: set[Key], evicted: list[tuple[Key, Any]]
    ) -> None:
        def can_go(key: Key) -> bool:
            chunk = self._chunks.get(key)
            return chunk is not None and chunk.ref_cnt == 0 and not chunk.retained and key not in protected

        now_us, left = _now_us(), deque(oldest)
        while (most := len(oldest) - len(evicted)) and (keys := model.next_victims(left, most, can_go, now_us)):
            if len(keys) > most or not all(map(can_go, keys)):
                raise ValueError("the model chose chunks that may not be evicted")
            for key in keys:
                evicted.append(self._pop(key))
            model.lose(keys)

    def _pop(self, key: Key) -> tuple[Key, Any]:
        chunk = self._chunks.pop(key)
        del self._orders[key in self._orders[True]][key]
        return key, chunk

    def _renew(self, keys: list[Key]) -> None:
        for order in filter(None, self._orders):
            _renew(order, keys)

    def _ask(self, task: Callable[..., object], *arguments: Any) -> None:
        """Run something that needs the model. No fault in it may stop the engine."""
        if self._model:
            try:
                task(self._model, *arguments)
            except Exception:
                _logger.exception("mrc's hazard policy failed. It evicts in LRU order until the cache is reset.")
                self._model = None
                self._running.clear()


def _now_us() -> int:
    return round(time.monotonic() * 1e6)


def _prompt_keys(context: Any) -> list[Key]:
    """With those that hit on the GPU, which the hooks are not told of."""
    end = context.num_prompt_tokens
    if hasattr(context, "get_prefix_keys"):
        return list(context.get_prefix_keys(end))
    # In vLLM 0.35, only a private field lists them.
    positions = context._offload_key_positions
    return sorted((key for key, position in positions.items() if end is None or position <= end), key=positions.get)


def _final_features(context: Any) -> dict[int, float]:
    """Clients may send anything as hints, and all but true and false is ignored."""
    features: dict[int, float] = {}
    if context.num_tokens is not None and context.num_prompt_tokens is not None:
        features[REPLY_TOKENS] = context.num_tokens - context.num_prompt_tokens
    params = context.kv_transfer_params
    if isinstance(params, dict) and isinstance(hints := params.get("mrc"), dict):
        features |= {feature: hints[name] for name, feature in _HINTS.items() if isinstance(hints.get(name), bool)}
    return features


def _interface_faults(policy: Any, chunk: Any, context: Any) -> Iterator[str]:
    """Where vLLM's `CachePolicy`, `ChunkStatus` and `ReqContext` are not what `Hazard` was written for."""
    hooks = {name for name in vars(Hazard) if not name.startswith("_")}
    yield from (f"it needs the hook {name}" for name in sorted(policy.__abstractmethods__ - hooks))
    for name in ["__init__", *sorted(hooks)]:
        if not hasattr(policy, name):
            yield f"it lacks the hook {name}"
        elif (theirs := _parameters(getattr(policy, name))) != _parameters(getattr(Hazard, name)):
            yield f"its {name} takes ({', '.join(theirs[1:])})"
    listing = "get_prefix_keys" if hasattr(context, "get_prefix_keys") else "_offload_key_positions"
    of_context = f"req_id kv_transfer_params num_prompt_tokens num_tokens get_offload_key_position {listing}"
    for cls, names in ((chunk, "ref_cnt retained"), (context, of_context)):
        present = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
        yield from (f"its {cls.__name__} lacks {name}" for name in names.split() if name not in present)


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


@cache
def _policy_class() -> type:
    version, supported = import_module("vllm").__version__, f"vLLM {' and '.join(VLLM_VERSIONS)}"
    try:
        base = import_module("vllm.v1.kv_offload.cpu.policies.base")
        faults = list(_interface_faults(base.CachePolicy, base.ChunkStatus, base.ReqContext))
    except (ImportError, AttributeError) as error:
        faults = [str(error)]
    if faults:
        raise RuntimeError(
            f"mrc's hazard policy supports {supported}, and cannot run in {version}: {'; '.join(faults)}."
        )
    if ".".join(version.split(".")[:2]) not in VLLM_VERSIONS:
        _logger.warning(
            "mrc's hazard policy was tested with %s. The interface of %s looks the same.", supported, version
        )
    return type("HazardPolicy", (Hazard, base.CachePolicy), {"__module__": __name__})


def __getattr__(name: str) -> type:
    """`HazardPolicy` is made when vLLM asks for it, so that the rest loads without vLLM."""
    if name != "HazardPolicy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _policy_class()
