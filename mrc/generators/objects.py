"""Accesses to objects: Zipf-popular keys, mixed with scans, loops and sequential runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError, unknown_name
from mrc.generators.dice import Dice, Ints, Zipf
from mrc.generators.keys import EXPONENT, SHARE, Number, Table, impossible, key, text
from mrc.generators.requests import Labels
from mrc.generators.spread import SIZES, Spread
from mrc.generators.workload import BATCH_ROWS, Batch, Setting, Workload
from mrc.trace import ObjectTrace

_CLASSES = ("kv", "weight", "expert", "other")
_KEYS_PER_WORKLOAD = 1 << 48
_SINGLE, _SCAN, _LOOP, _RUN = range(4)
_EPISODES_AT_ONCE = 1 << 14


def _object_class(value: object, where: str) -> str:
    if (name := text(value, where)) not in _CLASSES:
        raise MrcError(f"{where}: {unknown_name('class', name, _CLASSES)}")
    return name


@dataclass(frozen=True, kw_only=True)
class Pattern:
    share: float = key(SHARE, "share of all accesses")
    length: int = key(Number(1, 10**9, whole=True), "neighbouring keys that are read in a row")


@dataclass(frozen=True, kw_only=True)
class Objects(Workload):
    trace_type = ObjectTrace

    keys: int = key(Number(1, 10**8, whole=True), "keys that single accesses and runs draw from")
    zipf: float = key(EXPONENT, "Zipf exponent of their popularity", 1.0)
    size_bytes: Spread | None = key(SIZES, "size of an object, which stays the same; without it, none", None)
    scans: Pattern | None = key(Table(Pattern), "keys that are never read again", None)
    loops: Pattern | None = key(Table(Pattern), "the same keys in the same order each time", None)
    runs: Pattern | None = key(Table(Pattern), "a popular key and those that follow it", None)
    object_class: str = key(_object_class, "kv, weight, expert or other", "other", name="class")
    tenant: str | None = key(text, "the `tenant` of its accesses; without it, the workload's name", None)

    def check(self, where: str) -> None:
        left = 1.0
        for name in ("scans", "loops", "runs"):
            if pattern := getattr(self, name):
                if pattern.share > left + 1e-9:
                    rule = "small enough that scans, loops and runs sum to at most 1"
                    raise impossible(f"{where}.{name}.share", pattern.share, rule, round(left, 9))
                left -= pattern.share
        if self.runs and self.runs.length > self.keys:
            raise impossible(f"{where}.runs.length", self.runs.length, "at most keys", self.keys)

    def batches(self, setting: Setting) -> Iterator[Batch]:
        stream = _KeyStream(self, setting.dice.named("keys"))
        for starts in setting.clock(self.arrivals).starts(BATCH_ROWS):
            keys = stream.take(len(starts.time_s))
            columns = {"time_s": starts.time_s, "key": keys + setting.place * _KEYS_PER_WORKLOAD}
            if self.size_bytes:
                columns["size_bytes"] = self.size_bytes.draw_whole(setting.dice.numbered(keys), "size")
            columns["class"] = Labels.same(self.object_class, len(keys)).column()
            columns["tenant"] = Labels.same(self.tenant or self.name, len(keys)).column()
            yield Batch(pa.table(columns), starts.complete_s)


class _KeyStream:
    """An endless sequence of episodes, each some neighbouring keys in a row.

    The popular keys come first in the key space, then the loop's, then those of all scans.
    """

    def __init__(self, workload: Objects, dice: Dice) -> None:
        patterns = [each or Pattern(share=0, length=1) for each in (workload.scans, workload.loops, workload.runs)]
        patterns.insert(_SINGLE, Pattern(share=max(0, 1 - sum(each.share for each in patterns)), length=1))
        self._lengths = np.array([pattern.length for pattern in patterns])
        frequencies = np.cumsum([pattern.share / pattern.length for pattern in patterns])
        self._bounds = frequencies[:-1] / frequencies[-1]
        self._dice, self._keys = dice, workload.keys
        self._popularity = Zipf(workload.keys, workload.zipf)
        # A stride coprime to the number of keys scatters the ranks, so that neighbours are not alike in popularity.
        self._stride = max(1, round(workload.keys * (math.sqrt(5) - 1) / 2))
        while math.gcd(self._stride, workload.keys) > 1:
            self._stride += 1
        self._episodes = self._scans = 0
        self._first_keys = self._counts = np.empty(0, np.int64)

    def take(self, count: int) -> Ints:
        while self._counts.sum() < count:
            self._draw_episodes()
        before = np.cumsum(self._counts) - self._counts
        taken = np.clip(count - before, 0, self._counts)
        keys: Ints = np.repeat(self._first_keys - before, taken) + np.arange(count)
        is_left = taken < self._counts
        self._first_keys, self._counts = (self._first_keys + taken)[is_left], (self._counts - taken)[is_left]
        return keys

    def _draw_episodes(self) -> None:
        dice = self._dice.numbered(np.arange(self._episodes, self._episodes + _EPISODES_AT_ONCE))
        self._episodes += _EPISODES_AT_ONCE
        pattern = np.searchsorted(self._bounds, dice.uniform("pattern"))
        first_keys = self._popularity.ranks(dice.uniform("rank")) * self._stride % self._keys
        np.minimum(first_keys, self._keys - self._lengths[pattern], out=first_keys)
        first_keys[pattern == _LOOP] = self._keys
        scans = self._scans + np.arange(np.count_nonzero(pattern == _SCAN))
        first_keys[pattern == _SCAN] = self._keys + self._lengths[_LOOP] + scans * self._lengths[_SCAN]
        self._scans += len(scans)
        self._first_keys = np.concatenate([self._first_keys, first_keys])
        self._counts = np.concatenate([self._counts, self._lengths[pattern]])
