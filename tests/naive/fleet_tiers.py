"""The links and LRU tiers of some nodes in time, block by block."""

import math
from collections import Counter, defaultdict

from mrc.options.serving import WRITES

#: A tier takes nothing new while its writes are further behind.
MOST_BACKLOG_S = 10


class Links:
    """Each direction of a link carries one transfer at a time. A route is the links that a transfer crosses at once."""

    def __init__(self, links):
        self.links, self.free_s, self.bytes = links, defaultdict(float), Counter()

    def lane(self, link, rank, direction):
        return link, rank // self.links[link].sharing_ranks, direction

    def backlog_s(self, route, rank, direction, now_s):
        return max(0, *(self.free_s[self.lane(link, rank, direction)] - now_s for link in route))

    def ends_s(self, route, rank, direction, pieces, piece_bytes, is_scattered, now_s):
        """By lane, when it would have carried the pieces."""
        ends_s = {}
        for number in route:
            link, lane = self.links[number], self.lane(number, rank, direction)
            speed = link.read_bytes_per_s if direction == "read" else link.write_bytes_per_s
            speeds = [speed] * math.ceil(piece_bytes / link.transfer_bytes)
            if is_scattered:
                speeds[0] = link.random_bytes_per_s
            ends_s[lane] = max(now_s, self.free_s[lane]) + pieces * sum(link.transfer_bytes / each for each in speeds)
        return ends_s

    def send(self, route, rank, direction, pieces, piece_bytes, is_scattered, now_s):
        first = self.links[route[0]]
        is_busy = self.backlog_s(route[:1], rank, direction, now_s) > 0
        ends_s = self.ends_s(route, rank, direction, pieces, piece_bytes, is_scattered, now_s)
        self.free_s |= ends_s
        for link in route:
            self.bytes[link, direction] += pieces * piece_bytes
        return max(ends_s.values()) + first.latency_s + is_busy * sum(low for low, _ in first.loaded_ranges_s)


class Tiers:
    """The first is the GPU's memory. `reached` counts the uses of each rule."""

    def __init__(self, params, block_tokens, reached):
        self.params, self.tiers, self.block_tokens, self.reached = params, params.tiers, block_tokens, reached
        self.links, self.written = Links(params.links), [0] * len(params.tiers)
        #: From the oldest key to the newest: whether it has been computed, and how often it has been used.
        self.caches, self.trackers = defaultdict(dict), defaultdict(dict)
        #: By rank and key, when a fetch brings it.
        self.arrives_s = defaultdict(float)

    def cache(self, at, rank):
        return self.caches[at, rank // self.tiers[at].sharing_ranks]

    def tracker(self, at, rank):
        return self.trackers[at, rank // self.tiers[at].sharing_ranks if self.tiers[at].tracked_blocks else "fleet"]

    def locate(self, rank, key):
        return next((at for at in range(len(self.tiers)) if self.cache(at, rank).get(key)), None)

    def leading(self, rank, keys):
        """The nearest tier of each key before the first gap."""
        found = [*(self.locate(rank, key) for key in keys), None]
        return found[: found.index(None)]

    def reads(self, rank, keys):
        """By tier outside the GPU, what a link is told of the keys that come from there."""
        counts = Counter(self.locate(rank, key) for key in keys)
        return {
            at: (tier.route, rank, "read", counts[at], self.params.block_bytes * tier.bytes_factor, True)
            for at, tier in enumerate(self.tiers)
            if at and counts[at]
        }

    def quote_s(self, rank, blocks, checkpoint, now_s):
        """How long it would take to fetch these."""
        counts = Counter(self.locate(rank, key) for key in blocks)
        if any(at and count * self.block_tokens < self.tiers[at].least_fetch_tokens for at, count in counts.items()):
            self.reached["too few to fetch"] += 1
            return math.inf
        waits_s = [
            max(self.links.ends_s(*read, now_s).values()) + self.params.links[read[0][0]].latency_s - now_s
            for read in self.reads(rank, blocks + checkpoint).values()
        ]
        return max(waits_s, default=0)

    def fetch(self, rank, blocks, checkpoint, now_s):
        """Returns when all are in the GPU, those that others have sent for included."""
        ends_s = {}
        for at, read in self.reads(rank, blocks + checkpoint).items():
            self.reached["queued fetch"] += self.links.backlog_s(*read[:3], now_s) > 0
            ends_s[at] = self.links.send(*read, now_s)
        for key in blocks:
            if at := self.locate(rank, key):
                self.arrives_s[rank, key] = ends_s[at]
        own_s = max([now_s, *ends_s.values()])
        ready_s = max([own_s, *(self.arrives_s[rank, key] for key in blocks)])
        self.reached["waits for the fetch of another"] += ready_s > own_s
        return ready_s

    def count_uses(self, rank, keys):
        for at, tier in enumerate(self.tiers):
            if WRITES[tier.write] == "selective":
                tracker = self.tracker(at, rank)
                for key in reversed(keys):
                    tracker[key] = tracker.pop(key, 0) + 1
                while 0 < tier.tracked_blocks < len(tracker):
                    del tracker[next(iter(tracker))]
                    self.reached["forgotten use"] += 1

    def publish(self, rank, keys):
        for at in range(len(self.tiers)):
            cache = self.cache(at, rank)
            cache |= {key: True for key in keys if key in cache}

    def place(self, rank, keys, computed, reply, pinned, aside_blocks, now_s):
        """Make `keys` the newest, the first of them last. Running requests pin some, and take room beside the cache."""
        left = []
        for at, tier in enumerate(self.tiers):
            cache, write, demoted = self.cache(at, rank), WRITES[tier.write], []
            wanted = [key for key in keys if tier.stores_replies or key not in reply]
            if write == "write-back":
                above = {key for key in keys for upper in range(at) if key in self.cache(upper, rank)}
                for key in above:
                    cache.pop(key, None)
                wanted, demoted = [key for key in wanted if key not in above], [key for key in left if key not in keys]
            if write == "selective":
                uses = self.tracker(at, rank)
                wanted = [key for key in wanted if key in cache or uses.get(key, 0) >= tier.selective_uses]
            wanted, left, written = wanted[: tier.capacity], [], 0
            room, held = (tier.capacity, set()) if at else (tier.capacity - aside_blocks, pinned)
            may_write = not at or self.links.backlog_s(tier.route, rank, "write", now_s) <= MOST_BACKLOG_S
            for key in [*demoted, *reversed(wanted)]:
                has_room = key in wanted or len(cache) < room or not cache.keys() <= set(wanted)
                if key in cache:
                    cache[key] = cache.pop(key)
                elif may_write and has_room:
                    cache[key], written = key in demoted or key in computed, written + 1
                    left += evict(cache, room, held | set(wanted))
                elif key in demoted:
                    left.append(key)
            if tier.evict_share and len(cache) >= tier.evict_at * tier.capacity:
                room = min(room, len(cache) - int(len(cache) * tier.evict_share))
                self.reached["watermark"] += 1
            left += evict(cache, room, held)
            self.written[at] += written
            self.reached["writes behind"] += not may_write
            if at and written:
                block_bytes = self.params.block_bytes * tier.bytes_factor
                self.links.send(tier.route, rank, "write", written, block_bytes, False, now_s)


def evict(cache, room, kept):
    """Returns the keys that leave and had been computed, oldest first."""
    victims = [key for key in cache if key not in kept][: len(cache) - room] if len(cache) > room else []
    return [key for key in victims if cache.pop(key)]
