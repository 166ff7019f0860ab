"""mrc's own traces, with or without their metadata."""

import pyarrow as pa

from mrc.errors import MrcError
from mrc.ingest.content import Content
from mrc.ingest.job import Reader
from mrc.trace import from_table, is_trace_schema
from mrc.trace.schema import OBJECT_SCHEMA


class Native(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        if not content.is_table:
            return False
        schema = content.schema
        # Other columns might mean something to the reader of key tables, and that one also cleans up keys.
        is_bare_object_trace = {"key"} < set(schema.names) <= set(OBJECT_SCHEMA.names) and all(
            field.type == OBJECT_SCHEMA.field(field.name).type or pa.types.is_dictionary(field.type) for field in schema
        )
        return is_trace_schema(schema) or (is_bare_object_trace and not content.file.columns)

    def read(self, content: Content) -> None:
        if not content.is_table:
            raise MrcError(f"{content.name}: the file is not Parquet.")
        trace = from_table(content.table(), content.name)
        stated = self.job.options.source_block_size
        if stated and (logged := getattr(trace, "hash_block_tokens", None)) not in (None, stated):
            raise MrcError(f"{content.name}: the trace was hashed at {logged} tokens a block, not the stated {stated}.")
        self.job.traces.append(trace)
