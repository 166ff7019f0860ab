"""The forward passes in a trace of experts, weights or decode-time KV. They say how many tokens it stands for."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.trace.columns import starts_run
from mrc.trace.routing import MOST_LAYERS
from mrc.trace.types import Array, ObjectTrace, Trace

_LOOP_CLASSES = {"expert", "weight", "kv"}
_PREFILL_NAMES = ("prefill", "prompt", "0")


@dataclass(frozen=True)
class Passes:
    #: The pass of each row, from 0 in order.
    of_row: Array
    #: Per pass.
    tokens: Array
    is_decode: Array

    def __len__(self) -> int:
        return len(self.tokens)


def is_token_loop(trace: Trace) -> bool:
    """Whether the rows are what the layers of a model read."""
    if not isinstance(trace, ObjectTrace) or not trace.has("layer"):
        return False
    return trace.has("step_tokens") or set(trace.labels("class")[1]) <= _LOOP_CLASSES


def is_decode_row(trace: Trace) -> Array:
    """A row without a phase counts as decode."""
    codes, names = trace.labels("phase")
    return np.asarray(np.array([(name or "").lower() not in _PREFILL_NAMES for name in names])[codes])


def find_passes(trace: ObjectTrace) -> Passes:
    """A pass ends where the layers start over. Without `step_tokens`, it has a token for each tenant in it."""
    steps = trace.numbers("step", np.int64) if trace.has("step") else np.arange(len(trace))
    firsts = np.flatnonzero(starts_run(steps))
    layers, is_decode = trace.numbers("layer", np.int64)[firsts], is_decode_row(trace)[firsts]
    # In a table from elsewhere, one layer may take several steps.
    has_a_step_per_layer = trace.has("step_tokens") or layers.min() == layers.max()
    begins = starts_run(is_decode)
    begins[1:] |= layers[1:] <= layers[:-1] if has_a_step_per_layer else layers[1:] < layers[:-1]
    of_row = np.repeat(np.cumsum(begins) - 1, np.diff(firsts, append=len(trace)))
    if trace.has("step_tokens"):
        tokens = trace.numbers("step_tokens", np.int64, 1)[firsts[begins]]
    else:
        tenants, names = trace.labels("tenant")
        tokens = np.bincount(np.unique(of_row * len(names) + tenants) // len(names))
    return Passes(of_row, tokens, is_decode[begins])


def in_batches(trace: ObjectTrace, batch: int) -> ObjectTrace:
    """Cut the decode passes into stretches, and run those side by side so that a pass has `batch` tokens.

    A prefill runs by itself, just before the token that follows it. Times are dropped.
    """
    passes = find_passes(trace)
    decoded = passes.tokens[passes.is_decode]
    if not len(decoded):
        raise MrcError(f"--batch regroups decode tokens, and {trace.origin} has none.")
    logged_batch = int(decoded.max())
    if batch % logged_batch:
        raise MrcError(
            f"--batch must be a multiple of {logged_batch}, the batch that {trace.origin} already has, not {batch}."
        )
    if batch > decoded.sum():
        raise MrcError(f"--batch {batch} is more than the {int(decoded.sum()):,} decode tokens of {trace.origin}.")
    if batch == logged_batch:
        return trace
    before = np.cumsum(passes.is_decode) - passes.is_decode
    slots = before % -(-len(decoded) // (batch // logged_batch))
    ranks = slots * (len(passes) + 1) + np.where(passes.is_decode, len(passes), np.arange(len(passes)))
    merged = np.unique(ranks, return_inverse=True)[1]
    layers = trace.numbers("layer", np.int64)
    places = merged[passes.of_row] * max(MOST_LAYERS, int(np.ptp(layers)) + 1) + layers
    order = np.argsort(places, kind="stable")
    tokens = np.bincount(merged, passes.tokens)[merged[passes.of_row[order]]]
    stale = [name for name in ("time_s", "step", "step_tokens") if trace.has(name)]
    table = trace.table.drop_columns(stale).take(order)
    table = table.append_column("step", pa.array(np.cumsum(starts_run(places[order])) - 1))
    return replace(trace, table=table.append_column("step_tokens", pa.array(tokens.astype(np.int32))))
