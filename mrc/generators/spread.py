"""A distribution, written as some of its percentiles."""

import math
import re
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtri

from mrc.errors import MrcError
from mrc.generators.dice import Dice, Floats, Ints
from mrc.generators.keys import LONGEST_S, Duration, Number, Reader, impossible
from mrc.units import parse_bytes

_PERCENTILE = re.compile(r"p([1-9]\d?|999|9999)", re.ASCII)
_USUAL_KEYS = ("min", "p10", "p25", "p50", "p75", "p90", "p99", "p999", "max")
_NEAREST = {"median": "p50", "mean": "p50", "p0": "min", "p100": "max"}
# No uniform draw has a normal score beyond this.
_FARTHEST_SCORE = 9.0


def share_below(percentile: str) -> float:
    """0.9 for `p90`, and 0.999 for `p999`."""
    return int(percentile[1:]) / float(10 ** max(2, len(percentile) - 1))


@dataclass(frozen=True)
class Spread:
    """The logarithm of the value is piecewise linear in the normal score, so two percentiles make a lognormal."""

    scores: tuple[float, ...]
    logs: tuple[float, ...]
    least: float
    most: float

    @classmethod
    def fixed(cls, value: float) -> "Spread":
        return cls((0.0,), (0.0,), value, value)

    def at(self, shares: Floats) -> Floats:
        """The values that `shares` of all draws lie below."""
        if self.least == self.most:
            return np.full(shares.shape, float(self.least))
        logs = np.interp(ndtri(shares), self.scores, self.logs)
        return np.asarray(np.clip(np.exp(np.minimum(logs, 100)), self.least, self.most))

    def draw(self, dice: Dice, purpose: str) -> Floats:
        return self.at(dice.uniform(purpose))

    def draw_whole(self, dice: Dice, purpose: str, times: float = 1) -> Ints:
        return np.rint(self.draw(dice, purpose) * times).astype(np.int64)

    @property
    def median(self) -> float:
        return float(self.at(np.array([0.5]))[0])

    @property
    def whole_mean(self) -> float:
        """The mean of the draws once they are rounded."""
        return float(np.rint(self.at((np.arange(1 << 14) + 0.5) / (1 << 14))).mean())


@dataclass(frozen=True)
class SpreadOf:
    """Reads one value, or a table of percentiles with an optional `min` and `max`."""

    value: Reader
    least: float
    most: float

    def __call__(self, given: Any, where: str) -> Spread:
        if not isinstance(given, dict):
            return Spread.fixed(self.value(given, where))
        for name in given:
            if name not in ("min", "max") and not _PERCENTILE.fullmatch(name):
                nearest = _NEAREST.get(name) or get_close_matches(name.lower(), _USUAL_KEYS, cutoff=0)[0]
                known = "min, p1 to p99, p999, p9999, max"
                raise MrcError(f"{where}: unknown key {name!r}. Did you mean {nearest!r}? Known: {known}.")
        values = {name: self.value(value, f"{where}.{name}") for name, value in given.items()}
        percentiles = sorted(values.keys() - {"min", "max"}, key=share_below)
        if len(percentiles) < 2:
            raise MrcError(f"{where} needs one plain value, or two or more percentiles: {{ p50 = ..., p90 = ... }}.")
        for lower, upper in pairwise(name for name in ("min", *percentiles, "max") if name in values):
            if values[upper] < values[lower]:
                raise impossible(f"{where}.{upper}", given[upper], f"at least {lower}", given[lower])
        if values[percentiles[0]] == 0:
            rule = "above zero, since percentiles are joined on a log scale"
            raise impossible(f"{where}.{percentiles[0]}", given[percentiles[0]], rule, 0.001)
        scores = [float(ndtri(share_below(name))) for name in percentiles]
        logs = [math.log(values[name]) for name in percentiles]
        slopes = np.diff(logs) / np.diff(scores)
        return Spread(
            (-_FARTHEST_SCORE, *scores, _FARTHEST_SCORE),
            (
                logs[0] - slopes[0] * (_FARTHEST_SCORE + scores[0]),
                *logs,
                logs[-1] + slopes[-1] * (_FARTHEST_SCORE - scores[-1]),
            ),
            values.get("min", min(self.least, values[percentiles[0]])),
            values.get("max", self.most),
        )


def _bytes(value: Any, where: str) -> float:
    try:
        size_bytes = value if isinstance(value, int | float) else parse_bytes(value, "the value")
    except MrcError as error:
        raise MrcError(f'{where} must be a number of bytes, such as 4096 or "9MiB", not {value!r}.') from error
    return float(Number(1, 2**40)(size_bytes, where))


def _between(least: float, most: float) -> SpreadOf:
    return SpreadOf(Number(least, most), least, most)


LENGTHS = _between(0, 10**9)
NONZERO_LENGTHS = _between(1, 10**9)
TURNS = _between(1, 100_000)
FAN_OUTS = _between(1, 100)
GAPS = SpreadOf(Duration(), 0, LONGEST_S)
SIZES = SpreadOf(_bytes, 1, 2**40)
