"""`hazard` on prefixes, by full scans."""

import bisect
import collections
import itertools
import math

import numpy as np

from tests.naive.policies.base import Twin
from tests.naive.policies.inference import mean_cost

STARTS_US = np.array([0] + [round(250_000 * 2 ** (step / 3)) for step in range(52)])
STEPS = {
    "turn": [1, 2, 4, 8],
    "first_tokens": [1024 << doublings for doublings in range(7)],
    "new_tokens": [256 << doublings for doublings in range(7)],
    "pause_s": [4 << doublings for doublings in range(8)],
    "output_tokens": [32 << doublings for doublings in range(8)],
    "after_tool_result": [1],
    "stops_for_tool": [1],
    "uses": [3, 4, 8, 16],
    "gap_s": [4**power for power in range(6)],
}
DISTANCES = abs(np.subtract.outer(range(52), range(52)))


def levels_of(kind, facts):
    known = {name: value for name, value in facts.items() if value is not None}
    return [kind, *((name, bisect.bisect_right(STEPS[name], value)) for name, value in known.items())]


class Chances:
    def __init__(self):
        self.logits, self.evidence = (collections.defaultdict(lambda: np.zeros(52)) for _ in range(2))
        self.level_evidence = collections.Counter()

    def of(self, levels):
        return 1 / (1 + np.exp(-np.clip(sum(self.logits[level] for level in levels) - 4.5, -20, 4)))

    def fit(self, waits, now_us):
        """From the buckets that have ended and are not yet counted, for the first so many waits in each."""
        surprises, evidences = (collections.defaultdict(lambda: np.zeros(52)) for _ in range(2))
        room = np.full(52, 256)
        for wait in waits:
            is_due = (wait["began_us"] + STARTS_US[1:] <= now_us) & ~wait["is_counted"] & (room > 0)
            wait["is_counted"] |= is_due
            room -= is_due
            counts, chances = is_due & (wait["lasted_us"] >= STARTS_US[:-1]), self.of(wait["levels"])
            for level in wait["levels"]:
                surprises[level] += counts * ((wait["lasted_us"] < STARTS_US[1:]) - chances)
                evidences[level] += counts * chances * (1 - chances)
        for level in list(self.logits):
            is_kind, surprise, evidence = isinstance(level, str), surprises[level], evidences[level]
            smoothing = np.eye(52) if is_kind else 0.55**DISTANCES * (DISTANCES <= 4)
            self.evidence[level] = 0.9995 * self.evidence[level] + smoothing @ evidence
            prior = 0.5 if is_kind else 5
            self.logits[level] += np.clip(0.7 * smoothing @ surprise / (self.evidence[level] + prior), -1, 1)
            if not is_kind:
                self.level_evidence[level] = 0.9995 * self.level_evidence[level] + evidence.sum()
                self.logits[level] += np.clip(0.7 * surprise.sum() / (self.level_evidence[level] + 2), -1, 1)


def promise(chances, age_us):
    first = bisect.bisect_right(STARTS_US, age_us) - 1
    chances = chances[first:]
    unused = np.cumprod([1, *(1 - chances)])[:-1]
    held_s = np.cumsum(unused * (1 - chances / 2) * np.diff(STARTS_US)[first:]) / 1e6
    return float(np.float32(max(np.cumsum(unused * chances) / held_s, default=0)))


class Guarded(Twin):
    """Compares itself with a shadow LRU cache."""

    def start(self):
        self.shadow, self.lead, self.credit, self.follows_lru = Twin(self.cache, 0), 0.0, 0.0, False

    def compare(self, uses, risk, slack):
        self.shadow.trim(0, self.capacity)
        in_lru, entries = self.shadow.queues[0], self.capacity / self.cache.typical_size
        gained = sum((use.key in self.cache.resident) - (use.key in in_lru) for use in uses)
        self.lead = (self.lead + gained) * max(0.0, 1 - len(uses) / (20 * entries))
        self.credit += gained + 0.004 * len(uses)
        stake = sum(self.home(key) is None for key in in_lru) * risk
        self.follows_lru = self.lead < -slack * entries or stake > self.credit

    def give_up(self, victim):
        Twin.remove(self, victim)
        return victim

    def remove(self, key):
        super().remove(key)
        self.shadow.remove(key)


