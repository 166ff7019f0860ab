"""Hits by window of time and by label, added up a piece at a time."""

from collections.abc import Callable

import numpy as np

from mrc.analysis.comparison import GROUPED_BY, group_rows
from mrc.analysis.large.timeline import Piece, Timeline
from mrc.analysis.over_time import WindowSums, window_count
from mrc.analysis.result import Measured
from mrc.curves.numbering import grown
from mrc.jit.arrays import Array
from mrc.results import Row

#: A table has a column for each size, and then these.
UNBOUNDED, TOTAL = -2, -1
#: Given a code for each scored row and the number of codes, it returns a table with a row for each code.
Tabulate = Callable[[Array, int], Array]


class Breakdown:
    def __init__(self, timeline: Timeline, size_count: int) -> None:
        first, step_count = timeline.first_scored, timeline.step_count
        count = window_count(step_count - first)
        self._by_time = bool(timeline.scored_duration_s)
        ends = (timeline.scored_from_us, timeline.duration_us) if self._by_time else (first, step_count)
        self._starts = np.linspace(*ends, count, endpoint=False)
        self.first_steps = np.full(count, first)
        self.windows = np.zeros((count, size_count + 2), np.int64)
        self._codes: dict[str, dict[str | None, int]] = {column: {} for column in GROUPED_BY}
        self._groups = dict.fromkeys(GROUPED_BY, self.windows[:0])

    def sums(self) -> WindowSums:
        starts_s = (self._starts / 1e6).tolist() if self._by_time else None
        return WindowSums(starts_s, self.first_steps.tolist(), self.windows[:, TOTAL], self.windows[:, UNBOUNDED])

    def add(self, piece: Piece, offsets: Array | None, tabulate: Tabulate) -> None:
        """`offsets` are those of the piece's steps, where one may have several rows."""
        time_us = piece.time_us[piece.first_scored :]
        if self._by_time:
            starts = np.searchsorted(time_us, np.ceil(self._starts).astype(np.int64))
        else:
            starts = np.clip(self._starts.astype(np.int64) - piece.first_step - piece.first_scored, 0, len(time_us))
        self.first_steps += starts
        edges = piece.first_scored + np.append(starts, len(time_us))
        edges = edges if offsets is None else offsets[edges]
        by_window = tabulate(np.repeat(np.arange(len(starts)), np.diff(edges)), len(starts))
        self.windows += by_window
        for column, known in self._codes.items():
            codes, names = piece.trace.labels(column)
            rows = [known.setdefault(name, len(known)) for name in names]
            self._groups[column] = table = grown(self._groups[column], len(known))
            np.add.at(table, rows, tabulate(codes[edges[0] :], len(names)) if names[1:] else by_window.sum(axis=0))

    def measured(self, row: Row, size: int) -> Measured:
        groups = []
        for column, known in self._codes.items():
            if len(table := self._groups[column][: len(known)]) > 1:
                groups += group_rows(column, list(known), table[:, size], table[:, TOTAL])
        return Measured(row, self.windows[:, size], groups)
