"""From a recipe to the rows of its trace."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mrc import memory, progress
from mrc.errors import MrcError
from mrc.generators.recipe import Recipe
from mrc.generators.token_loop import ModelWorkload
from mrc.generators.workload import RowBatch

# At the peak, with the copies that sorting and joining make.
_BYTES_PER_ROW, _BYTES_PER_DRAW = 250, 80


def tables(recipe: Recipe, origin: str) -> Iterator[pa.Table]:
    """The trace in pieces, in time order."""
    with progress.task("Generating", recipe.expected_rows) as advance:
        rows = 0
        for table in _pieces(recipe, origin):
            advance(rows := rows + len(table))
            yield table


def whole_table(recipe: Recipe, origin: str) -> pa.Table:
    first = next(pieces := _pieces(recipe, origin))
    needed_bytes = first.nbytes / len(first) * recipe.expected_rows
    memory.require(needed_bytes, f"{origin}: the trace", "Give an output file, to which it is streamed.")
    return pa.concat_tables([first, *pieces])


def _pieces(recipe: Recipe, origin: str) -> Iterator[pa.Table]:
    pieces = _untimed(recipe, recipe.token_loop, origin) if recipe.token_loop else _timed(recipe, origin)
    rows = 0
    for table in pieces:
        rows += len(table)
        if recipe.hash_block_tokens:
            table = table.append_column("hash_block_tokens", [np.full(len(table), recipe.hash_block_tokens, np.int32)])
        yield table
    if rows < (recipe.requests or 1):
        wanted = f"the {recipe.requests:,} asked for" if recipe.requests else "one in its duration"
        raise MrcError(f"{origin}: the traffic ends after {rows:,} rows, short of {wanted}. Raise its rate or `end`.")


def _untimed(recipe: Recipe, workload: ModelWorkload, origin: str) -> Iterator[pa.Table]:
    draws, _, prefill_rows = workload.extent(recipe.scale)
    needed_bytes = draws * _BYTES_PER_DRAW + prefill_rows * _BYTES_PER_ROW
    memory.require(needed_bytes, f"{origin}: one iteration", "Take fewer sequences, layers or prompt tokens.")
    rows_left = recipe.requests or math.inf
    for table in workload.tables(recipe.params_of(0), math.inf if recipe.requests else workload.tokens):
        yield table.slice(0, min(rows_left, len(table)))
        if (rows_left := rows_left - len(table)) <= 0:
            return


def _timed(recipe: Recipe, origin: str) -> Iterator[pa.Table]:
    streams = []
    for place, workload in enumerate(recipe.timed_workloads):
        params = recipe.params_of(place)
        rows = params.arrival_process(workload.arrivals).simultaneous_arrivals * workload.rows_per_arrival
        what = f"{origin}: workload[{place + 1}].arrivals: the {rows:,.0f} rows of one instant's arrivals"
        memory.require(rows * _BYTES_PER_ROW, what, "Take a smaller cohort or rate.")
        streams.append(workload.batches(params))
    return _in_time_order(streams, recipe.end_s, recipe.requests or math.inf)


def _in_time_order(streams: list[Iterator[RowBatch]], end_s: float, most_rows: float) -> Iterator[pa.Table]:
    """The first `most_rows` rows from time zero up to `end_s`. Ties keep the order in which they were made."""
    complete_s = [-math.inf] * len(streams)
    held: list[pa.Table] = []
    while most_rows > 0 and min(complete_s) < end_s:
        # Sorting only once the new rows outnumber the held ones keeps the work per row constant.
        wanted_rows = sum(map(len, held))
        while wanted_rows >= 0 and min(complete_s) < end_s:
            behind = complete_s.index(min(complete_s))
            batch = next(streams[behind], None)
            complete_s[behind] = batch.complete_s if batch else math.inf
            if batch:
                held.append(batch.rows)
                wanted_rows -= len(batch.rows)
        if not held:
            return
        # Only some workloads have the columns on tools. All have given a batch before any row is ready.
        table = pa.concat_tables(held, promote_options="default")
        time_s = table["time_s"].to_numpy()
        order = np.argsort(time_s, kind="stable")
        first, ready, last = np.searchsorted(time_s[order], [0, np.clip(min(complete_s), 0, end_s), end_s])
        last = int(min(last, first + most_rows))
        ready = min(ready, last)
        table = table.combine_chunks()
        held = [table.take(order[ready:last])]
        if ready > first:
            most_rows -= ready - first
            yield table.take(order[first:ready])
