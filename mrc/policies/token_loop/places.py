"""Where each key lies in the model, and when each row comes. Any object trace has these, if only trivially."""

import numpy as np

from mrc.jit.arrays import Array
from mrc.policies import Setup
from mrc.policies.workload import ObjectWorkload

# Without passes, a round is this share of the cache's entries in accesses. Rescoring then costs a constant per access.
_ROUNDS_PER_FILL = 8


def _objects(setup: Setup) -> ObjectWorkload:
    assert isinstance(setup.workload, ObjectWorkload)
    return setup.workload


def rounds(setup: Setup) -> Array:
    """Per row, the number of its forward pass."""
    workload = _objects(setup)
    trace = workload.trace
    if workload.passes and (trace.has("step") or np.ptp(setup.column("layer"))):
        return workload.passes.of_row
    return np.arange(len(trace)) // max(1, setup.capacity // setup.typical_size // _ROUNDS_PER_FILL)


def first_rows(setup: Setup) -> Array:
    """Per key, the row that first uses it. A key that only a prefetcher knows takes that of its nearest neighbour."""
    steps, values = _objects(setup).steps, _objects(setup).key_values
    found = np.full(setup.key_count, -1)
    rows = np.flatnonzero(steps.previous < 0)
    found[steps.keys[rows]] = rows
    if values is None:
        return found
    used = np.flatnonzero(found >= 0)
    after = np.searchsorted(used, np.arange(len(found)))
    below, above = used[np.maximum(after - 1, 0)], used[np.minimum(after, len(used) - 1)]
    return np.asarray(found[np.where(values - values[below] <= values[above] - values, below, above)])


def groups(setup: Setup, *columns: str) -> Array:
    """Per key, its values in `columns` as one number from 0, in their order."""
    rows, numbers = first_rows(setup), np.zeros(setup.key_count, np.int64)
    for name in filter(setup.workload.trace.has, columns):
        values = setup.workload.trace.labels(name)[0] if name == "tenant" else setup.column(name)
        codes = np.unique(values[rows], return_inverse=True)[1]
        numbers = np.unique(numbers * (codes.max() + 1) + codes, return_inverse=True)[1]
    return numbers.astype(np.int32)


def positions(setup: Setup) -> Array:
    """Per key, its place in its sequence. Without that column, the key's own value."""
    identities = setup.workload.facts.identities
    if not setup.workload.trace.has("position"):
        return identities
    rows = first_rows(setup)
    return np.asarray(setup.column("position")[rows] + identities - identities[_objects(setup).steps.keys[rows]])
