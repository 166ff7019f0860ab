import collections
import itertools

from tests.naive.policies.base import MASK, Sketch, Twin, mix


class Part(Twin):
    """Forwards to `inner`, except for the keys that it keeps in its own queues "held" and "doomed"."""

    def __init__(self, cache, capacity, inner, **parameters):
        self.inner = inner
        super().__init__(cache, capacity, **parameters)

    def preloaded(self, first_scored):
        return self.inner.preloaded(first_scored)

    def begin(self):
        self.inner.begin()

    def hit(self, key):
        if self.home(key) not in ("held", "doomed"):
            self.inner.hit(key)
        elif self.inner.admit(key):
            super().remove(key)
            self.inner.insert(key)

    def admit(self, key):
        return self.inner.admit(key)

    def evict(self, key):
        return self.inner.evict(key) if self.first("doomed") is None else self.take("doomed")

    def insert(self, key):
        self.inner.insert(key)

    def remove(self, key):
        if self.home(key) is None:
            self.inner.remove(key)
        super().remove(key)

    def surplus(self):
        return self.inner.surplus()

    def prefetch(self):
        return self.inner.prefetch()


class SecondSight(Part):
    def start(self, sightings=2, remember=4.0):
        self.sightings, self.memory, self.misses = sightings, Twin(self.cache, 0), {}
        self.limit = int(self.capacity * remember)

    def admit(self, key):
        if self.cache.is_prefetching or key in self.cache.resident:
            return self.inner.admit(key)
        self.misses[key] = 1 if self.memory.home(key) is None else self.misses[key] + 1
        self.memory.push(key)
        self.memory.trim(0, self.limit)
        return self.misses[key] >= self.sightings and self.inner.admit(key)


class TinyLfu(Part):
    def start(self, period=10):
        entries = max(1, self.capacity // self.cache.typical_size)
        self.sketch, self.period, self.uses = Sketch(entries, self.cache.seed), period * entries, 0

    def count(self, key):
        self.sketch.add(self.cache.known[key].identity)
        self.uses += 1
        if self.uses % self.period == 0:
            self.sketch.halve()

    def hit(self, key):
        self.count(key)
        super().hit(key)

    def admit(self, key):
        self.count(key)
        return self.inner.admit(key)

    def evict(self, key):
        victim = super().evict(key)
        if victim in (None, key) or self.cache.is_prefetching:
            return victim
        newcomer, incumbent = (self.sketch.estimate(self.cache.known[one].identity) for one in (key, victim))
        if newcomer > incumbent:
            return victim
        self.push(victim, "doomed")
        return key


class SizeLimit(Part):
    def start(self, max_bytes=2**20, max_tokens=32768):
        self.max_bytes, self.max_tokens = max_bytes, max_tokens

    def admit(self, key):
        end_tokens = (self.cache.known[key].depth + 1) * self.cache.block_tokens
        is_small = self.cache.row.get("size_bytes", 0) <= self.max_bytes and end_tokens <= self.max_tokens
        return is_small and self.inner.admit(key)


class Bypass(Part):
    def admit(self, key):
        return self.cache.row["class"] != "uncacheable" and self.inner.admit(key)


class Overruling(Part):
    def next_allowed(self, choose, newcomer=None):
        while (victim := choose()) not in (None, newcomer) and self.must_stay(victim):
            self.push(victim, "held")
        return victim

    def surplus(self):
        return self.next_allowed(self.inner.surplus)


class Retain(Overruling):
    def start(self, for_s=60):
        self.retain_us = for_s * 1e6

    def must_stay(self, key):
        return self.cache.now_us - self.cache.resident[key] < self.retain_us

    def begin(self):
        for key in self.cache.resident:
            if self.home(key) == "held" and not self.must_stay(key):
                self.push(key, "doomed")
        self.inner.begin()

    def evict(self, key):
        if self.cache.free(itertools.filterfalse(self.must_stay, self.cache.resident)) is not None:
            return self.next_allowed(lambda: Part.evict(self, key), key)
        return self.inner.evict(key) if self.first("held") is None else self.take("held")


class LeafFirst(Overruling):
    def start(self):
        self.members = set()

    def insert(self, key):
        self.members.add(key)
        self.inner.insert(key)

    def must_stay(self, key):
        return any(self.cache.known[other].parent == key for other in self.members)

    def leaves(self, key):
        parent = key and self.cache.known[key].parent
        was_member = key in self.members
        self.members.discard(key)
        if was_member and self.home(parent) == "held" and not self.must_stay(parent):
            self.push(parent, "doomed")
        return key

    def evict(self, key):
        return self.leaves(self.next_allowed(lambda: Part.evict(self, key), key))

    def surplus(self):
        return self.leaves(super().surplus())

    def remove(self, key):
        super().remove(self.leaves(key))


class WarmStart(Part):
    def start(self, fill=1.0, uses=2):
        self.limit, self.least_uses = int(self.capacity * fill), uses

    def preloaded(self, first_scored):
        uses = [use for step in self.cache.steps[:first_scored] for use in step.uses]
        counts, latest = collections.Counter(use.key for use in uses), {use.key: use for use in uses}
        ranked = sorted(latest.values(), key=lambda use: (-counts[use.key], use.identity))
        ranked = [use for use in ranked if counts[use.key] >= self.least_uses and use.size <= self.capacity]
        totals = itertools.accumulate(use.size for use in ranked)
        return [use for use, total in zip(ranked, totals, strict=True) if total <= self.limit][::-1]


class SequentialPrefetch(Part):
    def start(self, depth=4, window=32):
        self.depth, self.window, self.last_rows, self.wanted = depth, window, {}, []

    def notice(self, key):
        if key - 1 in self.last_rows and self.cache.row["index"] - self.last_rows[key - 1] <= self.window:
            self.wanted += range(key + self.depth, key, -1)
        self.last_rows[key] = self.cache.row["index"]

    def hit(self, key):
        self.notice(key)
        self.inner.hit(key)

    def admit(self, key):
        if not self.cache.is_prefetching:
            self.notice(key)
        return self.inner.admit(key)

    def prefetch(self):
        return self.wanted.pop() if self.wanted else self.inner.prefetch()


class HotZone(Part):
    def start(self, share=0.1, hits=2):
        self.limit, self.hits, self.counts = int(self.capacity * share), hits, {}

    def slot(self, key):
        hashed = mix((self.cache.known[key].identity ^ self.cache.seed << 40) & MASK)
        return hashed % max(1, self.limit // self.cache.typical_size)

    def hit(self, key):
        self.counts[key] += 1
        if self.home(key) == "zone":
            self.counts[key] = min(self.counts[key], 7)
            self.push(key, "zone")
            return
        if self.counts[key] >= self.hits:
            holder = next((other for other in self.queues["zone"] if self.slot(other) == self.slot(key)), None)
            if holder is not None and self.counts[holder] > 0:
                self.counts[holder] -= 1
                return super().hit(key)
            if holder is not None:
                self.push(holder, "doomed")
            if self.total("zone") + self.cache.size(key) <= self.limit:
                self.remove(key)
                self.push(key, "zone")
                self.counts[key] = 1
                return
        super().hit(key)

    def evict(self, key):
        victim = super().evict(key)
        return self.take("zone") if victim is None else victim

    def insert(self, key):
        self.counts[key] = 0
        self.inner.insert(key)
