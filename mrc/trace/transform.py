"""Traces made from traces: fewer requests, more of them, other timing, less sharing."""

import heapq
from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.trace.caveats import NO_COMMON_CLOCK
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.types import Array, ObjectTrace, PrefixTrace, Trace

AnyTrace = TypeVar("AnyTrace", bound=Trace)


def run_at_once(trace: Trace, concurrency: int) -> PrefixTrace:
    """Start the conversations in turn, each when one of the `concurrency` running makes its last request."""
    if not isinstance(trace, PrefixTrace) or not trace.has("conversation"):
        raise MrcError(f"{trace.origin}: --concurrency needs conversations, and this trace names none.")
    numbers = _group_codes(trace, "conversation")
    conversations = np.unique(numbers, return_inverse=True)[1]
    order = np.argsort(conversations, kind="stable")
    firsts = np.flatnonzero(np.diff(conversations[order], prepend=-1))
    # Without times, conversations take turns.
    clock = trace.numbers("time_s", np.float64) if trace.has("time_s") else np.argsort(order).astype(np.float64)
    starts, ends = clock[order[firsts]], np.maximum.reduceat(clock[order], firsts)
    free_at = [0.0] * min(concurrency, len(firsts))
    lengths = (ends - starts + (not trace.has("time_s"))).tolist()
    moved = np.array([heapq.heapreplace(free_at, free_at[0] + length) for length in lengths])
    clock = clock - starts[conversations] + moved[conversations]
    table = _with_column(trace.table, "time_s", clock) if trace.has("time_s") else trace.table
    warnings = tuple(warning for warning in trace.provenance.warnings if warning != NO_COMMON_CLOCK)
    provenance = msgspec.structs.replace(trace.provenance, warnings=warnings)
    return PrefixTrace(table.take(np.lexsort((conversations, clock))), provenance, trace.origin)


def isolate(trace: Trace, column: str, public_prefix: str | int | None = None) -> Trace:
    """Let only rows with the same value in `column` share, except within the first `public_prefix` tokens."""
    if not trace.has(column):
        raise MrcError(
            f"{trace.origin}: --isolate {column} needs a {column} for each request, and this trace has none. "
            f"If the log has one under another name, give --column {column}=NAME."
        )
    owners = _group_codes(trace, column)
    if isinstance(trace, ObjectTrace):
        if public_prefix is not None:
            raise MrcError(f"{trace.origin}: --public-prefix needs prompts, and this trace has keys.")
        keys = first_seen_ids(trace.table["key"].combine_chunks().dictionary_encode().indices.to_numpy(), owners)
        return replace(trace, table=_with_column(trace.table, "key", keys))
    if public_prefix != "system":
        depths = np.full(len(trace), min(int(public_prefix or 0), 2**31))
    elif trace.has("system_tokens"):
        depths = trace.numbers("system_tokens", np.int64)
    else:
        raise MrcError(
            f"{trace.origin}: the log does not show where system prompts end. Give --public-prefix a number of tokens."
        )
    paths = Entries.of(trace).privatised(depths, owners)
    return replace(trace, table=_with_column(trace.table, "path", paths.column(len(trace))))


def _group_codes(trace: Trace, column: str) -> Array:
    """Rows with no tenant are one tenant. A row with no conversation is a conversation by itself."""
    if column != "conversation":
        return trace.labels(column)[0].astype(np.int64)
    numbers = np.unique(trace.numbers(column, np.int64), return_inverse=True)[1]
    return np.where(trace.table[column].is_null().to_numpy(), len(trace) + np.arange(len(trace)), numbers)


def _with_column(table: pa.Table, name: str, values: Array | pa.Array) -> pa.Table:
    column = pa.array(values) if isinstance(values, np.ndarray) else values
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)
