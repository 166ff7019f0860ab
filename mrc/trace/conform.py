"""Checking a table against a trace schema, whoever wrote it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mrc.errors import MrcError
from mrc.trace.schema import ALL_OR_NOTHING, LABEL, LATEST_TIME_S, MOST_TOKENS, NEVER_NEGATIVE, PATH


def conform(table: pa.Table, schema: pa.Schema, origin: str) -> pa.Table:
    """`table` with the schema's types and in time order. Empty optional columns go; unknown columns stay."""
    conformed = checked_columns(table, schema, origin)
    if "time_s" in conformed.column_names:
        time_s = conformed["time_s"].to_numpy()
        if np.any(time_s[1:] < time_s[:-1]):
            conformed = conformed.take(np.argsort(time_s, kind="stable"))
    return conformed


def checked_columns(table: pa.Table, schema: pa.Schema, origin: str, first_row: int = 0) -> pa.Table:
    """The same in any order, for a table that comes after `first_row` rows of its file."""
    if table.num_rows == 0:
        raise MrcError(f"{origin}: the trace has no rows.")
    if len(set(table.column_names)) < table.num_columns:
        raise MrcError(f"{origin}: two columns have the same name.")
    columns = {}
    for field in schema:
        if field.name not in table.column_names:
            if not field.nullable:
                raise MrcError(f"{origin}: the trace has no {field.name!r} column.")
        elif not field.nullable or table[field.name].null_count < table.num_rows:
            columns[field.name] = _checked(_cast(table[field.name], field, origin), field, origin, first_row)
    columns |= {name: table[name] for name in table.column_names if name not in schema.names}
    return pa.table(columns)


def _cast(column: pa.ChunkedArray, field: pa.Field, origin: str) -> pa.ChunkedArray:
    try:
        if column.type == field.type:
            return column
        if pa.types.is_dictionary(column.type):
            return _cast(pa.chunked_array([without_dictionary(chunk) for chunk in column.chunks]), field, origin)
        if field.type == LABEL:
            return column.cast(pa.string()).dictionary_encode()
        if field.name == "key" and not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            return column.cast(pa.large_string())
        if field.name == "key" and column.type == pa.uint64() and (pc.max(column).as_py() or 0) >= 2**63:
            return column
        if field.name == "time_s" and pa.types.is_temporal(column.type):
            ticks_per_s = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
            return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), ticks_per_s)
        return column.cast(field.type)
    except (pa.ArrowException, AttributeError) as error:
        raise MrcError(f"{origin}: column {field.name!r} is {column.type}, not {field.type}: {error}") from error


def without_dictionary(chunk: pa.DictionaryArray) -> pa.Array:
    # Arrow cannot gather from the string views that Polars writes.
    values = chunk.dictionary
    return (values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values).take(chunk.indices)


def _checked(column: pa.ChunkedArray, field: pa.Field, origin: str, first_row: int) -> pa.ChunkedArray:
    def refuse(is_bad: pa.ChunkedArray, problem: str) -> None:
        if pc.any(is_bad).as_py():
            raise MrcError(f"{origin}, row {first_row + pc.index(is_bad, True).as_py() + 1}: {field.name} {problem}.")

    if column.null_count and (not field.nullable or field.name in ALL_OR_NOTHING):
        refuse(column.is_null(), "is missing")
    if field.name in NEVER_NEGATIVE:
        refuse(pc.less(column, 0), "is negative")
    if field.name.endswith("_tokens"):
        refuse(pc.greater(column, MOST_TOKENS), f"is above {MOST_TOKENS:,}")
    if field.name in ("time_s", "cost"):
        refuse(pc.invert(pc.is_finite(column)), "is not a finite number")
    if field.name in ("time_s", "think_s"):
        refuse(pc.greater(pc.abs(column), LATEST_TIME_S), "is too large to be in seconds")
    if field.type == PATH:
        entries = pc.list_flatten(column)
        tokens = pc.struct_field(entries, "tokens")
        in_range = pc.and_(pc.greater_equal(tokens, 0), pc.less_equal(tokens, MOST_TOKENS))
        is_whole = pc.and_(pc.struct_field(entries, "chain").is_valid(), in_range.fill_null(False))
        if (entry := pc.index(is_whole, False).as_py()) >= 0:
            row = first_row + pc.list_parent_indices(column)[entry].as_py() + 1
            raise MrcError(f"{origin}, row {row}: a path entry needs a chain and 0 to {MOST_TOKENS:,} tokens.")
    return column
