"""Alibaba's Qwen-Bailian traces: seconds, ids that hash the content of 16 tokens, and each turn's parent."""

import numpy as np

from mrc.ingest.formats.mooncake import Mooncake
from mrc.ingest.job import ReadJob
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.content import Content
from mrc.trace.types import Array


class Bailian(Mooncake):
    marks = ("parent_chat_id", "input_tokens")
    time_unit, usual_block_tokens = "s", 16

    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        self._rows: list[Array] = []
        self._parents: list[Array] = []

    def read(self, content: Content) -> None:
        content.name_columns(**{"class": "type", "conversation": "chat_id"})
        super().read(content)

    def added(self, batch: RecordBatch, rows: Array, scope: object) -> None:
        codes, names = batch.labels("parent_chat_id")
        keys = [None if name in (None, "-1") else (scope, name) for name in names]
        self._rows.append(rows)
        self._parents.append(np.array([self.job.requests.code("conversation", key) for key in keys])[codes[batch.ok]])

    def finish(self) -> None:
        """Each turn has an id of its own. Its conversation is the earliest turn that it leads back to."""
        super().finish()
        if not self._rows:
            return
        rows, parents = np.concatenate(self._rows), np.concatenate(self._parents)
        conversations = self.job.requests["conversation"]
        is_named = ~np.isnan(conversations[rows])
        rows, parents = rows[is_named], parents[is_named]
        turns = conversations[rows].astype(np.int64)
        parents = np.where(np.isnan(parents), turns, parents).astype(np.int64)
        roots = np.arange(max(turns.max(initial=0), parents.max(initial=0)) + 1)
        roots[turns] = parents
        for _ in range(len(roots).bit_length()):
            roots = roots[roots]
        conversations[rows] = roots[turns]
