"""How each kind of trace presents a step to the replay loop.

`open` puts the step's keys in `cache.step_keys`, scores the lookup, and returns how many keys remain once the step is
cut to the cache's size. `visit` gives the row and the position of the key whose turn it is.
"""

from typing import NamedTuple

from mrc.jit import struct
from mrc.jit.arrays import Array, item_or
from mrc.jit.bits import as_int, load_early
from mrc.policies.cache import HIT_LENGTH, Cache
from mrc.policies.contract import Policy

_STEPS_AHEAD = 12


@struct
class Accesses(NamedTuple):
    """An object trace whose every access is a step."""

    keys: Array
    sizes: Array | None
    #: Filled in: whether each access hit.
    hits: Array

    def look_ahead(self, cache: Cache, policy: Policy, step: int) -> None:
        coming = as_int(self.keys[min(step + _STEPS_AHEAD, len(self.keys) - 1)])
        load_early(cache.presence, coming)
        policy.expect(cache, coming)

    def open(self, cache: Cache, step: int) -> int:
        cache.step_keys[0] = self.keys[step]
        self.hits[step] = cache.holds(self.keys[step])
        return 1

    def first_row(self, step: int) -> int:
        return step

    def visit(self, cache: Cache, step: int, turn: int, length: int) -> tuple[int, int]:
        return step, as_int(self.keys[step])

    def size(self, row: int) -> int:
        return as_int(item_or(self.sizes, row, 1))


@struct
class AccessGroups(NamedTuple):
    """An object trace with steps."""

    keys: Array
    sizes: Array | None
    hits: Array
    offsets: Array

    def look_ahead(self, cache: Cache, policy: Policy, step: int) -> None:
        pass

    def open(self, cache: Cache, step: int) -> int:
        length = needed = 0
        for row in range(self.offsets[step], self.offsets[step + 1]):
            key = self.keys[row]
            self.hits[row] = cache.holds(key)
            size = cache.size(key) if cache.holds(key) else self.size(row)
            # An object larger than the cache never enters it, so it takes no room from the rest.
            needed += size if size <= cache.capacity else 0
            if needed <= cache.capacity:
                cache.step_keys[length] = key
                length += 1
        return length

    def first_row(self, step: int) -> int:
        return as_int(self.offsets[step])

    def visit(self, cache: Cache, step: int, turn: int, length: int) -> tuple[int, int]:
        return self.first_row(step) + turn, cache.step_key(turn)

    def size(self, row: int) -> int:
        return as_int(item_or(self.sizes, row, 1))


@struct
class Requests(NamedTuple):
    """A prefix trace. A path is expanded into blocks only for the request being served."""

    span_offsets: Array
    span_first_keys: Array
    span_blocks: Array
    lookup_blocks: Array
    input_tokens: Array
    block_tokens: int
    #: Filled in: each request's tokens in leading resident blocks, and in resident blocks behind a gap.
    hits: Array
    stranded: Array

    def look_ahead(self, cache: Cache, policy: Policy, step: int) -> None:
        pass

    def open(self, cache: Cache, step: int) -> int:
        length = 0
        for span in range(self.span_offsets[step], self.span_offsets[step + 1]):
            first_key = self.span_first_keys[span]
            for index in range(self.span_blocks[span]):
                cache.step_keys[length + index] = first_key + index
            length += as_int(self.span_blocks[span])
        leading = stranded_tokens = 0
        while leading < self.lookup_blocks[step] and cache.holds(cache.step_key(leading)):
            leading += 1
        for depth in range(leading, self.lookup_blocks[step]):
            if cache.holds(cache.step_key(depth)):
                stranded_tokens += min(self.block_tokens, self.input_tokens[step] - depth * self.block_tokens)
        cache.state[HIT_LENGTH] = leading
        self.hits[step] = min(leading * self.block_tokens, self.input_tokens[step])
        self.stranded[step] = stranded_tokens
        return min(length, cache.capacity)

    def first_row(self, step: int) -> int:
        return step

    def visit(self, cache: Cache, step: int, turn: int, length: int) -> tuple[int, int]:
        return step, cache.step_key(length - 1 - turn)

    def size(self, row: int) -> int:
        return 1


Stream = Accesses | AccessGroups | Requests
