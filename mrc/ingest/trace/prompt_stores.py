"""Prompts given as token ids, as text, as hashed pieces of text, or as ids of chunks of unequal length."""

from functools import cached_property

import numpy as np

from mrc.errors import MrcError
from mrc.ingest.trace.requests import PromptStore, RequestLog, breakpoint_columns
from mrc.jit import kernel
from mrc.jit.arrays import Array
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.schema import MOST_BREAKPOINTS

# The usual figure for English and code, where a log has no token counts to go by.
BYTES_PER_TOKEN = 4
PIECE_LENGTH_BITS = 8


class _WithReplies(PromptStore):
    def _paths_in_tokens(self, rows: Array, depths: Array) -> Entries:
        """Fill in the counts that the log left out. A reply is cached no further than it was logged to go."""
        log = self.log
        system, prompt, whole = (self.depths_at(name, rows, depths) for name in ("system_end", "prompt_end", "end"))
        log["system_tokens"][rows] = np.where(log["is_chat"][rows] == 1, system, np.nan)
        reply = np.where(whole > prompt, whole - prompt, np.nan)
        for name, counted in (("input_tokens", prompt), ("output_tokens", reply)):
            log[name][rows] = np.where(np.isnan(log[name][rows]), counted, log[name][rows])
        for ends, *_ in map(breakpoint_columns, range(MOST_BREAKPOINTS)):
            if len(marked := rows[~np.isnan(log.read(ends, rows))]):
                # Prompts that part a byte before their breakpoints must not round to one entry.
                parents = self.tree.parents[log[ends][marked].astype(np.int64)]
                after_parent = (depths[parents] + 1) * (parents >= 0)
                log[ends][marked] = np.maximum(self.depths_at(ends, marked, depths), after_parent)
        output = np.nan_to_num(log["output_tokens"][rows]).astype(np.int64)
        return self.paths_by(rows, depths).head(self._prompt_tokens(rows, prompt) + output)

    def _prompt_tokens(self, rows: Array, at_prompt_end: Array) -> Array:
        return at_prompt_end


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
    _caveat = "it was found in the text and {}. For exact counts, give --tokenizer."

    def paths(self, rows: Array) -> Entries:
        log, depths = self.log, self._depths_bytes
        log.is_estimated = True
        is_counted = log["input_tokens"][rows] > 0
        log["input_tokens"][rows[~is_counted]] = np.nan
        nodes = log["prompt_end"][rows[is_counted]].astype(np.int64)
        counts = self._tokens_at_prompt_end(rows[is_counted], depths[nodes])
        pinned = np.full(len(depths), np.inf)
        np.minimum.at(pinned, nodes, counts)
        counted_bytes = int(depths[nodes].sum())
        tokens_per_byte = counts.sum() / counted_bytes if counted_bytes else 1 / BYTES_PER_TOKEN
        basis = "scaled to the logged token counts" if counted_bytes else f"taken at {BYTES_PER_TOKEN} bytes a token"
        log.report.warn("sharing-from-text", f"Sharing is estimated: {self._caveat.format(basis)}")
        return self._paths_in_tokens(rows, token_depths(self.tree.parents, depths, pinned, tokens_per_byte))

    @cached_property
    def _depths_bytes(self) -> Array:
        """Asked only once the tree is whole."""
        return self.tree.depths

    def _tokens_at_prompt_end(self, rows: Array, depths_bytes: Array) -> Array:
        return np.asarray(self.log["input_tokens"][rows])


