import math

from tests.naive.policies.base import Scored, Sketch, Twin, mix


class Lru(Twin):
    def hit(self, key):
        self.push(key)


class Random(Twin):
    """The draws index a list, so the twin has to order it as the policy does."""

    def start(self):
        self.members, self.draws, self.parked = [], self.cache.seed << 40, 0

    def begin(self):
        self.parked = 0

    def evict(self, key):
        members = self.members
        while self.parked < len(members):
            self.draws += 1
            place = self.parked + (mix(self.draws) >> 33) * (len(members) - self.parked) // 2**31
            drawn = members[place]
            if drawn not in self.cache.pinned:
                members[place] = members[-1]
                members.pop()
                return drawn
            members[place], members[self.parked] = members[self.parked], drawn
            self.parked += 1
        return None

    def insert(self, key):
        self.members.append(key)

    def remove(self, key):
        self.members[self.members.index(key)] = self.members[-1]
        self.members.pop()
        self.parked = 0


class Clock(Twin):
    def start(self):
        self.used = set()

    def hit(self, key):
        self.used.add(key)

    def insert(self, key):
        self.used.discard(key)
        self.push(key)

    def evict(self, key):
        while self.first(0) in self.used:
            self.insert(self.first(0))
        return self.take(0)


class Sieve(Clock):
    hand = None

    def evict(self, key):
        queue = self.queues[0]
        start = 0 if self.hand is None else queue.index(self.hand)
        for candidate in queue[start:] + queue + queue:
            if candidate not in self.cache.pinned:
                if candidate not in self.used:
                    self.hand = candidate
                    self.remove(candidate)
                    return candidate
                self.used.discard(candidate)
        return None

    def remove(self, key):
        if key == self.hand:
            self.hand = [*self.queues[0], None][self.queues[0].index(key) + 1]
        super().remove(key)


class Lfu(Scored):
    def hit(self, key):
        self.put(key, self.scores[key] + 1)

    def insert(self, key):
        self.put(key, 1)


class Slru(Twin):
    def start(self, segments=4):
        self.names, self.limit = range(segments), self.capacity // segments

    def hit(self, key):
        target = min(self.home(key) + 1, self.names[-1])
        self.push(key, target)
        for name in range(target, 0, -1):
            self.spill(name, self.limit, name - 1)

    def evict(self, key):
        return self.take(*self.names)

    def insert(self, key):
        self.push(key, next((name for name in self.names if self.total(name) + self.cache.size(key) <= self.limit), 0))


class TwoQueue(Twin):
    def start(self, entry=0.25, ghost=0.5):
        self.entry_limit, self.ghost_limit = int(self.capacity * entry), int(self.capacity * ghost)

    def hit(self, key):
        if self.home(key) == "main":
            self.push(key, "main")

    def admit(self, key):
        self.target = "main" if self.home(key) == "ghost" else "entry"
        self.remove(key)
        return True

    def evict(self, key):
        victim = self.first("entry", "main") if self.total("entry") > self.entry_limit else self.first("main", "entry")
        if self.home(victim) == "entry":
            self.push(victim, "ghost")
            self.trim("ghost", self.ghost_limit)
        else:
            self.remove(victim)
        return victim

    def insert(self, key):
        self.push(key, self.target)

    def surplus(self):
        return self.take("main") if self.total("main") > self.capacity - self.entry_limit else None


class Arc(Twin):
    target = 0.0

    def hit(self, key):
        self.push(key, "t2")

    def admit(self, key):
        self.found, size = self.home(key), self.cache.size(key)
        if self.found == "b1":
            self.target = min(self.target + max(self.total("b2") / max(self.total("b1"), 1), 1) * size, self.capacity)
        if self.found == "b2":
            self.target = max(self.target - max(self.total("b1") / max(self.total("b2"), 1), 1) * size, 0)
        self.remove(key)
        return True

    def evict(self, key):
        size = self.cache.size(key)
        if self.found is None and self.total("t1", "b1") + size > self.capacity:
            if not self.total("b1"):
                return self.take("t1", "t2")
            self.trim("b1", self.capacity - self.total("t1") - size)
        elif self.found is None:
            self.trim("b2", 2 * self.capacity - self.total("t1", "t2", "b1") - size)
        is_over = self.total("t1") > self.target or (self.total("t1") == self.target and self.found == "b2")
        victim = self.first("t1", "t2") if is_over else self.first("t2", "t1")
        if victim is not None:
            self.push(victim, self.home(victim).replace("t", "b"))
        return victim

    def insert(self, key):
        self.push(key, "t1" if self.found is None else "t2")


