"""Rows of lengths and block hashes: Mooncake's traces, and the logs that are shaped like them."""

from typing import ClassVar

import numpy as np

from mrc.errors import MrcError
from mrc.ingest.job import Reader, ReadJob
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.clock import with_times
from mrc.ingest.records.content import Content
from mrc.trace.types import Array


class Mooncake(Reader):
    """Milliseconds, and chained ids that include the partial block."""

    marks: ClassVar[tuple[str, ...]] = ("hashes",)
    time_unit: ClassVar[str] = "ms"
    usual_block_tokens: ClassVar[int] = 512

    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        self._numbered_from_zero: list[str] = []

    def read(self, content: Content) -> None:
        sample = content.sample
        has_lengths = sample.has("input_tokens") or sample.has("block_size") or self.options.source_block_size
        if len(sample) and sample.has("hashes") and not has_lengths and "input_tokens" not in content.file.columns:
            raise MrcError(
                f"{sample.place(0)}: input_length is missing. Name the column of prompt lengths with "
                "--column input_tokens=NAME, or give the tokens per hash with --source-block-size."
            )
        content.name_columns(think_ms="delay")
        prompts, scope = self.job.hashed, self.job.id_scope(content)
        for index, batch in enumerate(with_times(content.batches(), self.time_unit)):
            rows, ids = prompts.add(batch, type(self).__name__, scope=scope, usual_block_tokens=self.usual_block_tokens)
            self.added(batch, rows, scope)
            if index == 0 and ids[:3].tolist() == [0, 1, 2]:
                self._numbered_from_zero.append(content.name)

    def added(self, batch: RecordBatch, rows: Array, scope: object) -> None:
        """Lets a related format read more from the sound records of `batch`, which became `rows`."""

    def finish(self) -> None:
        if len(self._numbered_from_zero) > 1 and self.options.ids is None:
            first, second = self._numbered_from_zero[:2]
            self.report.warn(
                "shared-ids-assumed",
                f"{first} and {second} both number their blocks from 0, and equal ids were taken to be the same block. "
                "If the files were made apart, that invents sharing: give --ids local.",
            )


class Bailian(Mooncake):
    """Alibaba's traces have ids that hash the content of one block alone, and name each turn's parent."""

    marks = ("parent_chat_id", "input_tokens")
    time_unit, usual_block_tokens = "s", 16

    def read(self, content: Content) -> None:
        content.name_columns(**{"class": "type", "conversation": "chat_id"})
        super().read(content)

    def added(self, batch: RecordBatch, rows: Array, scope: object) -> None:
        codes, names = batch.labels("parent_chat_id")
        keys = [None if name in (None, "-1") else (scope, name) for name in names]
        log = self.job.requests
        parents = np.array([log.code("conversation", key) for key in keys])[codes[batch.ok]]
        log["parent_turn"][rows] = np.where(np.isnan(parents), log["conversation"][rows], parents)

    def finish(self) -> None:
        """Each turn has an id of its own. Its conversation is the earliest turn that it leads back to."""
        super().finish()
        conversations, parents = self.job.requests["conversation"], self.job.requests["parent_turn"]
        rows = np.flatnonzero(~np.isnan(conversations + parents))
        turns, parents = conversations[rows].astype(np.int64), parents[rows].astype(np.int64)
        roots = np.arange(max(turns.max(initial=0), parents.max(initial=0)) + 1)
        roots[turns] = parents
        for _ in range(len(roots).bit_length()):
            roots = roots[roots]
        conversations[rows] = roots[turns]


class LmCache(Mooncake):
    """Unix seconds, and hex hashes of full chunks only."""

    marks = ("chunk_hashes",)
    time_unit, usual_block_tokens = "s", 256

    def read(self, content: Content) -> None:
        content.name_columns(quantization="dtypes", sharding="shapes")
        super().read(content)
