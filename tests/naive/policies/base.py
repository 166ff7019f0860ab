"""What the twins share. A queue is a list with the oldest key first."""

import collections

MASK = 2**64 - 1


def mix(value):
    word = (value + 0x9E3779B97F4A7C15) & MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return word ^ word >> 31


class Twin:
    """A policy over named queues. Unless told otherwise it is FIFO."""

    def __init__(self, cache, capacity, **parameters):
        self.cache, self.capacity, self.queues, self.sizes = cache, capacity, collections.defaultdict(list), {}
        self.start(**parameters)

    def start(self):
        pass

    def home(self, key):
        return next((name for name, queue in self.queues.items() if key in queue), None)

    def push(self, key, name=0):
        Twin.remove(self, key)
        self.queues[name].append(key)
        self.sizes[key] = self.cache.size(key)

    def total(self, *names):
        return sum(self.sizes[key] for name in names for key in self.queues[name])

    def first(self, *names):
        return self.cache.free(key for name in names for key in self.queues[name])

    def take(self, *names):
        key = self.first(*names)
        Twin.remove(self, key)
        return key

    def trim(self, name, limit):
        while self.total(name) > max(limit, 0):
            self.queues[name].pop(0)

    def spill(self, name, limit, into):
        while self.total(name) > limit:
            self.push(self.queues[name][0], into)

    def preloaded(self, first_scored):
        return None

    def begin(self):
        pass

    def hit(self, key):
        pass

    def admit(self, key):
        return True

    def evict(self, key):
        return self.take(0)

    def insert(self, key):
        self.push(key)

    def remove(self, key):
        if self.home(key) is not None:
            self.queues[self.home(key)].remove(key)

    def surplus(self):
        return None

    def prefetch(self):
        return None


class Scored(Twin):
    """Evicts the lowest score, then the least recently scored."""

    def __init__(self, *args, **parameters):
        self.scores = {}
        super().__init__(*args, **parameters)

    def put(self, key, score):
        self.scores[key] = score
        self.push(key)

    def lowest(self):
        return self.cache.free(sorted(self.queues[0], key=self.scores.get))

    def evict(self, key):
        victim = self.lowest()
        self.remove(victim)
        return victim


class Sketch:
    def __init__(self, entries, seed):
        self.width, self.seed, self.counters = 1024, seed << 40, collections.Counter()
        while self.width < entries * 16:
            self.width *= 2

    def slots(self, identity):
        bits = mix((identity ^ self.seed) & MASK) // 2
        return [bits // 4096 * 32 % self.width + row * 8 + bits // 8**row % 8 for row in range(4)]

    def estimate(self, identity):
        return min(self.counters[slot] for slot in self.slots(identity))

    def add(self, identity):
        raised = self.estimate(identity) + 1
        for slot in self.slots(identity):
            self.counters[slot] = max(self.counters[slot], raised)

    def halve(self):
        self.counters = collections.Counter({slot: count // 2 for slot, count in self.counters.items()})
