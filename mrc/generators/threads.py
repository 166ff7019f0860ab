"""The turns of many conversations at once: what each turn does, how long it is and when it comes."""

from dataclasses import dataclass

import numpy as np

from mrc.generators.dice import Dice, Flags, Floats, Ints
from mrc.generators.history import APPEND, EDIT, OPEN, REGENERATE
from mrc.generators.keys import SHARE, impossible, key
from mrc.generators.spread import GAPS, LENGTHS, NONZERO_LENGTHS, TURNS, Spread


@dataclass(frozen=True, kw_only=True)
class Dialogue:
    """The keys that conversations and their sub-agents have in common."""

    turns: Spread = key(TURNS, "requests in a conversation", Spread.fixed(1))
    first_tokens: Spread | None = key(NONZERO_LENGTHS, "length of the first message; without it, as any other", None)
    message_tokens: Spread = key(NONZERO_LENGTHS, "length of a message or tool result")
    reply_tokens: Spread = key(LENGTHS, "length of a reply")
    think_s: Spread = key(GAPS, "time from one request of a conversation to the next", Spread.fixed(30))
    pause_share: float = key(SHARE, "share of follow-ups that come after a pause, in place of `think`", 0.0)
    pause_s: Spread = key(GAPS, "length of a pause", Spread.fixed(3600))
    edit: float = key(SHARE, "share of follow-ups that replace the last message", 0.0)
    regenerate: float = key(SHARE, "share of follow-ups that repeat the last prompt", 0.0)
    restart: float = key(SHARE, "share of follow-ups that drop the history and send a first message", 0.0)

    def check(self, where: str) -> None:
        left = 1.0
        for name in ("edit", "regenerate", "restart"):
            if (share := getattr(self, name)) > left + 1e-9:
                rule = "small enough that edit, regenerate and restart sum to at most 1"
                raise impossible(f"{where}.{name}", share, rule, round(left, 9))
            left -= share

    def gaps_s(self, dice: Dice) -> Floats:
        gaps_s = self.think_s.draw(dice, "think")
        paused = np.flatnonzero(dice.chance("pauses", self.pause_share))
        gaps_s[paused] = self.pause_s.draw(dice[paused], "pause")
        return gaps_s


def latest(is_marked: Flags) -> Ints:
    """For each row, the last marked row up to it."""
    return np.maximum.accumulate(np.where(is_marked, np.arange(len(is_marked)), 0))


def places_within(counts: Ints) -> tuple[Ints, Ints]:
    """For groups of `counts` adjacent rows, each row's group and its place in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


class Threads:
    """One row per turn, thread after thread."""

    def __init__(self, dialogue: Dialogue, dice: Dice, luck: Floats, context: float) -> None:
        counts = np.rint(dialogue.turns.at(luck)).astype(np.int64)
        self.last_rows = np.cumsum(counts) - 1
        self.thread, self.turn = places_within(counts)
        self.dice = dice = dice[self.thread].numbered(self.turn)

        bounds = np.cumsum([dialogue.restart, dialogue.edit, dialogue.regenerate])
        actions = np.array([OPEN, EDIT, REGENERATE, APPEND], np.int8)
        self.action = actions[np.searchsorted(bounds, dice.uniform("action"))]
        self.action[self.turn == 0] = OPEN

        self.message_tokens = dialogue.message_tokens.draw_whole(dice, "message", context)
        if dialogue.first_tokens:
            # An edited first message is still a first message.
            firsts = np.flatnonzero(self.action[latest(self.action <= APPEND)] == OPEN)
            self.message_tokens[firsts] = dialogue.first_tokens.draw_whole(dice[firsts], "first", context)
        np.maximum(self.message_tokens, 1, out=self.message_tokens)
        self.reply_tokens = dialogue.reply_tokens.draw_whole(dice, "reply")

        #: The time since the thread's previous turn, or since its start.
        self.gap_s = dialogue.gaps_s(dice)

    def elapsed_s(self) -> Floats:
        """The time since each thread's start."""
        # Whole microseconds add up exactly, whichever threads share the batch. Overflow cancels in the difference.
        gap_us = np.rint(self.gap_s * 1e6).astype(np.uint64)
        total_us = np.cumsum(gap_us)
        return np.asarray((total_us - (total_us - gap_us)[self.turn == 0][self.thread]) / 1e6)
