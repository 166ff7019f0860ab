"""The turns of many conversations at once: what each turn does, how long it is and when it comes."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from mrc.generators.distribution import Gap, Length, NonzeroLength, TurnCount
from mrc.generators.history import APPEND, EDIT, OPEN, REGENERATE
from mrc.generators.keys import LONGEST_S, RecipeTable, Share, check_shares
from mrc.generators.rng import Flags, Floats, Rng
from mrc.trace.columns import latest, places_within

# Longer than any lead-in and trace together.
_NEVER_S = 3 * LONGEST_S


class Dialogue(RecipeTable, frozen=True, kw_only=True):
    """The keys that conversations and their sub-agents have in common."""

    turns: Annotated[TurnCount, Meta(description="requests in a conversation")] = TurnCount(1)
    first_tokens: Annotated[NonzeroLength | None, Meta(description="first message's length; otherwise as any")] = None
    message_tokens: Annotated[NonzeroLength, Meta(description="message or tool result length")]
    reply_tokens: Annotated[Length, Meta(description="reply length")]
    think_s: Annotated[Gap, Meta(description="wait after a reply; in `time_s` replies take no time")] = Gap("30s")
    pause_share: Annotated[Share, Meta(description="share taking `pause`, not `think`")] = 0.0
    pause_s: Annotated[Gap, Meta(description="a long gap")] = Gap("1h")
    tool_share: Annotated[Share, Meta(description="share of `think` waits that are tool calls")] = 0.0
    pause_tool_share: Annotated[Share, Meta(description="share of pauses that are tool calls")] = 0.0
    edit: Annotated[Share, Meta(description="share replacing the last message")] = 0.0
    regenerate: Annotated[Share, Meta(description="share repeating the last prompt")] = 0.0
    restart: Annotated[Share, Meta(description="share dropping the history")] = 0.0

    def __post_init__(self) -> None:
        shares = {".edit": self.edit, ".regenerate": self.regenerate, ".restart": self.restart}
        check_shares("edit, regenerate and restart", shares)

    @property
    def calls_tools(self) -> bool:
        return bool(self.tool_share or self.pause_tool_share)

    def gaps_s(self, rng: Rng) -> Floats:
        gaps_s = self.think_s.draw(rng, "think")
        paused = np.flatnonzero(self._pauses(rng))
        gaps_s[paused] = self.pause_s.draw(rng[paused], "pause")
        return gaps_s

    def waits_for_tool(self, rng: Rng) -> Flags:
        after_pause, after_think = (rng.chance("tool", share) for share in (self.pause_tool_share, self.tool_share))
        return np.where(self._pauses(rng), after_pause, after_think) if self.calls_tools else after_think

    def _pauses(self, rng: Rng) -> Flags:
        return rng.chance("pauses", self.pause_share)


class DialogueTurns:
    """One row per turn, dialogue after dialogue. A dialogue is a conversation, or one sub-agent's part of it."""

    def __init__(self, dialogue: Dialogue, rng: Rng, quantile: Floats, context: float) -> None:
        counts = np.rint(dialogue.turns.at(quantile)).astype(np.int64)
        self.last_rows = np.cumsum(counts) - 1
        self.dialogue, self.turn = places_within(counts)
        self.rng = rng = rng[self.dialogue].numbered(self.turn)

        bounds = np.cumsum([dialogue.restart, dialogue.edit, dialogue.regenerate])
        actions = np.array([OPEN, EDIT, REGENERATE, APPEND], np.int8)
        self.action = actions[np.searchsorted(bounds, rng.uniform("action"))]
        self.action[self.turn == 0] = OPEN

        self.message_tokens = dialogue.message_tokens.draw_whole(rng, "message", context)
        if dialogue.first_tokens:
            # An edited first message is still a first message.
            firsts = np.flatnonzero(self.action[latest(self.action <= APPEND)] == OPEN)
            self.message_tokens[firsts] = dialogue.first_tokens.draw_whole(rng[firsts], "first", context)
        np.maximum(self.message_tokens, 1, out=self.message_tokens)
        self.reply_tokens = dialogue.reply_tokens.draw_whole(rng, "reply")

        #: The time since the dialogue's previous turn, or since its start.
        self.gap_s = dialogue.gaps_s(rng)
        #: Whether the turn's message is a tool's result, for which the reply before it stopped.
        self.after_tool_result = dialogue.waits_for_tool(rng) & (self.action == APPEND)

    def elapsed_s(self) -> Floats:
        """The time since each dialogue's start."""
        # Whole microseconds add up exactly, whichever dialogues share the batch. Overflow cancels in the difference.
        gap_us = np.rint(np.minimum(self.gap_s, _NEVER_S) * 1e6).astype(np.uint64)
        total_us = np.cumsum(gap_us)
        elapsed_s = (total_us - (total_us - gap_us)[self.turn == 0][self.dialogue]) / 1e6
        # One dialogue's own gaps may overflow too, but only after it has passed the end of every trace.
        is_over = elapsed_s[latest((self.turn == 0) | (elapsed_s >= _NEVER_S))] >= _NEVER_S
        return np.where(is_over, _NEVER_S, elapsed_s)
