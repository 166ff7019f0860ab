"""What became of each request of a replay."""

import numpy as np
import pyarrow as pa

from mrc.fleet.loop.event_loop import DONE, FAILED, REFUSED, UNSENT
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.tiering import NodeGroup
from mrc.jit.arrays import Array

#: A warm-up that a policy preloads is not replayed, and the replay may end before the last of a warm-up does.
_STATUSES = {DONE: "served", FAILED: "failed", REFUSED: "refused", UNSENT: "skipped"}


def request_table(run: SimulationRun) -> pa.Table | None:
    """In the trace's order, with the warm-up. None for a trace of objects."""
    outcome, trace, params = run.outcome, run.workload.trace, run.params
    if outcome.prompts is None:
        return None
    count, requests, tokens = len(trace), outcome.requests, outcome.prompts.tokens
    is_scored, unknown = np.arange(count) >= run.workload.first_scored, np.full(count, -1)
    nodes, prefill_nodes = outcome.ranks // params.attention_ranks, unknown
    if requests is None:
        states = np.where(outcome.is_refused, REFUSED, np.where(is_scored | tokens.any(axis=(1, 2)), DONE, UNSENT))
        sent_s = unknown if run.workload.time_us is None else outcome.arrivals_s
        ttft_s, end_s, preemptions = unknown, unknown, np.zeros(count, np.int64)
        nodes, prefill_nodes = (unknown, nodes) if params.decode else (nodes, unknown)
    else:
        states, sent_s, end_s = requests["state"], requests["sent_s"], requests["finished_s"]
        ttft_s, preemptions = requests["first_token_s"] - sent_s, requests["preemptions"]
        nodes, prefill_nodes = requests["node"], requests["prefill_node"]

    def places(starts: Array, group: NodeGroup | None) -> Array:
        """A node that is started again has its old number."""
        return np.where(starts < 0, -1, group.schedule.places[starts]) if group and group.schedule else starts

    nodes, prefill_nodes = places(nodes, run.layout.decode), places(prefill_nodes, run.layout.prefill)

    def if_served(values: Array, kind: type) -> pa.Array:
        return pa.array(values.astype(kind), mask=(states != DONE) | (values < 0))

    names = pa.array([_STATUSES.get(state, "unfinished") for state in range(max(_STATUSES) + 1)])
    columns = {
        "sent_s": if_served(sent_s, np.float64),
        "ttft_s": if_served(ttft_s, np.float64),
        "end_s": if_served(end_s, np.float64),
        "node": if_served(nodes, np.int64),
        "input_tokens": trace.table["input_tokens"],
        "output_tokens": trace.numbers("output_tokens", np.int64),
        "hit_tokens": tokens[:, :-1].sum(axis=(1, 2), dtype=np.int64) * (states == DONE),
        "preemptions": np.ascontiguousarray(preemptions),
        "status": names.take(np.ascontiguousarray(states)),
        "scored": is_scored,
    }
    columns |= {"prefill_node": if_served(prefill_nodes, np.int64)} if params.decode else {}
    return pa.table(columns | ({"conversation": trace.table["conversation"]} if trace.has("conversation") else {}))
