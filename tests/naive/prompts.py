"""Generated prompts spelled out token by token."""

from itertools import count, takewhile

from mrc.generators.history import APPEND, EDIT, OPEN, REGENERATE


def common_length(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def sharing(sequences):
    """The length of the common prefix of every pair."""
    return [[common_length(first, second) for second in sequences] for first in sequences]


def spelled(path):
    return [(chain, index) for chain, tokens in path for index in range(tokens)]


def play(turns, rules):
    """For each turn: the prompt, the reply, and what a cache is left with."""
    fresh = count()

    def text(tokens):
        return [next(fresh) for _ in range(tokens)]

    played, history, message, reply = [], [], [], []
    for action, message_tokens, reply_tokens, room, is_moved in zip(*turns, strict=True):
        if action == REGENERATE:
            reply = text(min(reply_tokens, room - len(history + message)))
        else:
            repeated = reply if rules.repeated_share == 1 else text(int(len(reply) * rules.repeated_share))
            history = {OPEN: [], APPEND: history + message + repeated, EDIT: history}[action]
            reply = text(min(reply_tokens, room // 2))
            message = text(min(message_tokens, room - len(reply)))
            if len(history + message + reply) > room:
                history = text(min(len(history), int(room * rules.compacted_share), room - len(message + reply)))
            if is_moved:
                history = text(len(history))
        played.append((history + message, reply, history + message + (reply if rules.caches_replies else [])))
    return played


def rewrite(tokens, depth, version):
    return tokens[:depth] + [(version, token) for token in tokens[depth:]]
