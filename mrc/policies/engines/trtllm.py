from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta

from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies import NONE, Amount, Cache, Heap, Queues, Setup, policy

_DEFAULT, _HIGHEST = 35, 100
_UNSET = -1
Priority = Annotated[int, Meta(ge=0, le=_HIGHEST)]


@policy(kinds=("prefix",))
class TensorRtLlm(NamedTuple):
    """TensorRT-LLM's priority retention: evict the leaf of lowest priority, then the least recently used.

    Source: docs/source/features/kvcache.md. A request's `priority` column (0 to 100) applies to its prompt, `head` to
    the first `head_tokens` of every prompt and `reply` to replies; what is given none keeps the one it has, at first
    35. With `duration_s`, a block returns to 35 that long after it came in. Lookups follow mrc's own rules: partial
    reuse and the host pool are not modelled.
    """

    leaves: Heap
    #: Blocks whose priority can still change, by arrival. All of them, if priorities never lapse.
    young: Queues
    children: Array
    priorities: Array
    last_use: Array
    arrival_us: Array
    clock: Array
    row_priorities: Array
    prompt_blocks: Array
    head_blocks: int
    head: int
    reply: int
    duration_us: int

    @classmethod
    def create(
        cls,
        setup: Setup,
        head_tokens: Amount = 0,
        head: Priority = _HIGHEST,
        reply: Priority = _DEFAULT,
        duration_s: Amount = 0,
    ) -> Self:
        logged = setup.column("priority", missing=_UNSET)
        if logged.min() < _UNSET or logged.max() > _HIGHEST:
            raise MrcError(f"the trace has priorities outside 0 to {_HIGHEST}")
        if duration_s and setup.workload.time_us is None:
            raise MrcError("duration_s needs times, and the trace has none. Give --rate")
        per_block = setup.per_key(np.int32), setup.per_key(np.uint8), setup.per_key(), setup.per_key()
        per_row = logged, setup.requests.steps.lookup_blocks
        settings = int(head_tokens) // setup.block_tokens, head, reply, round(duration_s * 1e6) or 2**62
        return cls(setup.heap(), setup.queues(1), *per_block, np.zeros(1, np.int64), *per_row, *settings)

    def begin(self, cache: Cache) -> None:
        while True:
            key = self.young.oldest(0)
            if key == NONE or cache.now_us() - self.arrival_us[key] < self.duration_us:
                break
            self.young.remove(key)
            self.priorities[key] = _DEFAULT
            self._rank(key)

    def hit(self, cache: Cache, key: int) -> None:
        given = self.row_priorities[cache.row()]
        if cache.depth(key) >= self.prompt_blocks[cache.row()]:
            given = self.reply
        elif cache.depth(key) < self.head_blocks:
            given = self.head
        if given != _UNSET and self.young.home(key) != NONE:
            self.priorities[key] = given
        self.clock[0] += 1
        self.last_use[key] = self.clock[0]
        self._rank(key)

    def evict(self, cache: Cache, key: int) -> int:
        victim = self.leaves.victim(cache)
        if victim != NONE:
            self.remove(cache, victim)
        return victim

    def insert(self, cache: Cache, key: int) -> None:
        self.young.push(cache, key, 0)
        self.arrival_us[key] = cache.now_us()
        self.priorities[key] = _DEFAULT
        self.hit(cache, key)
        if cache.parent(key) != NONE:
            self.children[cache.parent(key)] += 1
            self.leaves.remove(cache.parent(key))

    def remove(self, cache: Cache, key: int) -> None:
        self.leaves.remove(key)
        self.young.remove(key)
        self.last_use[key] = 0
        if cache.parent(key) != NONE:
            self.children[cache.parent(key)] -= 1
            self._rank(cache.parent(key))

    def _rank(self, key: int) -> None:
        if self.children[key] == 0 and self.last_use[key] != 0:
            self.leaves.put_ranked(key, float(self.priorities[key]), self.last_use[key])
