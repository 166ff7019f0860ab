"""A trace read a piece at a time, so that it is never whole in memory."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mrc.errors import MrcError
from mrc.trace.columns import in_equal_pieces, starts_run, with_column
from mrc.trace.conform import checked_columns
from mrc.trace.parquet import header_of, is_bare_object_schema, is_trace_schema, parquet_faults
from mrc.trace.schema import ALL_OR_NOTHING
from mrc.trace.types import Array, ObjectTrace, PrefixTrace, Provenance, Trace

PIECE_ROWS = 1 << 17


class NotStreamableError(MrcError):
    """A job that needs its trace whole in memory."""


class UnsortedError(NotStreamableError):
    """Rows that are not in time order."""


@dataclass(frozen=True)
class Pieces:
    kind: str
    provenance: Provenance
    origin: str
    columns: list[str]
    row_count: int
    #: The entries of all paths.
    entry_count: int
    _read: Callable[[list[str]], Iterator[pa.RecordBatch]]

    @classmethod
    def of_file(cls, path: Path) -> "Pieces | None":
        """None unless it is a Parquet file in mrc's own columns. Only its footer is read."""
        try:
            with pq.ParquetFile(path) as file:
                schema, metadata = file.schema_arrow, file.metadata
        except (pa.ArrowException, OSError):
            return None
        if not (is_trace_schema(schema) or is_bare_object_schema(schema)) or not metadata.num_rows:
            return None

        def read(columns: list[str]) -> Iterator[pa.RecordBatch]:
            with parquet_faults(str(path)), pq.ParquetFile(path, pre_buffer=False) as file:
                yield from file.iter_batches(PIECE_ROWS, columns=columns, use_threads=False)

        leaves = [index for index in range(metadata.num_columns) if metadata.schema.column(index).name == "chain"]
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        entry_count = sum(group.column(leaf).num_values for group in groups for leaf in leaves)
        return cls(*header_of(schema, str(path)), str(path), schema.names, metadata.num_rows, entry_count, read)

    @classmethod
    def of_trace(cls, trace: Trace) -> "Pieces":
        def read(columns: list[str]) -> Iterator[pa.RecordBatch]:
            yield from trace.table.select(columns).to_batches(PIECE_ROWS)

        entry_count = len(trace.paths()[1]) if isinstance(trace, PrefixTrace) else 0
        return cls(trace.kind, trace.provenance, trace.origin, trace.table.column_names, len(trace), entry_count, read)

    def read(self, columns: Collection[str] | None = None) -> Iterator[tuple[int, Trace]]:
        """Each checked piece, after the number of rows before it. No step lies in two pieces.

        A piece has those of `columns` that the trace has, or by default all.
        """
        first_row, held = 0, []
        trace_type = PrefixTrace if self.kind == "prefix" else ObjectTrace
        for table in self._checked(trace_type.schema, columns):
            held.append(table)
            starts = step_starts(table) if self.kind == "object" else None
            if starts is None or starts[-1] > 0:
                end = len(table) if starts is None else int(starts[-1])
                whole = _joined([*held[:-1], table.slice(0, end)])
                yield first_row, trace_type(whole, self.provenance, self.origin)
                first_row, held = first_row + len(whole), [] if starts is None else [table.slice(end)]
        if held:
            yield first_row, trace_type(_joined(held), self.provenance, self.origin)

    def _checked(self, schema: pa.Schema, columns: Collection[str] | None) -> Iterator[pa.Table]:
        if columns is not None:
            schema = pa.schema([field for field in schema if field.name in columns])
        names = [name for name in self.columns if columns is None or name in schema.names]
        first_row, last_time_s, filled = 0, -np.inf, None
        # Without a column, a piece would forget its length.
        batches = (pa.Table.from_batches([batch]) for batch in self._read(names or self.columns[:1]))
        # Pieces are of one length, so that no estimate depends on how a file is laid out.
        for batch in in_equal_pieces(batches, PIECE_ROWS):
            table = checked_columns(batch, schema, self.origin, first_row)
            present = {name for name in ALL_OR_NOTHING if name in table.column_names}
            if filled is not None and present != filled:
                name = min(present ^ filled)
                raise MrcError(f"{self.origin}, row {1 if name in present else first_row + 1}: {name} is missing.")
            if "time_s" in present:
                time_s = table["time_s"].to_numpy()
                if time_s[0] < last_time_s or np.any(time_s[1:] < time_s[:-1]):
                    row = first_row + np.argmax(np.diff(time_s, prepend=last_time_s) < 0) + 1
                    raise UnsortedError(
                        f"{self.origin} cannot be streamed: row {row} is earlier than the one before. Sort the file "
                        "by time_s, keeping the order of ties."
                    )
                last_time_s = time_s[-1]
            if "key" in table.column_names and table["key"].type == pa.uint64():
                # Another piece may have no key above int64, and has then been given that type.
                table = with_column(table, "key", table["key"].to_numpy().view("i8"))
            yield table
            first_row, filled = first_row + len(batch), present


def step_starts(table: pa.Table) -> Array | None:
    """The first row of each step, or None without a `step` column."""
    return np.flatnonzero(starts_run(table["step"].to_numpy())) if "step" in table.column_names else None


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")
