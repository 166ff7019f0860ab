"""What a policy's hooks can see. The replay loop keeps it up to date; hooks only read it."""

from typing import NamedTuple

from mrc.jit import helper, struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int

#: No key.
NONE = -1

# The cells of Cache.state.
USED, STEP, ROW, ROW_LAG, NOW_US, STEP_LENGTH, HIT_LENGTH, PIN_EPOCH, IS_PREFETCHING, STAGE, STATE_CELLS = range(11)
# The values of Cache.stage.
WHOLE, STARTS, GOES_ON, COMPLETES, IS_CUT_SHORT = range(5)
# The values of Cache.presence. A pending entry has its place, but is still being computed.
ABSENT, RESIDENT, PREFETCHED, PENDING = range(4)


@struct
class UnitSizes(NamedTuple):
    """Capacity counts entries."""

    unused: bool = False

    def of(self, key: int) -> int:
        return 1

    def store(self, key: int, size: int) -> None:
        pass


@struct
class ByteSizes(NamedTuple):
    sizes_bytes: Array

    def of(self, key: int) -> int:
        return as_int(self.sizes_bytes[key])

    def store(self, key: int, size: int) -> None:
        self.sizes_bytes[key] = size


@struct
class NoPins(NamedTuple):
    """A step of one key has nothing to protect."""

    unused: bool = False

    def holds(self, key: int) -> bool:
        return False

    def holders(self, key: int) -> int:
        return 0

    def add(self, key: int, count: int) -> None:
        pass


@struct
class Pins(NamedTuple):
    counts: Array

    def holds(self, key: int) -> bool:
        return bool(self.counts[key] != 0)

    def holders(self, key: int) -> int:
        return as_int(self.counts[key])

    def add(self, key: int, count: int) -> None:
        self.counts[key] = as_int(self.counts[key]) + count


Sizes = UnitSizes | ByteSizes


@struct
class Facts(NamedTuple):
    """What the trace says, per key or per row. An array of one element holds for all."""

    depths: Array
    parents: Array
    identities: Array
    conversations: Array
    classes: Array
    costs: Array
    cost_per_depth: float
    #: The keys from this one on hold checkpoints.
    first_checkpoint_key: int = 2**62


@helper
def fact(values: Array, index: int) -> int:
    """Element `index` of an array that may have one element for all."""
    return as_int(values[min(index, len(values) - 1)])


@struct
class Cache(NamedTuple):
    """One cache. Keys are numbers from 0 up to `Setup.key_count`; sizes are in the unit of the capacity."""

    capacity: int
    state: Array
    presence: Array
    step_keys: Array
    sizes: Sizes
    pins: Pins | NoPins
    facts: Facts

    def used(self) -> int:
        return as_int(self.state[USED])

    def holds(self, key: int) -> bool:
        return bool(self.presence[key] != ABSENT)

    def is_pinned(self, key: int) -> bool:
        """Whether the key is needed right now, and so may not be evicted."""
        return self.pins.holds(key)

    def pin_epoch(self) -> int:
        """A number that changes whenever a pin is released."""
        return as_int(self.state[PIN_EPOCH])

    def size(self, key: int) -> int:
        return self.sizes.of(key)

    def depth(self, key: int) -> int:
        """How many blocks come before this one in its prompt. 0 for objects."""
        return fact(self.facts.depths, key)

    def parent(self, key: int) -> int:
        """The block before this one, or NONE."""
        return fact(self.facts.parents, key)

    def is_checkpoint(self, key: int) -> bool:
        """Whether the key holds window KV or recurrent state. Its depth is that of its block, which is its parent."""
        return key >= self.facts.first_checkpoint_key

    def identity(self, key: int) -> int:
        """A number to hash. Unlike the key it does not depend on later rows, and neighbours differ by one."""
        return fact(self.facts.identities, key)

    def cost(self, key: int) -> float:
        """What a miss on the key being served costs: prefill relative to a first block, or the row's `cost`, or 1."""
        costs = self.facts.costs
        return float(costs[min(self.row(), len(costs) - 1)]) + self.facts.cost_per_depth * self.depth(key)

    def now_s(self) -> float:
        """Seconds since the trace began. Without times, a step takes a millisecond."""
        return self.now_us() / 1e6

    def now_us(self) -> int:
        return as_int(self.state[NOW_US])

    def step(self) -> int:
        """The number of steps served before this one."""
        return as_int(self.state[STEP])

    def row(self) -> int:
        """An index into `Setup.column` arrays: the row being served, or the last to use an entry that moves down."""
        return as_int(self.state[ROW])

    def accesses(self) -> int:
        """On an object trace, the number of rows served before this one. Unlike `row`, it never goes back."""
        return as_int(self.state[ROW] + self.state[ROW_LAG])

    def conversation(self) -> int:
        """The row's conversation, numbered from 0: as logged, or else inferred from shared prefixes."""
        return fact(self.facts.conversations, self.row())

    def row_class(self) -> int:
        """The row's class, as an index into `Setup.class_names`."""
        return fact(self.facts.classes, self.row())

    def step_length(self) -> int:
        return as_int(self.state[STEP_LENGTH])

    def step_key(self, position: int) -> int:
        """The keys of the step: blocks head first and then any checkpoints, or objects in row order."""
        return as_int(self.step_keys[position])

    def hit_length(self) -> int:
        """How many leading blocks of the request were hits."""
        return as_int(self.state[HIT_LENGTH])

    def stage(self) -> int:
        """WHOLE, unless the request runs in time.

        Then it STARTS, GOES_ON whenever it is preempted or resumes, and COMPLETES, or IS_CUT_SHORT without its reply.
        """
        return as_int(self.state[STAGE])

    def is_prefetching(self) -> bool:
        """Whether the key on offer was fetched ahead of any demand."""
        return bool(self.state[IS_PREFETCHING] != 0)
