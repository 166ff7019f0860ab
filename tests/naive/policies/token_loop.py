"""Twins of the policies for experts and decode-time KV. A row may say its `round`, `layer`, `head` and `position`."""

import collections
import math

from tests.naive.policies.base import Twin
from tests.naive.policies.parts import Overruling, Part


class Places:
    def __init__(self, cache, capacity):
        self.cache, self.period, self.first_rows = cache, max(1, capacity // cache.typical_size // 8), {}
        for use in (use for step in cache.steps for use in step.uses):
            self.first_rows.setdefault(use.key, use.row)
        self.layers = sorted({row.get("layer", 0) for row in self.first_rows.values()})

    def nearest(self, key):
        return key if key in self.first_rows else min(self.first_rows, key=lambda used: (abs(used - key), used))

    def of(self, key, *names):
        return tuple(self.first_rows[self.nearest(key)].get(name, 0) for name in names)

    def layer(self, key):
        return self.layers.index(*self.of(key, "layer"))

    def position(self, key):
        used = self.nearest(key)
        return self.first_rows[used].get("position", used) + key - used

    def round(self):
        return self.cache.row.get("round", self.cache.row["index"] // self.period)

    def is_decode(self):
        return self.cache.row.get("phase") != "prefill"


class Fading(Twin):
    def prepare(self, fading, divides, wait):
        self.fading, self.divides, self.wait, self.places = fading, divides, wait, Places(self.cache, self.capacity)
        self.sums, self.used, self.last_use, self.clocks = (collections.Counter() for _ in range(4))
        self.gains = []

    def use(self, key):
        now = self.clocks[self.places.layer(key)] = self.places.round()
        self.gains.append(self.gain())
        self.sums[key] = self.sums[key] * math.exp(-self.fading * (now - self.used[key])) + self.gain()
        self.used[key] = now
        self.stamp(key)

    def stamp(self, key):
        self.last_use[key] = max(self.last_use.values(), default=0) + 1

    def age(self, key):
        return self.clocks[self.places.layer(key)] - self.used[key]

    def credit(self, key):
        gained = 0.0
        for gain in self.gains:
            gained += gain
        return max(self.sums[key] * math.exp(-self.fading * self.age(key)), 0.5 * gained / max(len(self.gains), 1))

    def rank(self, key, total, age):
        layer = self.places.layer(key)
        rank = math.log(max(total, 1e-300)) - self.fading * age
        rank -= self.divides * math.log((age + 1.0) * max(self.cache.size(key), 1))
        return rank - self.wait * (self.clocks[layer] + layer / len(self.places.layers))

    def standing(self, key):
        return self.rank(key, self.sums[key], self.age(key)), -self.last_use[key]

    def hit(self, key):
        self.use(key)

    def admit(self, key):
        if not self.cache.is_prefetching:
            self.use(key)
        return True

    def evict(self, key):
        victim = self.cache.free(sorted(self.queues[0], key=self.standing))
        if victim is None:
            return None
        if self.cache.is_prefetching and self.rank(key, self.credit(key), 0) < self.standing(victim)[0]:
            return key
        self.remove(victim)
        return victim

    def insert(self, key):
        if self.cache.is_prefetching:
            self.sums[key], self.used[key] = self.credit(key), self.clocks[self.places.layer(key)]
            self.stamp(key)
        self.push(key)


class Lfru(Fading):
    def start(self, half_life=24, wait=1.0):
        self.prepare(math.log(2) / half_life, 1.0, wait)

    def gain(self):
        return 1.0


class Ema(Fading):
    def start(self, alpha=0.2, attention=False):
        self.alpha, self.attention = alpha, attention
        self.prepare(-math.log1p(-alpha), 0.0, 0.0)

    def gain(self):
        return self.alpha * (self.cache.row["score"] if self.attention else 1.0)


class LeastStale(Twin):
    def start(self):
        self.places, self.clocks, self.used = Places(self.cache, self.capacity), collections.Counter(), {}

    def hit(self, key):
        self.admit(key)
        self.insert(key)

    def admit(self, key):
        if not self.cache.is_prefetching:
            self.clocks[self.places.layer(key)] = self.places.round()
        return True

    def insert(self, key):
        self.used[key] = self.clocks[self.places.layer(key)]
        self.push(key)

    def evict(self, key):
        def freshness(own):
            layer = self.places.layer(own)
            return self.used[own] - self.clocks[layer], -self.clocks[layer], -layer

        victim = self.cache.free(sorted(self.queues[0], key=freshness))
        self.remove(victim)
        return victim


class LayerBudget(Part):
    columns, default_window = ("layer",), 0

    def start(self, window=None):
        self.window = self.default_window if window is None else window
        self.places, self.weights, self.read, self.current = Places(self.cache, self.capacity), {}, set(), 0
        self.members, self.floors, self.amounts = set(), collections.Counter(), collections.Counter()

    def group(self, key):
        return self.places.of(key, *self.columns)

    def notice(self, key):
        mean = sum(self.weights.values()) // max(1, len(self.weights))
        self.weights.setdefault(self.group(key), max(1, mean))
        if self.window and self.places.round() // self.window > self.current:
            distinct = collections.Counter(map(self.group, self.read))
            self.weights = {group: max(1, distinct[group]) for group in self.weights}
            self.floors = collections.Counter({group: own // self.window for group, own in self.amounts.items()})
            self.read, self.current = set(), self.places.round() // self.window
            self.amounts.clear()
        self.amounts[self.group(key)] += self.cache.size(key)
        self.read.add(key)

    def is_over(self, group, newcomer):
        used = self.cache.total(key for key in [*self.members, newcomer] if self.group(key) == group)
        room = self.cache.capacity - self.cache.total(self.cache.resident.keys() - self.members)
        floor = self.floors[group] * min(1, room / max(self.floors.total(), 1))
        spare = max(0, room - self.floors.total())
        return used > floor + spare * self.weights.get(group, 0) / max(sum(self.weights.values()), 1)

    def insert(self, key):
        self.members.add(key)
        self.inner.insert(key)

    def remove(self, key):
        self.members.remove(key)
        super().remove(key)

    def surplus(self):
        self.members.discard(victim := self.inner.surplus())
        return victim

    def evict(self, key):
        self.members.discard(victim := self.choose(key))
        return victim

    def hit(self, key):
        self.notice(key)
        super().hit(key)

    def admit(self, key):
        if not self.cache.is_prefetching:
            self.notice(key)
        return self.inner.admit(key)

    def choose(self, key):
        held = sorted(self.queues["held"], key=lambda own: (self.group(own) != self.group(key), self.group(own)))
        if (victim := self.cache.free(own for own in held if self.is_over(self.group(own), key))) is not None:
            Twin.remove(self, victim)
            return victim
        while (victim := self.inner.evict(key)) not in (None, key):
            if self.is_over(self.group(victim), key):
                return victim
            self.push(victim, "held")
        return key


class HeadBudget(LayerBudget):
    columns, default_window = ("layer", "head"), 16


class Keeping(Overruling):
    def evict(self, key):
        if self.first("doomed") is not None:
            return self.take("doomed")
        victim = self.next_allowed(lambda: self.inner.evict(key), key)
        return self.take("held") if victim is None and not self.cache.is_prefetching else victim


class Anchors(Keeping):
    def start(self, blocks=1):
        self.blocks, self.places = blocks, Places(self.cache, self.capacity)

    def must_stay(self, key):
        return 0 <= self.places.position(key) < self.blocks


class HotExperts(Keeping):
    def start(self, share=0.5):
        self.limit, self.uses, self.hot = int(self.capacity * share), collections.Counter(), []

    def must_stay(self, key):
        return key in self.hot

    def unpin(self, key):
        self.hot = [own for own in self.hot if own != key]

    def consider(self, key):
        self.unpin(key)
        while self.cache.total([*self.hot, key]) > self.limit:
            coldest = min(self.hot, key=self.uses.get, default=None)
            if coldest is None or self.uses[coldest] >= self.uses[key]:
                return
            self.unpin(coldest)
            if self.home(coldest) == "held":
                self.push(coldest, "doomed")
        self.hot.append(key)

    def hit(self, key):
        self.uses[key] += 1
        super().hit(key)
        self.consider(key)

    def admit(self, key):
        self.uses[key] += not self.cache.is_prefetching
        return self.inner.admit(key)

    def evict(self, key):
        victim = super().evict(key)
        self.unpin(victim)
        return victim

    def insert(self, key):
        self.inner.insert(key)
        self.consider(key)

    def remove(self, key):
        super().remove(key)
        self.unpin(key)


class NextLayer(Part):
    def start(self, confidence=0.5):
        self.confidence, self.places = confidence, Places(self.cache, self.capacity)
        #: Per layer: the next one, and the pairs of steps seen since it became that.
        self.history, self.chosen, self.wanted = {}, [], []

    def begin(self):
        keys = [use.key for use in self.cache.uses] if self.places.is_decode() else []
        keys = [key for key in keys if self.places.layer(key) == self.places.layer(keys[0])]
        if keys and self.chosen:
            before, layer = self.places.layer(self.chosen[0]), self.places.layer(keys[0])
            if self.history.get(before, (None,))[0] != layer:
                self.history[before] = layer, []
            self.history[before][1].append((self.chosen, keys))
        self.chosen, self.wanted = keys, []
        pairs = self.history.get(self.places.layer(keys[0]), (None, []))[1] if keys else []
        after = [[later for earlier, later in pairs if own in earlier] for own in keys]
        for key in self.places.first_rows:
            total = 0.0
            for steps in after:
                total += sum(key in later for later in steps) / (len(steps) + 1)
            if total > 0 and total >= self.confidence * len(keys):
                self.wanted.append(key)
        self.inner.begin()

    def prefetch(self):
        return self.wanted.pop(0) if self.wanted else self.inner.prefetch()


class RopePrefetch(Part):
    def start(self, radius=1):
        self.radius, self.places, self.newest = radius, Places(self.cache, self.capacity), collections.Counter()

    def exists(self, key, offset):
        position = self.places.position(key) + offset
        return "position" not in self.cache.row or 0 <= position <= self.newest[self.places.of(key, "tenant")]

    def begin(self):
        keys = [use.key for use in self.cache.uses]
        for key in keys:
            user = self.places.of(key, "tenant")
            self.newest[user] = max(self.newest[user], self.places.position(key))
        offsets = [sign * distance for distance in range(1, self.radius + 1) for sign in (1, -1)]
        self.wanted = [key + offset for key in keys for offset in offsets if self.exists(key, offset)]
        self.wanted *= self.places.is_decode()
        self.inner.begin()

    def prefetch(self):
        return self.wanted.pop(0) if self.wanted else self.inner.prefetch()
