"""Putting the batches of several workloads in time order, holding only the rows that are still to come."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mrc.generators.workload import Batch


def in_time_order(streams: list[Iterator[Batch]], end_s: float, most_rows: float) -> Iterator[pa.Table]:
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
        table = pa.concat_tables(held)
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
