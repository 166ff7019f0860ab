"""The sharing that lengths and conversation ids imply."""

import numpy as np

from mrc.trace.entries import Entries
from mrc.trace.types import Array


def paths_from_lengths(
    conversations: Array, spaces: Array, time_s: Array, input_tokens: Array, output_tokens: Array
) -> Entries:
    """A turn repeats the previous prompt if it is as long, and the previous reply too if it has room for both.

    Rows whose conversation is NaN get empty paths.
    """
    rows = np.flatnonzero(~np.isnan(conversations))
    rows = rows[np.lexsort((np.nan_to_num(time_s[rows]), spaces[rows], conversations[rows]))]
    prompt, reply = input_tokens[rows].astype(np.int64), np.nan_to_num(output_tokens[rows]).astype(np.int64)
    continues = np.zeros(len(rows), bool)
    continues[1:] = (np.diff(conversations[rows]) == 0) & (np.diff(spaces[rows]) == 0) & (np.diff(prompt) >= 0)
    is_repeated = np.zeros(len(rows), bool)
    is_repeated[:-1] = continues[1:] & (prompt[1:] >= (prompt + reply)[:-1])
    chains = np.stack([np.cumsum(~continues), len(rows) + 1 + np.arange(len(rows))], axis=1)
    tokens = np.stack([prompt + reply * is_repeated, reply * ~is_repeated], axis=1)
    order = np.argsort(rows)
    return Entries(np.repeat(rows[order], 2), chains[order].ravel(), tokens[order].ravel())
