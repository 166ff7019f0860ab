"""Rows of any table or JSON that hold a prompt as token ids or as text."""

from typing import Any

import msgspec
import numpy as np

from mrc.ingest.batch import Batch
from mrc.ingest.call import Call, token_ids
from mrc.ingest.clock import with_times
from mrc.ingest.content import Content
from mrc.ingest.fields import plain
from mrc.ingest.job import Reader
from mrc.ingest.report import BadRecordError
from mrc.trace.types import Array


class PromptRows(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        return sample.has("prompt") and not (sample.has("key") and plain(sample.name_of("prompt")) == "text")

    def read(self, content: Content) -> None:
        for batch in with_times(content.batches()):
            columns = _id_cells(batch), batch.values("prompt"), batch.cells("reply_tokens"), batch.values("reply")
            calls = [Call(line) for line in batch.lines.tolist()]
            for row, (ids, text, reply_ids, reply) in enumerate(zip(*columns, strict=True)):
                with batch.guard(row):
                    calls[row].prompt = _prompt(ids, text)
                    calls[row].reply_ids = token_ids(reply if isinstance(reply, list) else reply_ids)
                    calls[row].reply = reply if isinstance(reply, str) and reply else None
            self.job.calls.add(batch, calls)


class TokenRows(PromptRows):
    @staticmethod
    def matches(content: Content) -> bool:
        sample = content.sample
        return sample.has("tokens") and (not len(sample) or any(cell is not None for cell in _id_cells(sample)))


def _id_cells(batch: Batch) -> list[Any]:
    """A column named just `tokens` may hold counts."""
    cells = batch.cells("tokens")
    texts = (bytes(cell).decode() if isinstance(cell, msgspec.Raw) else str(cell) for cell in cells)
    holds_counts = plain(batch.name_of("tokens")) == "tokens" and all(text.isdecimal() for text in texts)
    return [None] * len(batch) if holds_counts else cells


def _prompt(ids: Any, text: Any) -> Array | str:
    prompt = token_ids(ids)
    if prompt is None:
        prompt = token_ids(text) if isinstance(text, list) else text
    if not isinstance(prompt, np.ndarray | str):
        raise BadRecordError("the row has no prompt, as text or as token ids")
    return prompt
