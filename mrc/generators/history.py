"""How the history of a dialogue grows, and the chains that hold it. Its turns are adjacent rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mrc.generators.rng import Flags, Ints
from mrc.jit import kernel

#: A turn starts an empty history, adds a message, replaces the last message, or asks for another reply to it.
OPEN, APPEND, EDIT, REGENERATE = range(4)


class Turns(NamedTuple):
    action: NDArray[np.int8]
    message_tokens: Ints
    reply_tokens: Ints
    #: The context limit, less what stands before the history. At least 2.
    room_tokens: Ints
    #: What stands before the history has changed, so nothing of the history is cached.
    is_moved: Flags


class HistoryRules(NamedTuple):
    #: The share of a reply that later prompts repeat.
    repeated_share: float
    #: The share of the room that a history is rewritten to when a turn would not fit.
    compacted_share: float
    caches_replies: bool


class History(NamedTuple):
    prompt_tokens: Ints
    reply_tokens: Ints
    #: Shaped (3, turns): the lasting history, a message that will be edited, and a reply that will not be repeated.
    #: The last two are leaves, so no path forks as its dialogue goes on.
    chains: Ints
    tokens: Ints
    chains_used: int


def grow(turns: Turns, rules: HistoryRules) -> History:
    """Play the turns. Chains are numbered from 0."""
    prompt_tokens, reply_tokens = np.empty((2, len(turns.action)), np.int64)
    chains, tokens = np.zeros((2, 3, len(turns.action)), np.int64)
    used = _grow(turns, rules, prompt_tokens, reply_tokens, chains, tokens)
    return History(prompt_tokens, reply_tokens, chains, tokens, used)


@kernel
def _grow(
    turns: Turns, rules: HistoryRules, prompt_tokens: Ints, reply_tokens: Ints, chains: Ints, tokens: Ints
) -> int:
    rows = len(turns.action)
    used = lasting = draft = history = message = reply = 0
    is_draft = False
    for row in range(rows):
        action, room = turns.action[row], turns.room_tokens[row]
        if action == REGENERATE:
            reply = min(turns.reply_tokens[row], room - history - message)
        else:
            if action == OPEN:
                history = 0
            elif action == APPEND:
                history += message + int(reply * rules.repeated_share)
            reply = min(turns.reply_tokens[row], room // 2)
            message = min(turns.message_tokens[row], room - reply)
            overflows = history + message + reply > room
            if overflows:
                history = min(history, int(room * rules.compacted_share), room - message - reply)
            if action == OPEN or overflows or turns.is_moved[row]:
                lasting = used
                used += 1
            ahead = row + 1
            while ahead < rows and turns.action[ahead] == REGENERATE:
                ahead += 1
            is_draft = ahead < rows and turns.action[ahead] == EDIT
            if is_draft:
                draft = used
                used += 1
        prompt_tokens[row], reply_tokens[row] = history + message, reply
        chains[0, row], tokens[0, row] = lasting, history if is_draft else history + message
        if is_draft:
            chains[1, row], tokens[1, row] = draft, message
        if rules.caches_replies:
            if rules.repeated_share < 1 or (row + 1 < rows and turns.action[row + 1] == REGENERATE):
                chains[2, row], tokens[2, row] = used, reply
                used += 1
            else:
                tokens[1 if is_draft else 0, row] += reply
    return used
