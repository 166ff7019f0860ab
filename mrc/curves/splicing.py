"""Comparing each path with an earlier one, and rebuilding paths so that they share more of it."""

import numpy as np

from mrc.jit import kernel
from mrc.jit.arrays import Array

#: (offsets, chains, tokens), as `PrefixTrace.paths` gives them.
Paths = tuple[Array, Array, Array]


def common_prefixes(paths: Paths, models: Array) -> tuple[Array, Array, Array]:
    """Per row: the tokens that it shares with its model (-1 for none), and the chain that each of them goes on in."""
    found = np.zeros((3, len(models)), np.int64)
    _compare(*paths, models.astype(np.int64), found)
    return found[0], found[1], found[2]


@kernel
def _compare(offsets: Array, chains: Array, tokens: Array, models: Array, found: Array) -> None:
    for row in range(len(models)):
        if models[row] < 0:
            continue
        at, in_model = offsets[row], offsets[models[row]]
        is_level = True
        while (
            is_level
            and at < offsets[row + 1]
            and in_model < offsets[models[row] + 1]
            and chains[at] == chains[in_model]
        ):
            common = min(tokens[at], tokens[in_model])
            found[0, row] += common
            is_level = tokens[at] == tokens[in_model]
            at, in_model = at + (tokens[at] == common), in_model + (tokens[in_model] == common)
        found[1, row] = chains[at] if at < offsets[row + 1] else -1
        found[2, row] = chains[in_model] if in_model < offsets[models[row] + 1] else -1


def splice_prefixes(paths: Paths, models: Array, shared_tokens: Array, is_chosen: Array) -> Paths:
    """Give each chosen row, and each whose model was rebuilt, the first `shared_tokens` of its model's new path.

    The rest of such a row is new text. Lengths stay as they are.
    """
    offsets, chains, tokens = paths
    numbers = np.unique(chains, return_inverse=True)[1]
    return _splice(offsets, numbers, tokens, models.astype(np.int64), shared_tokens, is_chosen.copy())


@kernel
def _splice(
    offsets: Array, chains: Array, tokens: Array, models: Array, shared_tokens: Array, is_rebuilt: Array
) -> Paths:
    new_offsets, entries = np.zeros(len(offsets), np.int64), np.zeros((2 * len(chains) + 1, 2), np.int64)
    # New chains are numbered from here by the row that began them. Only they may be lengthened.
    first_new, reached, end = len(chains), np.zeros(len(models), np.int64), 0
    for row in range(len(models)):
        model = models[row]
        is_rebuilt[row] = model >= 0 and (is_rebuilt[row] or is_rebuilt[model])
        most = new_offsets[model + 1] - new_offsets[model] + 1 if is_rebuilt[row] else offsets[row + 1] - offsets[row]
        if end + most > len(entries):
            grown = np.zeros((2 * (end + most), 2), np.int64)
            for entry in range(end):
                grown[entry, 0], grown[entry, 1] = entries[entry, 0], entries[entry, 1]
            entries = grown
        left = 0
        for entry in range(offsets[row], offsets[row + 1]):
            left += tokens[entry]
            if not is_rebuilt[row]:
                entries[end, 0], entries[end, 1] = chains[entry], tokens[entry]
                end += 1
        if is_rebuilt[row]:
            wanted = min(left, shared_tokens[row])
            for entry in range(new_offsets[model], new_offsets[model + 1]):
                if wanted:
                    entries[end, 0], entries[end, 1] = entries[entry, 0], min(wanted, entries[entry, 1])
                    wanted, left, end = wanted - entries[end, 1], left - entries[end, 1], end + 1
            maker = entries[end - 1, 0] - first_new if end > new_offsets[row] else -1
            if left and maker >= 0 and reached[maker] == entries[end - 1, 1]:
                entries[end - 1, 1] = reached[maker] = reached[maker] + left
            elif left:
                entries[end, 0], entries[end, 1], reached[row] = first_new + row, left, left
                end += 1
        new_offsets[row + 1] = end
    return new_offsets, entries[:end, 0], entries[:end, 1]
