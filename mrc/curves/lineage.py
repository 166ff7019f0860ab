"""Which request continues which, for logs that do not name conversations. It looks only at earlier requests."""

from typing import NamedTuple

import numpy as np

from mrc.curves.runs import Runs
from mrc.jit import kernel
from mrc.jit.arrays import Array


class Lineage(NamedTuple):
    #: Numbered from 0 by first appearance.
    conversations: Array
    #: How many requests of the conversation came before.
    turns: Array
    #: The request before in the conversation, or -1.
    previous: Array
    #: The leading blocks that any earlier request had.
    known_blocks: Array


def trace_lineage(runs: Runs, stored_blocks: Array, logged: Array) -> Lineage:
    """`logged` has each request's conversation, numbered from 0, or -1.

    An unlogged request continues the one that last touched its deepest known block, if that request made the block
    or was a later turn too short to make any.
    """
    known_blocks = np.bincount(runs.step, runs.length, len(logged)).astype(np.int32)
    deepest = np.append(runs.step[1:] != runs.step[:-1], True)[: len(runs.step)]
    continues = np.full(len(logged), -1, np.int32)
    continues[runs.step[deepest]] = runs.previous_step[deepest]
    return Lineage(*_number(logged, continues, known_blocks, stored_blocks), known_blocks)


@kernel
def _number(logged: Array, continues: Array, known_blocks: Array, stored_blocks: Array) -> tuple[Array, Array, Array]:
    conversations, turns = np.zeros(len(logged), np.int32), np.zeros(len(logged), np.int32)
    latest = np.zeros(len(logged), np.int32)
    count = 0
    for request in range(len(logged)):
        before = int(continues[request])
        if before >= 0 and known_blocks[request] <= known_blocks[before]:
            was_short_turn = turns[before] > 0 and stored_blocks[before] == known_blocks[request]
            before = before if was_short_turn else -1
        if logged[request] >= 0:
            before = latest[logged[request]] - 1
            latest[logged[request]] = request + 1
        continues[request] = before
        if before < 0:
            conversations[request] = count
            count += 1
        else:
            conversations[request] = conversations[before]
            turns[request] = turns[before] + 1
    return conversations, turns, continues
