"""mrc's own traces, with or without their metadata."""

from mrc.errors import MrcError
from mrc.ingest.job import Reader
from mrc.ingest.records.content import Content
from mrc.trace import from_table, is_trace_schema
from mrc.trace.parquet import is_bare_object_schema


class Native(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        if not content.is_table:
            return False
        schema = content.schema
        return is_trace_schema(schema) or (is_bare_object_schema(schema) and not content.file.columns)

    def read(self, content: Content) -> None:
        if not content.is_table:
            raise MrcError(f"{content.name}: the file is not Parquet.")
        trace = from_table(content.table(), content.name)
        stated = self.options.source_block_size
        if stated and (logged := getattr(trace, "hash_block_tokens", None)) not in (None, stated):
            raise MrcError(f"{content.name}: the trace was hashed at {logged} tokens a block, not the stated {stated}.")
        self.job.traces.append(trace)
