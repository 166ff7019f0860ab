"""Prompts given as token ids, and prompts given as text."""

import numpy as np

from mrc.ingest.trace.requests import PromptStore
from mrc.jit import kernel
from mrc.jit.arrays import Array
from mrc.trace.entries import Entries

# The usual figure for English and code, where a log has no token counts to go by.
BYTES_PER_TOKEN = 4


class _WithReplies(PromptStore):
    def _paths_in_tokens(self, rows: Array, depths: Array) -> Entries:
        """Fill in the counts that the log left out. A reply is cached no further than it was logged to go."""
        log = self.log
        system, prompt, whole = (self.depths_at(name, rows, depths) for name in ("system_end", "prompt_end", "end"))
        log["system_tokens"][rows] = np.where(log["is_chat"][rows] == 1, system, np.nan)
        for name, counted in (
            ("input_tokens", prompt),
            ("output_tokens", np.where(whole > prompt, whole - prompt, np.nan)),
        ):
            log[name][rows] = np.where(np.isnan(log[name][rows]), counted, log[name][rows])
        return self.paths_by(rows, depths).head(prompt + np.nan_to_num(log["output_tokens"][rows]).astype(np.int64))


class TokenPrompts(_WithReplies):
    dtype = np.uint32

    def paths(self, rows: Array) -> Entries:
        depths = self.tree.depths
        counted, logged = self.depths_at("prompt_end", rows, depths), self.log["input_tokens"][rows]
        has_count = logged > 0
        counted_sum, logged_sum = int(counted[has_count].sum()), int(logged[has_count].sum())
        if abs(counted_sum - logged_sum) > 0.05 * logged_sum:
            self.log.report.warn(
                "token-count-mismatch",
                f"The prompts hold {counted_sum:,} tokens where the log counts {logged_sum:,}, and the first figure is "
                "used. The tokenizer may not be the model's, or the log may leave out tools or attachments.",
            )
        self.log["input_tokens"][rows] = counted
        return self._paths_in_tokens(rows, depths)


class TextPrompts(_WithReplies):
    """The tree counts bytes. Each logged token count pins down one point of it, and the rest lie in proportion."""

    dtype = np.uint8

    def paths(self, rows: Array) -> Entries:
        log, depths = self.log, self.tree.depths
        log.is_estimated = True
        is_counted = log["input_tokens"][rows] > 0
        log["input_tokens"][rows[~is_counted]] = np.nan
        nodes, counts = (log[name][rows[is_counted]].astype(np.int64) for name in ("prompt_end", "input_tokens"))
        pinned = np.full(len(depths), np.inf)
        np.minimum.at(pinned, nodes, counts)
        counted_bytes = int(depths[nodes].sum())
        tokens_per_byte = counts.sum() / counted_bytes if counted_bytes else 1 / BYTES_PER_TOKEN
        basis = "scaled to the logged token counts" if counted_bytes else f"taken at {BYTES_PER_TOKEN} bytes a token"
        log.report.warn(
            "sharing-from-text",
            f"Sharing is estimated: it was found in the text and {basis}. For exact counts, give --tokenizer.",
        )
        return self._paths_in_tokens(rows, token_depths(self.tree.parents, depths, pinned, tokens_per_byte))


def token_depths(parents: Array, depths: Array, pinned: Array, tokens_per_byte: float) -> Array:
    """The depth of each node in tokens, from its depth in bytes. `pinned` is its logged count, or infinity.

    A node lies on the line from its parent to the nearest pinned node at or below it, and no deeper than any of them.
    """
    tokens = np.zeros(len(depths))
    nearest = np.where(np.isfinite(pinned), np.arange(len(depths)), -1)
    _interpolate(
        parents, depths, np.argsort(depths, kind="stable"), pinned, pinned.copy(), nearest, tokens_per_byte, tokens
    )
    return np.ceil(tokens - 1e-6).astype(np.int64)


@kernel
def _interpolate(
    parents: Array,
    depths: Array,
    top_down: Array,
    pinned: Array,
    least: Array,
    nearest: Array,
    tokens_per_byte: float,
    tokens: Array,
) -> None:
    for index in range(len(top_down) - 1, -1, -1):
        node = top_down[index]
        parent, pin = parents[node], nearest[node]
        if parent >= 0 and pin >= 0:
            least[parent] = min(least[parent], least[node])
            other = nearest[parent]
            if (
                other < 0
                or depths[pin] < depths[other]
                or (depths[pin] == depths[other] and pinned[pin] < pinned[other])
            ):
                nearest[parent] = pin
    for node in top_down:
        parent, pin = parents[node], nearest[node]
        if parent >= 0:
            rate = tokens_per_byte if pin < 0 else (pinned[pin] - tokens[parent]) / (depths[pin] - depths[parent])
            tokens[node] = min(tokens[parent] + rate * (depths[node] - depths[parent]), least[node])
