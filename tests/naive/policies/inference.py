import collections
import math

from tests.naive.policies.base import Scored, Twin


class LengthAware(Scored):
    def start(self, weight=0.25, scale_tokens=4096):
        self.weight, self.scale_blocks, self.written = weight, scale_tokens / self.cache.block_tokens, 0
        self.date = 0

    def begin(self):
        doublings = math.log2(1 + len(self.cache.uses) / self.scale_blocks)
        self.date = self.written + math.floor(self.weight * self.capacity * doublings)

    def hit(self, key):
        self.put(key, max(self.scores[key], self.date))

    def insert(self, key):
        self.written += 1
        self.put(key, self.date)


def mean_cost(cache, key):
    return cache.cost(cache.uses[len(cache.uses) // 2].key if cache.is_prefix and cache.uses else key)


class CostAware(Scored):
    def start(self, holes=False):
        self.holes, self.inflation, self.base = holes, 0.0, 0.0

    def begin(self):
        self.base = self.inflation

    def priority(self, key):
        return self.base + (self.cache.cost(key) if self.holes else mean_cost(self.cache, key)) / max(
            self.cache.size(key), 1
        )

    def hit(self, key):
        self.put(key, max(self.scores[key], self.priority(key)))

    def insert(self, key):
        self.put(key, self.priority(key))

    def evict(self, key):
        victim = super().evict(key)
        self.inflation = max(self.inflation, self.scores.get(victim, 0))
        return victim


class TailLru(Twin):
    def start(self, target_tokens=8192, next_tokens=1024):
        self.target_tokens, self.next_tokens = target_tokens, next_tokens

    def insert(self, key):
        must_cache_tokens = self.cache.step.stored_tokens + self.next_tokens - self.target_tokens
        is_needed = self.cache.known[key].depth * self.cache.block_tokens < must_cache_tokens
        self.push(key, "needed" if is_needed or self.home(key) == "needed" else "spare")

    hit = insert

    def evict(self, key):
        return self.take("spare", "needed")


class WorkloadAware(Twin):
    def start(self, horizon_s=120):
        self.horizon_s, self.last, self.uses, self.ages_s = horizon_s, {}, collections.Counter(), {}
        self.classes = list(dict.fromkeys(step.row["class"] for step in self.cache.steps))

    def insert(self, key):
        now_s = self.cache.now_us / 1e6
        if key in self.last:
            self.ages_s.setdefault(self.last[key][0], []).append(now_s - self.last[key][1])
        kind = self.classes.index(self.cache.row["class"]), min(self.cache.row["turn"], 5)
        self.uses[kind] += 1
        self.last[key] = kind, now_s
        self.push(key, kind)

    hit = insert

    def rank(self, key):
        kind, used_s = self.last[key]
        ages_s, age_s = [*self.ages_s.get(kind, []), self.horizon_s], self.cache.now_us / 1e6 - used_s
        mean_s = sum(ages_s) / len(ages_s) + 1e-6
        soon = math.exp(-age_s / mean_s) - math.exp(-(age_s + self.horizon_s) / mean_s)
        return len(ages_s) / (self.uses[kind] + 1) * soon, used_s, kind

    def evict(self, key):
        victim = min(filter(None, map(self.first, list(self.queues))), key=self.rank, default=None)
        self.remove(victim)
        return victim


class Segmented(Twin):
    def start(self, hot=0.2, middle=0.3, residency_s=120):
        self.hot_limit, self.middle_limit = int(self.capacity * hot), int(self.capacity * middle)
        self.residency_us = residency_s * 1e6

    def begin(self):
        self.spill(2, self.hot_limit, 1)
        while self.total(1) > self.middle_limit:
            if self.cache.now_us - self.cache.resident[self.queues[1][0]] < self.residency_us:
                break
            self.push(self.queues[1][0], 0)

    def hit(self, key):
        self.push(key, min(self.home(key) + 1, 2))

    def insert(self, key):
        self.push(key, min(self.cache.row["turn"], 1))

    def evict(self, key):
        return self.take(0, 1, 2)


class ExtentLru(Twin):
    def start(self, recency=0.05, extent=16, fetch=False):
        self.recent_limit, self.extent, self.fetch = int(self.capacity * recency), extent, fetch
        self.by_recency, self.leaving, self.wanted = [], [], []

    def renew(self, key):
        extent = self.cache.known[key].identity // self.extent
        self.by_recency = [other for other in self.by_recency if other != extent] + [extent]
        return extent

    def hit(self, key):
        if self.home(key) == "recent":
            self.push(key, "recent")
        self.renew(key)

    def insert(self, key):
        extent = self.renew(key)
        self.push(key, extent if self.cache.is_prefetching else "recent")
        while self.total("recent") > self.recent_limit:
            self.push(self.queues["recent"][0], self.renew(self.queues["recent"][0]))
        if self.fetch and not self.cache.is_prefetching:
            self.wanted += [other for other in range(extent * self.extent, (extent + 1) * self.extent) if other != key]

    def evict(self, key):
        if not self.leaving and self.first(*self.by_recency) is not None:
            extent = self.home(self.first(*self.by_recency))
            self.leaving = list(iter(lambda: self.take(extent), None))
        return self.leaving.pop() if self.leaving else self.take("recent")

    def surplus(self):
        return self.leaving.pop() if self.leaving else None

    def prefetch(self):
        return self.wanted.pop() if self.wanted else None


class Residency(Twin):
    def start(self, shared=0.3, critical=0.6):
        self.limits, self.users = {4: int(self.capacity * shared), 3: int(self.capacity * critical)}, {}

    def insert(self, key):
        self.users.setdefault(key, set()).add(self.cache.row["conversation"])
        given = {"disposable": 0, "batch": 1, "interactive": 3, "shared": 4}.get(self.cache.row["class"], 2)
        self.push(key, max(4 if len(self.users[key]) >= 3 else given, self.home(key) or 0))
        for name, limit in self.limits.items():
            self.spill(name, limit, 2)

    hit = insert

    def evict(self, key):
        return self.take(*range(5))


class Regret(Scored):
    def start(self, rate=1.0):
        self.rate, self.shares = rate, {"recency": 1.0, "admit": 1.0}
        self.credits, self.chosen = dict.fromkeys(self.shares, 0.0), dict.fromkeys(self.shares, True)

    def begin(self):
        for name, share in self.shares.items():
            self.chosen[name] = self.credits[name] + share >= 1
            self.credits[name] = self.credits[name] + share - self.chosen[name]

    def hit(self, key):
        self.put(key, self.scores[key] + 1)

    def insert(self, key):
        self.put(key, 1)

    def remember(self, key, rule):
        self.push(key, rule)
        self.trim(rule, self.capacity)

    def admit(self, key):
        cache, rule = self.cache, self.home(key)
        if rule is None:
            has_room = cache.total(cache.resident) + cache.size(key) <= cache.capacity
            if self.chosen["admit"] or has_room or cache.is_prefetching:
                return True
            self.remember(key, "turned away")
            return False
        self.remove(key)
        admit, recency = self.shares["admit"], self.shares["recency"]
        moves = {
            "turned away": {"admit": admit},
            "frequency": {"admit": -(1 - admit + 1 / 32), "recency": recency},
            "recency": {"admit": -(1 - admit + 1 / 32), "recency": recency - 1 - 1 / 32},
        }
        for name, move in moves[rule].items():
            self.shares[name] = min(
                max(self.shares[name] + self.rate / self.capacity * cache.size(key) * move, 1 / 32), 1
            )
        return True

    def evict(self, key):
        victim = self.first(0) if self.chosen["recency"] else self.lowest()
        if victim is not None:
            self.remember(victim, "recency" if self.chosen["recency"] else "frequency")
        return victim