class Lirs(Twin):
    def start(self, trial=0.01, ghost=1.0):
        self.lir_limit = self.capacity - max(1, int(self.capacity * trial))
        self.ghost_limit, self.by_recency = int(self.capacity * ghost), []

    def stack(self):
        """The paper's stack, pruned to its oldest LIR entry, which is left out."""
        bottom = next((place for place, key in enumerate(self.by_recency) if self.home(key) == "lir"), math.inf)
        return [key for place, key in enumerate(self.by_recency) if place > bottom]

    def place(self, key, is_lir):
        self.by_recency = [other for other in self.by_recency if other != key] + [key]
        self.push(key, "lir" if is_lir else "hir")
        self.spill("lir", self.lir_limit, "hir")

    def hit(self, key):
        self.place(key, self.home(key) == "lir" or key in self.stack())

    def evict(self, key):
        victim = self.take("hir", "lir")
        if victim in self.stack():
            self.push(victim, "ghost")
            self.trim("ghost", self.ghost_limit)
        return victim

    def insert(self, key):
        has_room = self.total("lir") + self.cache.size(key) <= self.lir_limit
        self.place(key, has_room or (self.home(key) == "ghost" and key in self.stack()))


class S3Fifo(Twin):
    def start(self, small=0.1, ghost=0.9, promote=2):
        self.small_limit, self.ghost_limit = max(1, int(self.capacity * small)), int(self.capacity * ghost)
        self.promote, self.uses, self.has_evicted = promote, {}, False

    def hit(self, key):
        self.uses[key] = min(self.uses[key] + 1, 3)

    def admit(self, key):
        self.has_returned = self.home(key) == "ghost"
        self.remove(key)
        return True

    def evict(self, key):
        self.has_evicted = True
        if self.total("main") <= self.capacity - self.small_limit or self.first("main") is None:
            while (victim := self.take("small")) is not None:
                if self.uses[victim] < self.promote:
                    self.push(victim, "ghost")
                    self.trim("ghost", self.ghost_limit)
                    return victim
                self.uses[victim] = 0
                self.push(victim, "main")
        while (victim := self.take("main")) is not None and self.uses[victim]:
            self.uses[victim] -= 1
            self.push(victim, "main")
        return victim

    def insert(self, key):
        self.uses[key] = 0
        overflows = not self.has_evicted and self.total("small") >= self.small_limit
        self.push(key, "main" if self.has_returned or overflows else "small")


class WindowTinyLfu(Twin):
    def start(self, window=0.01):
        self.main_limit = self.capacity - max(1, int(self.capacity * window))
        self.protected_limit, self.entries = (
            int(self.main_limit * 0.8),
            max(1, self.main_limit // self.cache.typical_size),
        )
        self.sketch, self.main_hits = Sketch(self.entries, self.cache.seed), 0

    def count(self, key):
        self.sketch.add(self.cache.known[key].identity)

    def uses(self, key):
        return self.sketch.estimate(self.cache.known[key].identity)

    def hit(self, key):
        if self.home(key) == "window":
            self.push(key, "window")
            return
        self.push(key, "protected")
        self.spill("protected", self.protected_limit, "probation")
        self.count(key)
        self.main_hits += 1
        if self.main_hits % (32 * self.entries) == 0:
            self.sketch.halve()

    def evict(self, key):
        while (candidate := self.take("window")) is not None:
            uses, size = self.uses(candidate), self.cache.size(candidate)
            self.count(candidate)
            if self.total("probation", "protected") + size > self.main_limit:
                incumbent = self.first("probation", "protected")
                if incumbent is None or uses <= self.uses(incumbent):
                    return candidate
                self.remove(incumbent)
                self.push(candidate, "probation")
                return incumbent
            is_full = self.total("probation") >= self.main_limit - self.protected_limit
            has_room = self.total("protected") + size <= self.protected_limit
            self.push(candidate, "protected" if is_full and has_room else "probation")
        return self.take("probation", "protected")

    def insert(self, key):
        self.push(key, "window")
        self.count(key)


class Gdsf(Scored):
    def start(self):
        self.inflation, self.uses = 0.0, {}

    def priority(self, key):
        return self.inflation + self.uses[key] * 1e6 / max(self.cache.size(key), 1)

    def hit(self, key):
        self.uses[key] += 1
        self.put(key, self.priority(key))

    def admit(self, key):
        self.uses[key] = 1
        self.scores[key] = self.priority(key)
        return True

    def evict(self, key):
        if self.lowest() is None:
            return None
        victim = min(self.lowest(), key, key=self.scores.get)
        self.inflation = self.scores[victim]
        self.remove(victim)
        return victim

    def insert(self, key):
        self.push(key)


class Belady(Scored):
    def insert(self, key):
        later = (use for step in self.cache.steps[self.cache.index + 1 :] for use in step.uses if use.key == key)
        following = next(later, None)
        self.put(key, -following.row["index"] if following and following.worth else -math.inf)

    hit = insert
