"""Traces as plain Parquet, with the format version in the metadata."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from mrc.errors import MrcError
from mrc.files import PathLike, atomic_output
from mrc.trace.caveats import from_first_release
from mrc.trace.columns import in_equal_pieces
from mrc.trace.schema import FORMAT_VERSION, METADATA_KEY, OBJECT_SCHEMA
from mrc.trace.types import ObjectTrace, PrefixTrace, Provenance, Trace
from mrc.warnings import ResultWarning

_ROWS_PER_GROUP = 1 << 19


class _Version(msgspec.Struct):
    format_version: int


class _Header(_Version):
    kind: str
    provenance: Provenance
    #: Beside the texts, where a release that knows no codes passes over them.
    warning_codes: list[str] = []


def write_trace(trace: Trace, output: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Write `trace` atomically, and never over one of `inputs`."""
    write_pieces([trace.table], trace.kind, trace.provenance, output, inputs)


def write_pieces(
    pieces: Iterable[pa.Table], kind: str, provenance: Provenance, output: PathLike, inputs: Iterable[PathLike] = ()
) -> None:
    """Write a trace that is never whole in memory: one or more tables with the same columns, in time order."""
    codes = [warning.code for warning in provenance.coded_warnings]
    header = msgspec.json.encode(_Header(FORMAT_VERSION, kind, provenance, codes), enc_hook=str)
    with atomic_output(output, inputs) as scratch, ExitStack() as opened:
        writer = None
        for group in in_equal_pieces(pieces, _ROWS_PER_GROUP):
            if writer is None:
                schema = group.schema.with_metadata({METADATA_KEY: header})
                # Trying a dictionary on numbers takes a third of the time, and saves no space.
                texts = [field.name for field in schema if not pa.types.is_primitive(field.type)]
                writer = pq.ParquetWriter(scratch, schema, compression="zstd", use_dictionary=texts)
                opened.enter_context(writer)
            writer.write_table(group)


def read_trace(source: PathLike | IO[bytes], origin: str | None = None) -> Trace:
    """Read a Parquet file in mrc's own columns. `origin` is what messages call it."""
    origin = origin or str(source)
    with parquet_faults(origin):
        table = pq.ParquetFile(source).read()
    return from_table(table, origin)


@contextmanager
def parquet_faults(origin: str, error_type: type[MrcError] = MrcError) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise error_type(
            f"{origin}: the Parquet file is truncated or damaged. Was a copy cut short? {error}"
        ) from error


def is_trace_schema(schema: pa.Schema) -> bool:
    """Whether a table is certainly one of mrc's traces. A bare `key` column is not proof: any key table has one."""
    return METADATA_KEY in (schema.metadata or {}) or {"path", "input_tokens"} <= set(schema.names)


def is_bare_object_schema(schema: pa.Schema) -> bool:
    """Other columns or types might mean something to the reader of key tables, and that one also cleans up keys."""
    return {"key"} < set(schema.names) <= set(OBJECT_SCHEMA.names) and all(
        field.type == OBJECT_SCHEMA.field(field.name).type or pa.types.is_dictionary(field.type) for field in schema
    )


def from_table(table: pa.Table, origin: str) -> Trace:
    """The trace in a table with mrc's columns, with or without its metadata."""
    kind, provenance = header_of(table.schema, origin)
    return (PrefixTrace if kind == "prefix" else ObjectTrace).build(table, provenance, origin)


def header_of(schema: pa.Schema, origin: str) -> tuple[str, Provenance]:
    """The kind of a trace, and where it came from."""
    stored = (schema.metadata or {}).get(METADATA_KEY)
    if stored is None:
        kind = "prefix" if {"path", "input_tokens"} <= set(schema.names) else "object"
        assumed = (
            f"{origin} has no mrc metadata. It is assumed to be of kind {kind}, in format version {FORMAT_VERSION}, "
            "with times in seconds. Any caveats from its conversion are lost."
        )
        return kind, Provenance(warnings=(ResultWarning("no-metadata", assumed),))
    header = _read_header(stored, origin)
    codes, texts = header.warning_codes, map(str, header.provenance.warnings)
    has_codes = len(codes) == len(header.provenance.warnings)
    warnings = map(ResultWarning, codes, texts) if has_codes else map(from_first_release, texts)
    return header.kind, msgspec.structs.replace(header.provenance, warnings=tuple(warnings))


def _read_header(stored: bytes, origin: str) -> _Header:
    try:
        version = msgspec.json.decode(stored, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise MrcError(
                f"{origin}: the trace has format version {version}, and this mrc reads up to {FORMAT_VERSION}. "
                "Upgrade mrc."
            )
        return msgspec.json.decode(stored, type=_Header)
    except msgspec.DecodeError as error:
        raise MrcError(f"{origin}: the trace's metadata is damaged: {error}.") from error