class PiecePrompts(TextPrompts):
    """Text that is known by its pieces. A symbol is a piece's hash, with its bytes in the lowest bits."""

    dtype = np.uint64  # type: ignore[assignment]
    _caveat = "it was found in hashes of the text, and {}."

    @staticmethod
    def lengths(symbols: Array) -> Array:
        return symbols.astype(np.int64) & (1 << PIECE_LENGTH_BITS) - 1

    def paths(self, rows: Array) -> Entries:
        log = self.log
        uncounted = rows[~(log["input_tokens"][rows] > 0)]
        paths = super().paths(rows)
        rest_bytes = log["prompt_bytes"][uncounted] - self.depths_at("prompt_end", uncounted, self._depths_bytes)
        log["input_tokens"][uncounted] += np.ceil(rest_bytes / BYTES_PER_TOKEN)
        # System prompts that differ in one field are told by their equal length, which scaling would blur.
        alike = first_seen_ids(log["space"][rows], self.depths_at("system_end", rows, self._depths_bytes))
        shortest = np.full(len(rows), np.inf)
        np.fmin.at(shortest, alike, log["system_tokens"][rows])
        log["system_tokens"][rows] = np.where(log["is_chat"][rows] == 1, shortest[alike], np.nan)
        return paths

    def _prompt_tokens(self, rows: Array, at_prompt_end: Array) -> Array:
        return np.asarray(
            np.where(self.log["is_chat"][rows] == 1, at_prompt_end, self.log["input_tokens"][rows]), np.int64
        )

    @cached_property
    def _depths_bytes(self) -> Array:
        return self.tree.weighted_depths(self.lengths)

    def _tokens_at_prompt_end(self, rows: Array, depths_bytes: Array) -> Array:
        """That node lies before the prompt's end if one piece holds both that and the start of the reply."""
        return np.asarray(self.log["input_tokens"][rows] * depths_bytes / self.log["prompt_bytes"][rows].clip(1))


class ChunkedPrompts(PromptStore):
    """Lengths may arrive before or after the prompts, so the tree counts chunks until the end."""

    dtype = np.uint32

    def __init__(self, log: RequestLog, number: int) -> None:
        super().__init__(log, number)
        self._chunks, self._tokens = np.empty(0, np.uint64), np.empty(0, np.int64)

    def add_lengths(self, chunks: Array, tokens: Array) -> None:
        self._chunks, self._tokens = np.append(self._chunks, chunks), np.append(self._tokens, tokens.astype(np.int64))

    def paths(self, rows: Array) -> Entries:
        chunks, firsts = np.unique(self._chunks, return_index=True)
        unknown_counts = self.tree.weighted_depths(lambda symbols: ~np.isin(symbols, chunks))
        if (has_unknown := self.depths_at("end", rows, unknown_counts) > 0).any():
            raise MrcError(
                f"{self.log.place(rows[has_unknown.argmax()])}: no side file gives the length of a chunk in this "
                "request. Give the trace together with its five side files, 1_sys_prompt.jsonl to 5_web_search.jsonl."
            )
        tokens = self._tokens[firsts]
        depths = self.tree.weighted_depths(lambda symbols: tokens[np.searchsorted(chunks, symbols)])
        self.log["system_tokens"][rows] = self.depths_at("system_end", rows, depths)
        return self.paths_by(rows, depths).head(self.log["input_tokens"][rows].astype(np.int64))


def token_depths(parents: Array, depths: Array, pinned: Array, tokens_per_byte: float) -> Array:
    """The depth of each node in tokens, from its depth in bytes. `pinned` is its logged count, or infinity.

    A node lies on the line from its parent to the nearest pinned node at or below it, and no deeper than any of them.
    """
    nearest = np.where(np.isfinite(pinned), np.arange(len(depths)), -1)
    tokens = _interpolate(parents, depths, np.argsort(depths, kind="stable"), pinned, nearest, tokens_per_byte)
    return np.ceil(tokens - 1e-6).astype(np.int64)


@kernel
def _interpolate(parents: Array, depths: Array, top_down: Array, pinned: Array, nearest: Array, ratio: float) -> Array:
    least, tokens = pinned.copy(), np.zeros(len(depths))
    for index in range(len(top_down) - 1, -1, -1):
        node = top_down[index]
        parent, pin = parents[node], nearest[node]
        if parent >= 0 and pin >= 0:
            least[parent] = min(least[parent], least[node])
            other = nearest[parent]
            if other < 0 or (depths[pin], pinned[pin]) < (depths[other], pinned[other]):
                nearest[parent] = pin
    for node in top_down:
        parent, pin = parents[node], nearest[node]
        if parent >= 0:
            rate = ratio if pin < 0 else (pinned[pin] - tokens[parent]) / (depths[pin] - depths[parent])
            tokens[node] = min(tokens[parent] + rate * (depths[node] - depths[parent]), least[node])
    return tokens
