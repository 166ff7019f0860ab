"""Which earlier request's reply each request waits for, in a closed loop."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mrc.curves.runs import Runs
from mrc.trace import PrefixTrace
from mrc.trace.columns import starts_run
from mrc.trace.entries import first_seen_ids
from mrc.trace.types import Array, as_array


class Following(NamedTuple):
    #: An earlier row, or -1.
    follows: Array
    #: From the end of that row's reply. NaN where the trace does not say.
    think_s: Array


def find_following(
    trace: PrefixTrace, conversations: Array, extended: Callable[[], Array], inferred: Callable[[], Array]
) -> Following:
    """A row follows the turn that it names, else the last of its thread, and in no conversation its `inferred` turn.

    `extended` gives `extended_requests`. Both are called only if needed, since they compile kernels.
    """
    is_logged = _is_given(trace, "conversation")
    is_linked = is_logged & _is_given(trace, "turn_id")
    has_parent = is_linked & _is_given(trace, "parent_turn_id")
    follows = np.full(len(trace), -1)
    think_s = trace.numbers("think_s", np.float64, np.nan).copy()
    if has_parent.any():
        turns = np.append(trace.numbers("turn_id", np.int64), trace.numbers("parent_turn_id", np.int64))
        own, wanted = np.split(first_seen_ids(np.tile(conversations, 2), turns), 2)
        follows = np.where(has_parent, _latest_earlier(np.where(is_linked, own, -1), wanted), -1)
    previous = _latest_earlier(conversations, conversations)
    is_orphan, is_unlinked = has_parent & (follows < 0) & (previous >= 0), ~is_linked & (previous >= 0)
    if is_orphan.any():
        # The turn that it followed was filtered out, and the time which that took is now part of the wait.
        orphans = np.flatnonzero(is_orphan)
        kept, time_s = extended()[orphans], trace.numbers("time_s", np.float64)
        is_too_recent = trace.has("time_s") & (time_s[orphans] - time_s[kept] < think_s[orphans])
        follows[orphans] = kept = np.where(is_too_recent, -1, kept)
        ended_s = time_s + np.nan_to_num(trace.numbers("e2e_s", np.float64))
        think_s[orphans] = np.maximum(think_s[orphans], np.where(kept < 0, 0, time_s[orphans] - ended_s[kept]))
    if is_unlinked.any():
        follows = np.where(is_unlinked, _by_threads(conversations, extended(), previous), follows)
    if not is_logged.all():
        follows = np.where(is_logged, follows, inferred())
    return Following(follows.astype(np.int32), think_s)


def extended_requests(runs: Runs, prompt_blocks: Array, conversations: Array) -> Array:
    """Per request, the one of its conversation whose prompt it carries on, or -1.

    That is the last to touch its deepest known block, if it repeats that whole prompt, or else repeats blocks that
    were new there and more of them than any other request does. Sub-agents with one system prompt so stay apart.
    """
    count = len(conversations)
    known = np.bincount(runs.step, runs.length, count).astype(np.int64)
    before = np.full(count, -1)
    is_deepest = starts_run(runs.step[::-1])[::-1]
    before[runs.step[is_deepest]] = runs.previous_step[is_deepest]
    is_related = (before >= 0) & (conversations[before] == conversations)
    most = np.zeros(count, np.int64)
    np.maximum.at(most, before[is_related], known[is_related])
    is_heir = (known >= prompt_blocks[before]) | ((known > known[before]) & (known == most[before]))
    return np.where(is_related & is_heir, before, -1)


def _by_threads(conversations: Array, extended: Array, previous: Array) -> Array:
    """A row that extends none opens a thread. It follows the oldest thread that will go on, or else `previous`."""
    rows = np.arange(len(extended))
    threads = np.where(extended < 0, rows, extended)
    while np.any((further := threads[threads]) != threads):
        threads = further
    # With each conversation's rows side by side, no thread spans a row of another conversation.
    order = np.argsort(conversations, kind="stable")
    places, last_places = np.argsort(order), np.zeros_like(rows)
    np.maximum.at(last_places, threads, places)
    oldest = np.searchsorted(np.maximum.accumulate(last_places[order]), places, side="right")
    parents = _latest_earlier(threads, order[np.minimum(oldest, places)])
    return np.where(extended >= 0, extended, np.where(oldest < places, parents, previous))


def _latest_earlier(keys: Array, wanted: Array) -> Array:
    """For each row, the last one before it whose key is the one that it wants, or -1."""
    count, order = len(keys), np.argsort(keys, kind="stable")
    marks = keys[order].astype(np.int64) * count + order
    at = np.searchsorted(marks, wanted.astype(np.int64) * count + np.arange(count)) - 1
    return np.where((at >= 0) & (keys[order[at]] == wanted), order[at], -1)


def _is_given(trace: PrefixTrace, column: str) -> Array:
    return as_array(trace.table[column].is_valid(), bool) if trace.has(column) else np.zeros(len(trace), bool)
