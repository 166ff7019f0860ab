"""The hooks that make a policy.

A policy is a NamedTuple of arrays with a `create(setup, **parameters)` classmethod and these methods:

    insert(cache, key)       The key has entered the cache.
    evict(cache, key)        Room is needed for `key`. Forget an unpinned entry and return it. Return NONE if there is
                             none, or `key` to turn the newcomer away.
    remove(cache, key)       The entry has gone for another reason: it expired, or moved to another tier.

and, where it needs them, those of `_Optional`. One that keeps its keys in a field `entries` has those of `_OnEntries`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, TypeVar, get_args, overload

from msgspec import Meta

from mrc.errors import MrcError
from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.policies.cache import NONE, Cache
from mrc.policies.pools import HybridPool
from mrc.policies.structures.array_queue import ArrayQueue
from mrc.policies.structures.heap import Heap
from mrc.policies.structures.queues import Queue, Queues

Class = TypeVar("Class", bound=type)

# Types for the parameters of `create`. One whose name ends in _s or _bytes also takes 5m or 1MiB.
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
#: In keys. Every access may fetch that many, and each key that the trace uses brings that many more into being.
Distance = Annotated[int, Meta(ge=1, le=2**16)]
Bytes = Annotated[int, Meta(ge=1, le=2**61)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]


class Policy(Protocol):
    def begin(self, cache: Cache) -> None: ...
    def hit(self, cache: Cache, key: int) -> None: ...
    def admit(self, cache: Cache, key: int) -> bool: ...
    def evict(self, cache: Cache, key: int) -> int: ...
    def insert(self, cache: Cache, key: int) -> None: ...
    def remove(self, cache: Cache, key: int) -> None: ...
    def surplus(self, cache: Cache) -> int: ...
    def prefetch(self, cache: Cache) -> int: ...
    def expect(self, cache: Cache, key: int) -> None: ...


class _Optional:
    def begin(self, cache: Cache) -> None:
        """A step has been looked up and pinned, and its keys are about to be served."""

    def hit(self, cache: Cache, key: int) -> None:
        """A resident key was used."""

    def admit(self, cache: Cache, key: int) -> bool:
        """A key is absent. Say whether to make room for it."""
        return True

    def surplus(self, cache: Cache) -> int:
        """Forget and return an entry to drop although there is room, or NONE. Asked after `begin` and each miss."""
        return NONE

    def prefetch(self, cache: Cache) -> int:
        """Return a key to fetch ahead of demand, or NONE. Asked after each step, until it says NONE."""
        return NONE

    def expect(self, cache: Cache, key: int) -> None:
        """For speed alone: the key comes soon, so the processor may load its state. Nothing may change."""


class _OnEntries:
    """The hooks that a policy leaves to its `entries`."""

    entries: Queue | Queues | Heap | ArrayQueue

    def evict(self, cache: Cache, key: int) -> int:
        return self.entries.pop(cache)

    def remove(self, cache: Cache, key: int) -> None:
        self.entries.remove(key)

    def expect(self, cache: Cache, key: int) -> None:
        self.entries.expect(key)


class _Forwarded:
    """The hooks that a part leaves to the policy it wraps."""

    inner: Policy

    def begin(self, cache: Cache) -> None:
        self.inner.begin(cache)

    def hit(self, cache: Cache, key: int) -> None:
        self.inner.hit(cache, key)

    def admit(self, cache: Cache, key: int) -> bool:
        return self.inner.admit(cache, key)

    def evict(self, cache: Cache, key: int) -> int:
        return self.inner.evict(cache, key)

    def insert(self, cache: Cache, key: int) -> None:
        self.inner.insert(cache, key)

    def remove(self, cache: Cache, key: int) -> None:
        self.inner.remove(cache, key)

    def surplus(self, cache: Cache) -> int:
        return self.inner.surplus(cache)

    def prefetch(self, cache: Cache) -> int:
        return self.inner.prefetch(cache)

    def expect(self, cache: Cache, key: int) -> None:
        self.inner.expect(cache, key)


@dataclass(frozen=True)
class Traits:
    """What a policy needs and does, as the keyword arguments of `@policy`."""

    #: The kinds of trace that it runs on.
    kinds: tuple[str, ...] = ("prefix", "object")
    #: It needs real times, not just the order of steps.
    needs_times: bool = False
    #: It reads the future.
    offline: bool = False
    #: It follows an engine: the last prompt token is always computed, and a request must fit in the cache.
    engine: bool = False
    #: It evicts by an engine's rules, which no part may overrule. One that is an `engine` need not say so.
    is_final: bool = False
    #: In time it is shown a whole request again when that ends, and `cache.stage()` tells the two apart.
    sees_ends: bool = False
    #: For a model that needs checkpoints, `pool(workload, **parameters)` is replayed in place of the hooks.
    pool: Callable[..., HybridPool] | None = None
    #: A part that overrules its policy's choice of victim, which an engine does not allow.
    overrules: bool = False
    #: It fetches keys that were used before ahead of demand. One with a `reach` need not say so.
    prefetches: bool = False
    #: It needs keys up to `reach(**parameters)` away from each accessed one to exist.
    reach: Callable[..., int] | None = None
    #: A part that keeps `reserve(**parameters)` of the capacity from the policy inside it.
    reserve: Callable[..., float] | None = None
    #: A part that replaces the warm-up by loading the keys and sizes `preload(setup, **parameters)`.
    preload: Callable[..., tuple[Array, Array]] | None = None


@overload
def policy(cls: Class, /) -> Class: ...
@overload
def policy(**traits: Any) -> Callable[[Class], Class]: ...
def policy(cls: Any = None, /, **traits: Any) -> Any:
    """Declare a NamedTuple a policy. One with an `inner` field is a part, and forwards the hooks that it lacks."""
    if cls is None:
        return lambda cls: policy(cls, **traits)
    if not hasattr(cls, "_fields"):
        raise MrcError(f"the policy {cls.__name__} must derive from typing.NamedTuple.")
    defaults = dict(vars(_Optional))
    if "inner" in cls._fields:
        defaults |= vars(_Forwarded)
    elif _has_entries(cls):
        defaults |= vars(_OnEntries)
    for name, default in defaults.items():
        if inspect.isfunction(default) and not hasattr(cls, name):
            setattr(cls, name, default)
    for name in ("create", *(name for name in vars(_Forwarded) if not name.startswith("_"))):
        if not callable(getattr(cls, name, None)):
            raise MrcError(f"the policy {cls.__name__} needs a method called {name!r}.")
        wanted = list(inspect.signature(getattr(_Forwarded, name, cls.create)).parameters)
        if len(inspect.signature(getattr(cls, name)).parameters) != len(wanted):
            raise MrcError(f"{cls.__name__}.{name} must take ({', '.join(wanted)}).")
    cls.traits = Traits(**traits)
    return struct(cls)


def _has_entries(cls: Any) -> bool:
    """Under `from __future__ import annotations`, a field's type is only a name."""
    given, kinds = cls.__annotations__.get("entries"), get_args(_OnEntries.__annotations__["entries"])
    return given in kinds or getattr(given, "__forward_arg__", None) in [kind.__name__ for kind in kinds]
