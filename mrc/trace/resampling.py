"""Other traffic of the same kind, made from a trace's own conversations."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mrc.trace.columns import places_within, with_column
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.transform import as_modelled, common_tokens, group_codes, with_paths
from mrc.trace.types import Array, PrefixTrace

#: A copy starts when another conversation did, at most this long before or after its original, and this share of all.
_NEAR_S, _NEAR_SHARE = 600.0, 0.1


class Resampler:
    """The trace is itself one draw from its traffic, so another draw differs from it by twice a bootstrap's variance.

    Each conversation therefore comes a geometric number of times, with a mean of 1 and a variance of 2: the Bayesian
    bootstrap's prediction for Poisson arrivals. Copies keep the daily cycle and the bursts, and what is shared between
    conversations stays shared.
    """

    def __init__(self, trace: PrefixTrace, conversations: Array) -> None:
        self._trace = replace(trace, table=as_modelled(trace.table))
        _, firsts, self._conversations = np.unique(conversations, return_index=True, return_inverse=True)
        self._shared_tokens = common_tokens(Entries.of(trace), self._conversations, 2)
        time_s = trace.numbers("time_s", np.float64)
        self._has_times = bool(time_s[-1] > time_s[0])
        #: Without times, the rows' order.
        self._clock = time_s if self._has_times else np.arange(len(trace), dtype=np.float64)
        self._starts = self._clock[firsts]

    def draw(self, random: np.random.Generator, warmup_rows: int) -> tuple[PrefixTrace, int]:
        """A trace, and how many of its rows lie in the span of the first `warmup_rows` of the original."""
        clock, conversations = self._clock, self._conversations
        copies = random.geometric(0.5, len(self._starts)) - 1
        # The trace keeps its span, which a rate or a warm-up may be given for.
        copies[conversations[[0, -1]]] = copies[conversations[[0, -1]]].clip(1)
        rows, copy = places_within(copies[conversations])
        clones = (np.cumsum(copies) - copies)[conversations[rows]] + copy
        moved = clock[rows] + self._shifts(random, np.repeat(self._starts, copies))[clones] * (copy > 0)
        kept = np.flatnonzero(moved <= clock[-1])
        order = kept[np.argsort(moved[kept], kind="stable")]
        rows, copy, moved = rows[order], copy[order], moved[order]
        drawn = replace(self._trace, table=self._trace.table.take(rows))
        paths = Entries.of(drawn).privatised(self._shared_tokens[rows], copy)
        table = with_paths(drawn, paths).table
        if drawn.has("conversation"):
            # A request that names none stays a client by itself.
            numbers = first_seen_ids(group_codes(drawn, "conversation"), copy)
            table = with_column(
                table, "conversation", pa.array(numbers, mask=table["conversation"].is_null().to_numpy())
            )
        table = with_column(table, "time_s", moved) if self._has_times else table
        warmup = int(np.searchsorted(moved, clock[warmup_rows])) if warmup_rows else 0
        return replace(drawn, table=table), warmup

    def _shifts(self, random: np.random.Generator, starts: Array) -> Array:
        ordered, span = np.sort(self._starts), self._clock[-1] - self._clock[0]
        near = min(_NEAR_SHARE * span, _NEAR_S if self._has_times else np.inf)
        low, high = np.searchsorted(ordered, starts - near), np.searchsorted(ordered, starts + near, side="right")
        return np.asarray(ordered[random.integers(low, high)] - starts)
