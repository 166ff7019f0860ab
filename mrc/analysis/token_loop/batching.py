"""What a larger batch does to the bytes of experts per token, with and without grouping its tokens by expert."""

from dataclasses import replace

import numpy as np

from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload
from mrc.replay.runner import Cell, Runner
from mrc.results import Row
from mrc.trace import ObjectTrace
from mrc.trace.accesses import group_into_steps
from mrc.trace.columns import starts_run
from mrc.trace.passes import find_passes, in_batches

_BATCHES = (1, 2, 4, 8, 16, 32, 64)
_LEAST_PASSES = 4
# The table costs two replays a line, so a long trace gives it only its start.
_MOST_ROWS = 500_000
_KEPT_COLUMNS = ("step", "key", "size_bytes", "class", "layer", "phase", "step_tokens")


def describe_batching(trace: ObjectTrace, spec: PolicySpec, capacity_bytes: int, seed: int) -> list[Row]:
    """The same decode tokens in each batch size, from an empty cache. Empty unless the trace shows single tokens."""
    passes = find_passes(trace)
    rows = np.flatnonzero(passes.is_decode[passes.of_row])
    if not len(rows) or passes.tokens[passes.is_decode].max() > 1 or not trace.has("size_bytes"):
        return []
    rows = rows[passes.of_row[rows] <= passes.of_row[rows[:_MOST_ROWS][-1]]]
    table = trace.table.select(list(filter(trace.has, _KEPT_COLUMNS))).take(rows)
    table = table.drop_columns(list(filter(trace.has, ("step", "step_tokens"))))
    token, layer = passes.of_row[rows], trace.numbers("layer", np.int64)[rows]
    added = {"token": token, "step": np.cumsum(starts_run(token, layer)), "step_tokens": np.ones(len(rows), np.int32)}
    for name, values in added.items():
        table = table.append_column(name, [values])
    tokens, found = len(np.unique(token)), []
    for batch in (batch for batch in _BATCHES if batch * _LEAST_PASSES <= tokens):
        grouped = in_batches(replace(trace, table=table), batch)
        steps = np.cumsum(starts_run(grouped.numbers("step", np.int64), grouped.numbers("token", np.int64)))
        singly = replace(
            grouped, table=grouped.table.drop_columns(["step", "step_tokens"]).append_column("step", [steps])
        )
        row: Row = {"batch": batch, "tokens": tokens, "policy": spec.text, "capacity_bytes": capacity_bytes}
        for name, batched in (("grouped", grouped), ("ungrouped", singly)):
            workload = ObjectWorkload(*group_into_steps(batched))
            outcome = Runner(workload, None, seed).run(Cell(spec, capacity_bytes, True))
            sizes_bytes = workload.trace.numbers("size_bytes", np.int64)
            row[f"{name}_uncached_bytes_per_token"] = int(sizes_bytes.sum()) / tokens
            row[f"{name}_bytes_per_token"] = (int(sizes_bytes.sum(where=~outcome.hits)) + outcome.prefetched) / tokens
        found.append(row)
    return found if len(found) > 1 else []
