"""The two trace types, their Arrow schemas and their Parquet files."""

from mrc.trace.parquet import from_table, is_trace_schema, read_trace, write_trace
from mrc.trace.types import ObjectTrace, PrefixTrace, Provenance, Trace, path_column

__all__ = [
    "ObjectTrace",
    "PrefixTrace",
    "Provenance",
    "Trace",
    "from_table",
    "is_trace_schema",
    "path_column",
    "read_trace",
    "write_trace",
]
