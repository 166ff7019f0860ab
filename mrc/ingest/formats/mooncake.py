"""Mooncake's traces: milliseconds, lengths, and chained ids per 512 tokens that include the partial block."""

from typing import ClassVar

from mrc.errors import MrcError
from mrc.ingest.job import Reader, ReadJob
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.records.clock import with_times
from mrc.ingest.records.content import Content
from mrc.trace.types import Array


class Mooncake(Reader):
    marks: ClassVar[tuple[str, ...]] = ("hashes",)
    time_unit: ClassVar[str] = "ms"
    usual_block_tokens: ClassVar[int] = 512

    def __init__(self, job: ReadJob) -> None:
        super().__init__(job)
        self._numbered_from_zero: list[str] = []

    def read(self, content: Content) -> None:
        from mrc.ingest.trace.hashed import HashedPrompts

        sample = content.sample
        has_lengths = sample.has("input_tokens") or sample.has("block_size") or self.job.options.source_block_size
        if len(sample) and sample.has("hashes") and not has_lengths and "input_tokens" not in content.file.columns:
            raise MrcError(
                f"{sample.place(0)}: input_length is missing. Name the column of prompt lengths with "
                "--column input_tokens=NAME, or give the tokens per hash with --source-block-size."
            )
        prompts, scope = self.job.requests.store(HashedPrompts), self.job.id_scope(content)
        for index, batch in enumerate(with_times(content.batches(), self.time_unit)):
            rows, ids = prompts.add(batch, type(self).__name__, scope=scope, usual_block_tokens=self.usual_block_tokens)
            self.added(batch, rows, scope)
            if index == 0 and ids[:3].tolist() == [0, 1, 2]:
                self._numbered_from_zero.append(content.name)

    def added(self, batch: RecordBatch, rows: Array, scope: object) -> None:
        """Lets a related format read more from the sound records of `batch`, which became `rows`."""

    def finish(self) -> None:
        if len(self._numbered_from_zero) > 1 and self.job.options.ids is None:
            first, second = self._numbered_from_zero[:2]
            self.job.report.warn(
                "shared-ids-assumed",
                f"{first} and {second} both number their blocks from 0, and equal ids were taken to be the same block. "
                "If the files were made apart, that invents sharing: give --ids local.",
            )
