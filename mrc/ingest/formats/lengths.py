"""Logs of token counts, with no prompts."""

from typing import ClassVar

from mrc.ingest.job import Reader
from mrc.ingest.records.clock import with_times
from mrc.ingest.records.content import Content


class Lengths(Reader):
    marks: ClassVar[tuple[str, ...]] = ("input_tokens",)
    time_unit: ClassVar[str | None] = None

    def read(self, content: Content) -> None:
        content.name_columns(**{"class": "log_type"})
        log = self.job.requests
        for batch in with_times(content.batches(), self.time_unit):
            log.add(batch, log.read_fields(batch, needs_length=True))


class Azure(Lengths):
    marks = ("ContextTokens",)


class BurstGpt(Lengths):
    marks = ("Request tokens",)
    time_unit = "s"
