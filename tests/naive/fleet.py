"""LRU tiers on several nodes, one request at a time, with nothing clever in them."""

from collections import Counter
from dataclasses import dataclass, field

from tests.naive.checkpoints import resumed_blocks


@dataclass
class Tier:
    capacity: int
    write: str = "write-back"
    is_shared: bool = False
    ttl_us: int | None = None
    #: By node, or under 0 if shared: each key's last use, from the oldest to the newest.
    caches: dict = field(default_factory=dict)
    written: int = 0
    checkpoint_reads: int = 0

    def cache(self, node):
        return self.caches.setdefault(0 if self.is_shared else node, {})

    def is_stale(self, used_us, now_us):
        return self.ttl_us is not None and now_us - used_us >= self.ttl_us


class Fleet:
    """Requests go round the nodes. `counts` has tokens by (source, cause), where the last source is recomputing."""

    def __init__(self, tiers, nodes):
        self.tiers, self.nodes = tiers, nodes
        self.used_us, self.last_node, self.miss_cause, self.uses, self.counts = {}, {}, {}, Counter(), Counter()

    def locate(self, node, key):
        return next((at for at, tier in enumerate(self.tiers) if key in tier.cache(node)), len(self.tiers))

    def cause(self, node, key, source):
        other = self.last_node.get(key, node)
        elsewhere = other != node and any(
            key in tier.cache(other) for tier in self.tiers[:source] if not tier.is_shared
        )
        return "routing" if elsewhere else self.miss_cause.get(key, "cold")

    def serve(self, index, step):
        for node in range(self.nodes):
            self.place(node, [], step.time_us)
        node, gap_cause, covered = index % self.nodes, None, 0
        prompt = [use for use in step.uses if use.worth]
        leading = [*(self.locate(node, use.key) for use in prompt), len(self.tiers)].index(len(self.tiers))
        usable = resumed_blocks(step, leading, lambda key: self.locate(node, key) < len(self.tiers))
        for key in step.resumes[usable] if step.resumes and usable else []:
            self.tiers[self.locate(node, key)].checkpoint_reads += 1
        for use in prompt[usable:leading]:
            self.counts[len(self.tiers), "checkpoint"] += use.worth
            covered += use.worth
        for use in prompt[:usable] + prompt[leading:]:
            found = self.locate(node, use.key)
            source = len(self.tiers) if gap_cause else found
            cause = self.cause(node, use.key, source) if source else "cold"
            if gap_cause and cause == "capacity" and found < len(self.tiers):
                cause = gap_cause
            gap_cause = gap_cause or (cause if source == len(self.tiers) else None)
            self.counts[source, cause] += use.worth
            covered += use.worth
        self.counts[len(self.tiers), "cold"] += step.row["input_tokens"] - covered
        keys = [use.key for use in step.uses]
        for key in keys:
            self.used_us[key], self.last_node[key], self.miss_cause[key] = step.time_us, node, "capacity"
            self.uses[key] += 1
        self.place(node, keys, step.time_us)

    def place(self, node, keys, now_us):
        left, placed = [], set()
        for position, tier in enumerate(self.tiers):
            cache, is_exclusive = tier.cache(node), position == 0 or tier.write == "write-back"
            demoted = [key for key in left if key not in keys] if is_exclusive else []
            if is_exclusive:
                offered = [key for key in keys if key not in placed]
            else:
                offered = [key for key in keys if tier.write != "selective" or key in cache or self.uses[key] > 1]
            offered = offered[: tier.capacity]
            left = sorted((key for key in cache if tier.is_stale(cache[key], now_us)), key=cache.get)
            for key in left:
                self.miss_cause[key] = "expiry"
            for key in [*left, *(placed if is_exclusive else ())]:
                cache.pop(key, None)
            for key in [*demoted, *reversed(offered)]:
                if key not in cache:
                    victim = next((other for other in cache if other not in offered), None)
                    if tier.is_stale(self.used_us[key], now_us) or (len(cache) == tier.capacity and victim is None):
                        left.append(key)
                        continue
                    if len(cache) == tier.capacity:
                        del cache[victim]
                        left.append(victim)
                        self.miss_cause[victim] = "capacity"
                    tier.written += 1
                cache.pop(key, None)
                cache[key] = self.used_us[key]
            placed |= set(keys) & set(cache)
