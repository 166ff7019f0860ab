"""A trace in which every prompt changes at one moment, as when a new system prompt or model goes live."""

from dataclasses import replace

import numpy as np

from mrc.trace.columns import with_column
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.transform import common_tokens, with_paths
from mrc.trace.types import Array, PrefixTrace

_WARMED_PREFIXES, _WARMING_S = 32, 60


def roll_out(trace: PrefixTrace, conversations: Array, at_s: float, warming_copies: int = 0) -> PrefixTrace:
    """To warm up, the new version of each of the most used shared prefixes is sent that many times, a minute before."""
    time_s = trace.numbers("time_s", np.float64)
    is_new = time_s >= at_s
    paths = Entries.of(trace).privatised(np.zeros(len(trace), np.int64), is_new.astype(np.int64))
    changed = with_paths(trace, paths)
    shared_tokens = common_tokens(paths, conversations) * is_new
    heads = paths.head(shared_tokens)
    if not (warming_copies and len(heads.rows)):
        return changed
    ends = np.flatnonzero(np.diff(heads.rows, append=-1))
    _, firsts, uses = np.unique(
        first_seen_ids(heads.chains[ends], heads.tokens[ends]), return_index=True, return_counts=True
    )
    samples = np.repeat(heads.rows[ends[firsts[np.argsort(-uses, kind="stable")[:_WARMED_PREFIXES]]]], warming_copies)
    rows = np.append(np.arange(len(trace)), samples)
    is_warming = np.arange(len(rows)) >= len(trace)
    table = changed.table.take(rows)
    lengths = np.where(is_warming, shared_tokens[rows], 2**62)
    columns = {
        "path": Entries.of(replace(changed, table=table)).head(lengths).column(len(rows)),
        "input_tokens": np.minimum(trace.numbers("input_tokens", np.int64)[rows], lengths),
        "output_tokens": trace.numbers("output_tokens", np.int64)[rows] * ~is_warming,
        "time_s": np.where(is_warming, max(time_s[0], at_s - _WARMING_S), time_s[rows]),
        "conversation": np.where(is_warming, len(trace) + np.arange(len(rows)), conversations[rows]),
    }
    for name, values in columns.items():
        table = with_column(table, name, values)
    return PrefixTrace.build(table, trace.provenance, trace.origin)
