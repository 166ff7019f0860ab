"""A level that changes in steps and repeats for ever, in both directions."""

import numpy as np

from mrc.generators.rng import Floats


class Cycle:
    def __init__(self, lengths_s: Floats, levels: Floats) -> None:
        self.levels = levels
        self._edges_s = np.concatenate([[0], np.cumsum(lengths_s)])
        self._areas = np.concatenate([[0], np.cumsum(lengths_s * levels)])
        self.period_s = float(self._edges_s[-1])

    def edges_s(self, start_s: float, end_s: float) -> Floats:
        """The steps of every period that touches a span."""
        periods = np.arange(start_s // self.period_s, end_s // self.period_s + 1)
        return np.ravel(periods[:, None] * self.period_s + self._edges_s[:-1])

    def level(self, time_s: Floats) -> Floats:
        return self.levels[np.searchsorted(self._edges_s[:-1], time_s % self.period_s, "right") - 1]

    def area(self, time_s: Floats) -> Floats:
        """The integral of the level from time zero."""
        return _repeat(time_s, self._edges_s, self._areas)

    def time_s(self, area: Floats) -> Floats:
        """The inverse of `area`. Where the level is zero, it gives the time at which the level rises again."""
        return _repeat(area, self._areas, self._edges_s)


def _repeat(values: Floats, known: Floats, images: Floats) -> Floats:
    periods, rest = np.divmod(values, known[-1])
    return np.asarray(periods * images[-1] + np.interp(rest, known, images))
