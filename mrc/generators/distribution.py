"""A distribution, written as some of its percentiles."""

import math
import re
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtri

from mrc.errors import MrcError
from mrc.generators.keys import LONGEST_S, Seconds
from mrc.generators.rng import Floats, Ints, Rng
from mrc.options.tables import impossible, in_range
from mrc.units import parse_bytes

_PERCENTILE = re.compile(r"p([1-9]\d?|999|9999)", re.ASCII)
_USUAL_KEYS = ("min", "p10", "p25", "p50", "p75", "p90", "p99", "p999", "max")
_NEAREST = {"median": "p50", "mean": "p50", "p0": "min", "p100": "max"}
# No uniform draw has a normal score beyond this.
_FARTHEST_SCORE = 9.0


def share_below(percentile: str) -> float:
    """0.9 for `p90`, and 0.999 for `p999`."""
    return int(percentile[1:]) / float(10 ** max(2, len(percentile) - 1))


class Distribution:
    """One value, or a table of percentiles with an optional `min` and `max`. Each subclass has its range.

    The logarithm of the value is piecewise linear in the normal score, so two percentiles make a lognormal.
    """

    least: float
    most: float

    def __init__(self, written: Any) -> None:
        if not isinstance(written, dict):
            self.least = self.most = self.read(written, "")
            return
        for name in written:
            if name not in ("min", "max") and not _PERCENTILE.fullmatch(name):
                nearest = _NEAREST.get(name) or get_close_matches(name.lower(), _USUAL_KEYS, cutoff=0)[0]
                known = "min, p1 to p99, p999, p9999, max"
                raise MrcError(f": unknown key {name!r}. Did you mean {nearest!r}? Known: {known}.")
        values = {name: self.read(value, f".{name}") for name, value in written.items()}
        percentiles = sorted(values.keys() - {"min", "max"}, key=share_below)
        if len(percentiles) < 2:
            raise MrcError(" needs one plain value, or two or more percentiles: { p50 = ..., p90 = ... }.")
        for lower, upper in pairwise(name for name in ("min", *percentiles, "max") if name in values):
            if values[upper] < values[lower]:
                raise impossible(f".{upper}", written[upper], f"at least {lower}", written[lower])
        if values[percentiles[0]] == 0:
            rule = "above zero, since percentiles are joined on a log scale"
            raise impossible(f".{percentiles[0]}", written[percentiles[0]], rule, 0.001)
        scores = [float(ndtri(share_below(name))) for name in percentiles]
        logs = [math.log(values[name]) for name in percentiles]
        slopes = np.diff(logs) / np.diff(scores)
        lowest = logs[0] - slopes[0] * (_FARTHEST_SCORE + scores[0])
        highest = logs[-1] + slopes[-1] * (_FARTHEST_SCORE - scores[-1])
        self.scores, self.logs = (-_FARTHEST_SCORE, *scores, _FARTHEST_SCORE), (lowest, *logs, highest)
        self.least, self.most = values.get("min", self.least), values.get("max", self.most)

    def read(self, value: Any, where: str) -> float:
        return in_range(value, self.least, self.most, where)

    def at(self, shares: Floats) -> Floats:
        """The values that `shares` of all draws lie below."""
        if self.least == self.most:
            return np.full(shares.shape, float(self.least))
        logs = np.interp(ndtri(shares), self.scores, self.logs)
        return np.asarray(np.clip(np.exp(np.minimum(logs, 100)), self.least, self.most))

    def draw(self, rng: Rng, purpose: str) -> Floats:
        return self.at(rng.uniform(purpose))

    def draw_whole(self, rng: Rng, purpose: str, times: float = 1) -> Ints:
        return np.rint(self.draw(rng, purpose) * times).astype(np.int64)

    @property
    def median(self) -> float:
        return float(self.at(np.array([0.5]))[0])

    @property
    def whole_mean(self) -> float:
        """The mean of the draws once they are rounded."""
        return float(np.rint(self.at((np.arange(1 << 14) + 0.5) / (1 << 14))).mean())


class Length(Distribution):
    least, most = 0, 10**9


class NonzeroLength(Distribution):
    least, most = 1, 10**9


class TurnCount(Distribution):
    least, most = 1, 100_000


class FanOut(Distribution):
    least, most = 1, 100


class Gap(Distribution):
    least, most = 0, LONGEST_S

    def read(self, value: Any, where: str) -> float:
        return Seconds(value, where)


class ObjectSize(Distribution):
    least, most = 1, 2**40

    def read(self, value: Any, where: str) -> float:
        try:
            size_bytes = value if isinstance(value, int | float) else parse_bytes(value, "the value")
        except MrcError as error:
            raise MrcError(f'{where} must be a number of bytes, such as 4096 or "9MiB", not {value!r}.') from error
        return super().read(size_bytes, where)
