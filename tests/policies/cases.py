"""Small random traces in each of the shapes that the replay loop is compiled for."""

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property

from mrc.catalog.cache_groups import CacheGroup
from mrc.policies.spec import PolicySpec
from mrc.replay.runner import Cell, Runner
from mrc.replay.scoring import Rules
from mrc.replay.single import Replay
from tests.naive import steps as naive
from tests.naive.checkpoints import add_checkpoints

COMPILES_ALL = bool(os.environ.get("MRC_TEST_COMPILE_ALL"))
BLOCK_TOKENS = 2
COST_PER_TOKEN = 0.125
SHAPES = ["requests", "short blocks", "accesses", "groups", "bytes", "groups in bytes"]
_FULL = CacheGroup("full", 2, 5)
#: Windows and states that are smaller than a block, larger, and no whole number of them.
MODELS = [
    (CacheGroup("state", 1, 47), _FULL),
    (CacheGroup("window", 2, 5, 8), _FULL),
    (CacheGroup("window", 3, 5, 12), _FULL, CacheGroup("state", 1, 3)),
    (_FULL, CacheGroup("window", 1, 5, 3), CacheGroup("state", 2, 20)),
    (_FULL, CacheGroup("window", 1, 13, 100), CacheGroup("window", 2, 6, 5)),
    (_FULL, CacheGroup("state", 1, 20)),
]
#: Parameters that make a policy's mechanism act on traces this small.
SMALL = {
    "trtllm": ":head_tokens=4:reply=20:duration_s=9",
    "length-aware": ":scale_tokens=8",
    "tail-lru": ":target_tokens=9:next_tokens=3",
    "workload-aware": ":horizon_s=3",
    "segmented": ":residency_s=3",
    "extent-lru": ":recency=0.25:extent=4",
    "hot-zone": ":share=0.3",
    "size": ":max_bytes=4:max_tokens=9",
    "retain": ":for_s=4",
    "second-sight": ":remember=1",
    "tinylfu": ":period=3",
    "prefetch": ":depth=2:window=3",
}


def small_policy(*names):
    return PolicySpec.parse("+".join(name + SMALL.get(name, "") for name in names))


@dataclass(frozen=True)
class Case:
    """Tests share these, and must not change their rows."""

    shape: str
    rows: list
    rules: Rules
    groups: tuple = ()

    @classmethod
    @cache
    def random(cls, shape, seed, scale=1, **rules):
        if shape in SHAPES[:2]:
            rules |= {"block_size": BLOCK_TOKENS, "partial_block": shape == "short blocks"}
            return cls(shape, naive.random_requests(seed, 50 * scale), Rules(**rules))
        sizes = "changing" if seed % 2 else "fixed"
        return cls(shape, naive.random_accesses(seed, 200 * scale, "groups" in shape, sizes), Rules(**rules))

    @classmethod
    def with_checkpoints(cls, seed, **rules):
        shape = "short blocks" if seed % 5 == 4 else "requests"
        return replace(cls.random(shape, seed, **rules), groups=MODELS[seed % len(MODELS)])

    @property
    def kind(self):
        return "prefix" if self.shape in SHAPES[:2] else "object"

    @property
    def in_bytes(self):
        return "bytes" in self.shape

    def suits(self, choice):
        kinds_fit = all(self.kind in layer.cls.traits.kinds for layer in choice.layers)
        return (
            kinds_fit
            and not (choice.is_engine and self.rules.partial_block)
            and not (choice.reach and self.kind == "prefix")
        )

    def first_half(self):
        middle = len(self.rows) // 2
        while self.kind == "object" and self.rows[middle]["step"] == self.rows[middle - 1]["step"]:
            middle += 1
        return replace(self, rows=self.rows[:middle])

    @cached_property
    def trace(self):
        return naive.prefix_trace(self.rows) if self.kind == "prefix" else naive.object_trace(self.rows)

    def runner(self, seed=0):
        workload, _ = self.rules.prepare(self.trace, COST_PER_TOKEN, cache_groups=self.groups)
        return Runner(workload, self.rules.ttl_us, seed)

    def naive_steps(self, engine=False):
        if self.kind == "prefix":
            steps = naive.request_steps(self.rows, self.rules.block_size, self.rules.partial_block, engine)
            return add_checkpoints(steps, self.groups, self.rules.block_size) if self.groups else steps
        return naive.access_steps(self.rows, self.in_bytes)

    def replay(self, runner, choice, capacity):
        """Through the replay loop, even where one pass would do."""
        setup = runner.setup(Cell(choice, capacity, self.in_bytes))
        return Replay(setup, choice.create(setup), runner.ttl_us).run(choice.preloaded(setup))
