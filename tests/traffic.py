"""Traces written out by hand."""

import numpy as np
import pyarrow as pa

import mrc
from mrc.trace import path_column


def requests(times_s, paths, output_tokens=1, **columns):
    """Each path is a list of (chain, tokens)."""
    entries = np.array([entry for path in paths for entry in path], np.int64).reshape(-1, 2)
    offsets = np.cumsum([0, *map(len, paths)])
    return pa.table(
        {
            "time_s": np.asarray(times_s, float),
            "input_tokens": [sum(tokens for _, tokens in path) for path in paths],
            "output_tokens": np.full(len(paths), output_tokens),
            "path": path_column(offsets, entries[:, 0].copy(), entries[:, 1].copy()),
        }
        | columns
    )


def unshared(times_s, input_tokens, **columns):
    lengths = np.broadcast_to(input_tokens, len(times_s)).tolist()
    return requests(times_s, [[(chain, tokens)] for chain, tokens in enumerate(lengths)], **columns)


def poisson_s(rate, count, seed=0):
    return np.cumsum(np.random.default_rng(seed).exponential(1 / rate, count))


def simulated(trace, **options):
    return mrc.simulate(trace, **{"tipping": False} | options)


def by_name(rows, field, key="name"):
    return {row[key]: row[field] for row in rows}
