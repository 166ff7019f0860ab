"""Prompts given as ids of chunks of unequal length."""

import numpy as np

from mrc.errors import MrcError
from mrc.ingest.trace.requests import PromptStore, RequestLog
from mrc.trace.entries import Entries
from mrc.trace.types import Array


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
