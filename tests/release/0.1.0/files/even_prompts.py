"""A user's part, with a helper, a column of the trace, and parameters with units."""

from typing import Any, NamedTuple

import numpy as np

from mrc.policies import NONE, helper, policy


@helper
def is_even(number):
    return number % 2 == 0


@policy(kinds=("prefix",), needs_times=True)
class EvenPrompts(NamedTuple):
    """After `open_s`, admit deep blocks only from prompts of even length."""

    inner: Any
    input_tokens: np.ndarray
    open_s: float
    head_blocks: int

    @classmethod
    def create(cls, setup, inner, open_s: float = 0.0, head_bytes: int = 0):
        return cls(inner, setup.column("input_tokens", np.int64), open_s, head_bytes // 1024)

    def admit(self, cache, key):
        is_head = cache.parent(key) == NONE or cache.depth(key) < self.head_blocks
        is_wanted = is_head or cache.now_s() < self.open_s or is_even(self.input_tokens[cache.row()])
        return is_wanted and self.inner.admit(cache, key)