class Prefixes(Guarded):
    most_runs, most_keys = 2**15, 2**18

    def start(self, hints=False, knows_stops=False, value="hits"):
        super().start()
        self.hints, self.knows_stops, self.value, self.chances = hints, knows_stops, value, Chances()
        self.runs, self.waits, self.waits_at_fit = [], [], 0
        #: The blocks without children, in the order in which they go within a run.
        self.leaves = []

    def run_of(self, key):
        return next((run for run in self.runs if key in run["keys"]), None)

    def begin(self):
        cache, row = self.cache, self.cache.row
        prompt = [use for use in cache.uses if use.depth < row["prompt_blocks"] and not use.is_checkpoint]
        self.compare(prompt, risk=0.25, slack=0.1)
        while len(self.runs) > self.most_runs or sum(len(run["keys"]) for run in self.runs) > self.most_keys:
            self.runs.pop(0).get("wait", {})["lasted_us"] = -1
        known = list(itertools.takewhile(lambda use: self.run_of(use.key), prompt))
        new_tokens, first_run = row["input_tokens"] - len(known) * cache.block_tokens, len(self.runs)
        if before := self.use(prompt, "prompt"):
            facts = {
                "turn": before["facts"]["turn"] + 1,
                "new_tokens": new_tokens,
                "pause_s": self.age_us(before) / 1e6,
            }
        else:
            facts = {"turn": 0, "first_tokens": new_tokens}
        self.use(cache.uses[len(prompt) :], "reply")
        facts["output_tokens"] = row["output_tokens"]
        if self.hints:
            facts["after_tool_result"] = row["after_tool_result"]
        if self.knows_stops and row["stop_reason"]:
            facts["stops_for_tool"] = row["stop_reason"] in ("tool_use", "tool_calls")
        for run in self.runs[first_run:]:
            levels = levels_of(run["kind"], run.setdefault("facts", facts))
            run["wait"] = {"levels": levels, "began_us": cache.now_us, "lasted_us": math.inf}
            run["wait"]["is_counted"] = np.zeros(52, bool)
            run["chances"] = self.chances.of(levels)
            run["worth"] = float(np.float32(mean_cost(cache, None))) if self.value == "dollars" else 1
            self.waits.append(run["wait"])
        if len(self.waits) >= self.waits_at_fit + 16:
            self.chances.fit(self.waits[-self.most_runs :], cache.now_us)
            self.waits_at_fit = len(self.waits)
        for use in cache.uses:
            if use.key in self.leaves:
                self.leaves.remove(use.key)
                self.leaves.append(use.key)

    def age_us(self, run):
        return self.cache.now_us - run["wait"]["began_us"]

    def use(self, uses, kind):
        """Returns the run that the request continues."""
        groups = itertools.groupby((use.key for use in uses), lambda key: id(self.run_of(key)))
        continued, last, last_levels = None, None, None
        for keys in [set(keys) for _, keys in groups]:
            run, before = {"kind": kind, "keys": set(), "inherited": 0, "forks": 0}, self.run_of(next(iter(keys)))
            if before:
                forks_again = len(keys) == before["inherited"] and keys != before["keys"]
                is_back = len(keys) > len(before["keys"]) / 2 and not (forks_again and before["forks"] >= 3)
                if is_back:
                    before["wait"]["lasted_us"] = min(before["wait"]["lasted_us"], self.age_us(before))
                if is_back and before["kind"] != "shared":
                    continued = before
                    run |= {"inherited": len(keys), "forks": (before["forks"] + 1) * forks_again}
                else:
                    facts = {"uses": before["facts"].get("uses", 1) + 1, "gap_s": self.age_us(before) / 1e6}
                    run |= {"kind": "shared", "facts": facts}
                before["keys"] -= keys
            if (levels := levels_of(run["kind"], run.get("facts", {}))) != last_levels:
                last, last_levels = run, levels
                self.runs.append(run)
            last["keys"] |= keys
        return continued

    def find_leaves(self, used=None):
        parents = {self.cache.known[key].parent for key in self.queues[0]}
        leaves = [key for key in self.queues[0] if key not in parents]
        kept = [key for key in self.leaves if key in leaves and key != used]
        self.leaves = kept + [key for key in leaves if key not in kept]

    def insert(self, key):
        self.push(key)
        self.shadow.push(key)
        self.find_leaves(key)

    hit = insert

    def rank(self, key):
        run = self.run_of(key)
        return promise(run["chances"], self.age_us(run)) * run["worth"], list(map(id, self.runs)).index(id(run))

    def evict(self, key):
        victim = self.first(0)
        if not self.follows_lru and self.run_of(victim):
            free = [key for key in self.leaves if key not in self.cache.pinned and self.run_of(key)]
            victim = min(free, key=self.rank, default=victim)
        self.give_up(victim)
        self.find_leaves()
        return victim

    def remove(self, key):
        super().remove(key)
        self.find_leaves()
