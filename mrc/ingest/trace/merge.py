"""Several traces as one."""

from itertools import groupby

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.ingest.files.report import ReadReport
from mrc.ingest.trace.accesses import unify_keys
from mrc.trace import PrefixTrace
from mrc.trace.columns import with_column
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.schema import ALL_OR_NOTHING, OBJECT_SCHEMA, PREFIX_SCHEMA
from mrc.trace.types import Array

_YEAR_S = 365 * 86400


def merge_prefix_traces(traces: list[PrefixTrace], report: ReadReport) -> pa.Table:
    """Chains and conversations are local to a trace, so those of different traces stay apart."""
    report.warn(
        "traces-converted-apart",
        "Traces that were converted apart share nothing with one another, so sharing between them is lost. "
        "To keep it, convert their logs in one command.",
    )
    _require_same_columns([(trace.origin, trace.table) for trace in traces])
    firsts = np.cumsum([0, *map(len, traces)])
    parts = ((first + np.arange(len(trace)), Entries.of(trace)) for first, trace in zip(firsts, traces, strict=False))
    paths = Entries.side_by_side(parts).column(int(firsts[-1]))
    tables = _renumbered([trace.table.drop_columns("path") for trace in traces], "conversation")
    return _concatenated(tables, PREFIX_SCHEMA).append_column("path", paths)


def merge_accesses(parts: list[tuple[str, pa.Table]], report: ReadReport) -> pa.Table:
    """Keys mean the same in every file. Steps do not."""
    _require_same_columns(parts)
    keys = unify_keys([table["key"] for _, table in parts], report)
    files = [
        _concatenated([table.drop_columns("key") for _, table in batches], OBJECT_SCHEMA)
        for _, batches in groupby(parts, key=lambda part: part[0])
    ]
    others = _concatenated(_renumbered(files, "step") if len(files) > 1 else files, OBJECT_SCHEMA)
    return pa.table({"key": keys} | {name: others[name] for name in others.column_names})


def _require_same_columns(parts: list[tuple[str, pa.Table]]) -> None:
    for column in ALL_OR_NOTHING:
        names = {column in table.column_names: name for name, table in parts}
        if len(names) > 1:
            raise MrcError(f"{names[True]} has {column} and {names[False]} has not, so they cannot be one trace.")


def _renumbered(tables: list[pa.Table], column: str) -> list[pa.Table]:
    """The tables with values of `column` that no two of them have in common."""
    renumbered, used = [], 0
    for table in tables:
        if column in table.column_names:
            ids = first_seen_ids(table[column].fill_null(0).to_numpy())
            values = pa.array(ids + used, mask=table[column].is_null().to_numpy())
            table, used = with_column(table, column, values), used + int(ids.max()) + 1
        renumbered.append(table)
    return renumbered


def _concatenated(tables: list[pa.Table], schema: pa.Schema) -> pa.Table:
    """Columns that mrc does not know are left out, since their types may clash."""
    known = [[name for name in schema.names if name in table.column_names] for table in tables]
    selected = [table.select(names).replace_schema_metadata() for table, names in zip(tables, known, strict=True)]
    return pa.concat_tables(selected, promote_options="permissive")


def warn_of_different_clocks(time_s: Array, report: ReadReport) -> None:
    """`time_s` is in order."""
    if time_s[-1] - time_s[0] > _YEAR_S and np.diff(time_s).max() > _YEAR_S:
        report.warn(
            "time-gap",
            "The times have a gap of over a year. The inputs may count from different zeros, or some time is wrong; "
            "rent and TTLs depend on it.",
        )
