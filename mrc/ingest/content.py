"""One input file, seen in whichever way a format needs: bytes, lines, or batches of records."""

import io
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrc.errors import MrcError
from mrc.ingest.batch import Batch, FileState
from mrc.ingest.json_records import Layout, json_layout, json_records
from mrc.ingest.options import ReadOptions
from mrc.ingest.report import Report
from mrc.ingest.sources import DamagedFileError, Source
from mrc.ingest.text import text_encoding, text_head, text_lines, text_pieces

if TYPE_CHECKING:
    from mrc.ingest.delimited import Dialect

_SAMPLED_ROWS = 5


class Content:
    """`head`, `schema`, `dialect` and `sample` may be looked at freely. The rest can be read once, in one way."""

    def __init__(self, source: Source, options: ReadOptions, report: Report, table: pa.Table | None = None) -> None:
        self.source, self.name = source, source.name
        self.file = FileState(source, options, report)
        self._table = table
        self.is_table = table is not None or source.head.startswith(b"PAR1")
        #: None unless the file is text.
        self.encoding = None if self.is_table else text_encoding(source.head)
        #: The start of a text file.
        self.head = text_head(source, self.encoding) if self.encoding else b""
        if self.is_table:
            source.unit = "row"

    @classmethod
    def of_table(cls, table: pa.Table, name: str, index: int, options: ReadOptions, report: Report) -> "Content":
        return cls(Source(name, io.BytesIO(), (index,)), options, report, table)

    @property
    def is_binary(self) -> bool:
        return not self.is_table and self.encoding is None

    @property
    def is_empty(self) -> bool:
        return self.encoding is not None and not self.head.strip() and len(self.source.head) < 1 << 20

    @cached_property
    def json_layout(self) -> Layout | None:
        return json_layout(self.head)

    @cached_property
    def dialect(self) -> "Dialect | None":
        """How the rows are written, if the file is text and not JSON."""
        if self.encoding is None or self.json_layout:
            return None
        from mrc.ingest.delimited import sniff

        return sniff(self.head, list(self.file.columns.values()), one_column=self.file.options.format == "keys")

    @cached_property
    def _parquet(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(self.source.path or pa.BufferReader(self.source.read()))
        except (pa.ArrowException, OSError) as error:
            raise self._damaged_parquet(error) from error

    @property
    def schema(self) -> pa.Schema:
        return self._parquet.schema_arrow if self._table is None else self._table.schema

    def table(self) -> pa.Table:
        try:
            return self._parquet.read() if self._table is None else self._table
        except (pa.ArrowException, OSError) as error:
            raise self._damaged_parquet(error) from error

    def _damaged_parquet(self, error: Exception) -> DamagedFileError:
        return DamagedFileError(f"{self.name}: the Parquet file is truncated or damaged: {error}")

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        """(number of the first line, whole lines)."""
        return text_pieces(self.source, self._text_encoding(), self.file.report)

    def lines(self) -> Iterator[tuple[int, bytes]]:
        return text_lines(self.source, self._text_encoding(), self.file.report)

    def _text_encoding(self) -> str:
        if self.encoding is None:
            raise MrcError(f"{self.name}: the file is binary, but the format is text.")
        return self.encoding

    @cached_property
    def sample(self) -> Batch:
        """Enough of the first records to tell the format."""
        if self.json_layout or self.is_table:
            return next(self._stream, None) or Batch(self.file, [], [])
        if self.dialect is None:
            return Batch(self.file, [], [])
        names = self.dialect.names
        rows = [dict(zip(names, cells, strict=False)) for cells in self.dialect.sample[:_SAMPLED_ROWS]]
        lines = range(self.dialect.first_line, self.dialect.first_line + len(rows))
        return Batch(self.file, lines, pa.Table.from_pylist(rows, pa.schema([(name, pa.string()) for name in names])))

    def name_columns(self, **names: str) -> None:
        """Say what a format calls some fields. Names that the file lacks, or that the user has given, are left."""
        for field, name in names.items():
            if self.sample.has_column(name) or (name.isdecimal() and int(name) <= len(self.sample.names)):
                self.file.columns.setdefault(field, name)

    def batches(self) -> Iterator[Batch]:
        for field, name in self.file.options.columns().items():
            # In JSON the name may be that of a field deeper down, which the format brings to the top.
            if not self.sample.has(field) and not (self.json_layout and name.rpartition(".")[2].encode() in self.head):
                known = ", ".join(self.sample.names[:30])
                raise MrcError(f"{self.name}: --column {field}={name}: there is no such column. It has: {known}.")
        # The sample of a delimited file is a copy of its first rows. Any other was taken from the stream.
        return filter(len, self._stream if self.dialect else chain([self.sample], self._stream))

    @cached_property
    def _stream(self) -> Iterator[Batch]:
        if self.is_table:
            return self._table_batches()
        if self.json_layout and self.encoding:
            found = json_records(self.source, self.encoding, self.json_layout, self.file.report)
            return (Batch(self.file, lines, records) for lines, records in found)
        from mrc.ingest.delimited import delimited_tables

        pieces = self.pieces()
        assert self.dialect is not None
        self.file.delimiter = self.dialect.delimiter
        tables = delimited_tables(pieces, self.dialect, self.source, self.file.report)
        return (Batch(self.file, lines, table) for lines, table in tables)

    def _table_batches(self) -> Iterator[Batch]:
        # Nested columns pass through Python lists, so their batches are kept small.
        rows = 256 if any(pa.types.is_nested(field.type) for field in self.schema) else 1 << 16
        first_row = 1
        try:
            for batch in self._parquet.iter_batches(rows) if self._table is None else self._table.to_batches(rows):
                yield Batch(self.file, np.arange(first_row, first_row + len(batch)), pa.Table.from_batches([batch]))
                first_row += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged_parquet(error) from error
