"""Generated requests as arrays, before they become an Arrow table."""

from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa

from mrc.generators.rng import Flags, Floats, Ints
from mrc.trace.columns import label_column, places_within
from mrc.trace.entries import Entries
from mrc.trace.schema import LATEST_TIME_S

#: A (chains, tokens) pair for each place in some paths.
Columns = list[tuple[Ints, Ints]]


def length(columns: Columns) -> Ints:
    return reduce(np.add, (tokens for _, tokens in columns))


def cut(columns: Columns, most_tokens: Ints) -> None:
    """Shorten the paths, in place."""
    for _, tokens in columns:
        most_tokens = most_tokens - np.minimum(tokens, most_tokens, out=tokens)


def entries_of(columns: Columns) -> Entries:
    """The paths whose n-th entries are the n-th (chains, tokens)."""
    chains, tokens = (np.stack(part, axis=1).ravel() for part in zip(*columns, strict=True))
    used = np.flatnonzero(tokens)
    return Entries(used // len(columns), chains[used], tokens[used])


def following_columns(conversation: Ints, time_s: Floats, follows: Ints) -> dict[str, pa.Array]:
    """`follows` has rows, or -1. Replies take no time on a recipe's clock, so the whole gap is spent thinking."""
    turn_id = np.empty(len(follows), np.int32)
    turn_id[np.argsort(conversation, kind="stable")] = places_within(np.bincount(conversation))[1]
    # Turns that never come have no finite time.
    finite_s = np.nan_to_num(time_s)
    return {
        "think_s": pa.array((finite_s - finite_s[follows]).clip(0, LATEST_TIME_S).round(6), mask=follows < 0),
        "turn_id": pa.array(turn_id),
        "parent_turn_id": pa.array(turn_id[follows], mask=follows < 0),
    }


def tool_columns(after_tool_result: Flags) -> dict[str, pa.Array]:
    """The rows are turns, dialogue after dialogue, and no dialogue opens with a tool's result."""
    return {
        "stop_reason": label_column(np.roll(after_tool_result, -1).astype(np.int32), ["end_turn", "tool_use"]),
        "after_tool_result": pa.array(after_tool_result),
    }


@dataclass(frozen=True, kw_only=True)
class GeneratedRequests:
    time_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    conversation: Ints
    tenant: pa.DictionaryArray
    model: pa.DictionaryArray
    request_class: pa.DictionaryArray
    paths: Entries
    #: The depth at which the system prompt ends and any documents begin.
    system_tokens: Ints
    #: A number that no other request has.
    request: Ints
    #: The columns that tie each turn to the reply before it, where the turns are generated too.
    following: dict[str, pa.Array] = field(default_factory=dict)

    def table(self) -> pa.Table:
        return pa.table(
            {
                "time_s": self.time_s,
                "input_tokens": self.input_tokens,
                "output_tokens": self.output_tokens,
                "conversation": self.conversation,
                "tenant": self.tenant,
                "model": self.model,
                "class": self.request_class,
                "path": self.paths.column(len(self.time_s)),
                "system_tokens": self.system_tokens,
                **self.following,
            }
        )
