"""The engines, written after their own structure: each serves a whole request, without hooks."""

import itertools

from tests.naive.policies.base import Twin


def slots_needed(step, block_tokens):
    return -(-step.stored_tokens // block_tokens)


def vllm(steps, capacity, block_tokens, wastes_partial, ttl_us=None):
    free, copies, last_use_us, hits = list(range(capacity)), [], {}, []
    for step in steps:
        for key, slot in list(copies):
            if ttl_us is not None and step.time_us - last_use_us[key] >= ttl_us:
                copies.remove((key, slot))
                free.remove(slot)
                free.insert(0, slot)
        earliest = dict(reversed(copies))
        found = list(itertools.takewhile(lambda use, earliest=earliest: use.worth and use.key in earliest, step.uses))
        held = [earliest[use.key] for use in found]
        free = [slot for slot in free if slot not in held]
        while len(held) < slots_needed(step, block_tokens):
            held.append(free.pop(0))
            copies = [(key, slot) for key, slot in copies if slot != held[-1]]
        copies += [(use.key, slot) for use, slot in zip(step.uses, held, strict=False)][len(found) :]
        if len(held) > len(step.uses) and not wastes_partial:
            free.insert(0, held.pop())
        free += reversed(held)
        last_use_us |= {use.key: step.time_us for use in step.uses}
        hits.append(len(found) * block_tokens)
    return hits


def sglang(steps, capacity, block_tokens):
    #: Runs of pages, the least recently used first.
    runs, hits = [], []

    def walk(keys):
        """Match `keys`, split the run in which the match ends, and renew the path. Returns the pages matched."""
        path, matched = [], 0
        while run := next((run for run in runs if keys[matched : matched + 1] == run[:1]), None):
            shared = sum(ours == theirs for ours, theirs in zip(run, keys[matched:], strict=False))
            runs.remove(run)
            if run[shared:]:
                runs.append(run[shared:])
            path.append(run[:shared])
            matched += shared
        return path, matched

    for step in steps:
        keys = [use.key for use in step.uses]
        path, matched = walk([use.key for use in step.uses if use.worth])
        runs += reversed(path)
        while capacity - sum(map(len, runs)) < slots_needed(step, block_tokens) - matched:
            runs.pop(0)
        path, known = walk(keys)
        runs += [run for run in reversed([*path, keys[known:]]) if run]
        hits.append(matched * block_tokens)
    return hits


class TensorRtLlm(Twin):
    def start(self, head_tokens=0, head=100, reply=35, duration_s=0):
        self.head_blocks, self.head, self.reply = head_tokens // self.cache.block_tokens, head, reply
        self.duration_us, self.given, self.arrival_us = duration_s * 1e6 or float("inf"), {}, {}

    def hit(self, key):
        self.push(key)
        use = next((use for use in self.cache.uses if use.key == key), self.cache.known[key])
        in_reply = not use.worth and not use.is_checkpoint
        given = self.reply if in_reply else self.head if use.depth < self.head_blocks else use.row["priority"]
        self.given[key] = self.given[key] if given is None else given

    def insert(self, key):
        self.given[key], self.arrival_us[key] = 35, self.cache.now_us
        self.hit(key)

    def priority(self, key):
        return self.given[key] if self.cache.now_us - self.arrival_us[key] < self.duration_us else 35

    def evict(self, key):
        parents = {self.cache.known[other].parent for other in self.queues[0]}
        victim = self.cache.free(sorted((key for key in self.queues[0] if key not in parents), key=self.priority))
        self.remove(victim)
        return victim


class VllmArc(Twin):
    def start(self):
        self.target, self.loaded, self.owed, self.drains = 0.0, [], 0, False

    def begin(self):
        keys, resident = [use.key for use in self.cache.uses], self.cache.resident
        missing = [key for key in keys if key not in resident]
        self.loaded, self.drains = keys[: self.cache.hit_length], False
        self.owed = len(resident) + len(missing) - self.cache.capacity
        for key in reversed(missing):
            if self.home(key) == "b1":
                self.target = min(self.target + max(1, self.total("b2") / self.total("b1")), self.capacity)
            if self.home(key) == "b2":
                self.target = max(self.target - max(1, self.total("b1") / self.total("b2")), 0)
            if self.home(key) in ("b1", "b2"):
                self.push(key, self.home(key))

    def in_turn(self):
        return ("t1", "t2") if self.total("t1") >= int(self.target) else ("t2", "t1")

    def give_up(self, victim):
        if victim is not None:
            ghosts = self.home(victim).replace("t", "b")
            self.push(victim, ghosts)
            self.trim(ghosts, self.capacity)
        return victim

    def surplus(self):
        for name in self.in_turn() * (self.owed > 0):
            idle = [key for key in self.queues[name] if key in self.loaded or key not in self.cache.pinned]
            if idle and name == "t1":
                self.drains |= idle[0] in self.loaded
                idle = [key for key in reversed(self.loaded) if key in idle and self.drains] + idle
            if idle:
                self.owed -= 1
                return self.give_up(idle[0])
        self.owed = 0
        return None

    def hit(self, key):
        self.push(key, "t2")

    def admit(self, key):
        return key not in self.loaded

    def evict(self, key):
        return self.give_up(self.first(*self.in_turn()))

    def insert(self, key):
        self.push(key, "t1")
