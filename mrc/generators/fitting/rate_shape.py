"""How a rate of arrivals varies: a daily cycle or a few steps, whichever explains more, and the burstiness left."""

import math

import numpy as np
from scipy.special import xlogy

from mrc.generators.keys import Document
from mrc.generators.rng import Floats, Ints

_DAY_S = 86400.0
_DAILY_STEPS = 12
_MOST_STEPS, _MOST_CUTS = 7, 5000
# The gain in log-likelihood that each further level must bring. Poisson noise seldom brings half as much.
_GAIN_PER_LEVEL = 10
_ARRIVALS_PER_WINDOW = 30
_BURSTY_CV = 1.3


def rate_shape(starts_s: Floats, duration_s: float) -> Document:
    """The keys `profile` and `cv`, where the arrivals call for them."""
    edges_s = _change_points(starts_s, duration_s)
    candidates = [(edges_s, np.arange(len(edges_s) - 1))]
    if duration_s >= 2 * _DAY_S:
        edges_s = np.append(np.arange(0, duration_s, _DAY_S / _DAILY_STEPS), duration_s)
        candidates.append((edges_s, np.arange(len(edges_s) - 1) % _DAILY_STEPS))

    def tally(edges_s: Floats, steps: Ints) -> tuple[Floats, Floats]:
        counts = np.bincount(steps, np.histogram(starts_s, edges_s)[0])
        return counts.astype(np.float64), np.bincount(steps, np.diff(edges_s)).astype(np.float64)

    edges_s, steps = max(candidates, key=lambda each: np.sum(_likelihood(*tally(*each)) - _GAIN_PER_LEVEL))
    counts, exposures_s = tally(edges_s, steps)
    levels = counts / exposures_s * duration_s / len(starts_s)
    shape: Document = {}
    if len(levels) > 1:
        # The last step runs over, so that rounding cannot bring the first one back within the trace.
        steps_s = np.maximum(np.diff(edges_s[:-1], append=1.01 * duration_s), 0.001)
        step = _DAY_S / _DAILY_STEPS if len(steps) > len(levels) else steps_s.tolist()
        shape["profile"] = {"step": step, "levels": levels.tolist()}
    # Over windows of many arrivals, a renewal process's counts have a variance of cv^2 times their mean.
    evened = np.interp(starts_s, edges_s, np.append(0, np.cumsum(levels[steps] * np.diff(edges_s))))
    in_windows = np.histogram(evened, max(1, len(evened) // _ARRIVALS_PER_WINDOW))[0]
    cv = math.sqrt(in_windows.var(ddof=1) / in_windows.mean()) if len(in_windows) > 4 else 1
    return shape | ({"cv": cv} if cv > _BURSTY_CV else {})


def _likelihood(counts: Floats, exposures_s: Floats) -> Floats:
    """The Poisson log-likelihood of spans at their own rates, less a constant."""
    return np.asarray(xlogy(counts, counts / exposures_s))


def _change_points(starts_s: Floats, duration_s: float) -> Floats:
    """Split the trace, again and again, where that explains the most."""
    # Logs with coarse clocks put many arrivals at one instant, which must not become a step of its own.
    tick_s = np.median(np.diff(np.unique(np.append(starts_s, [0, duration_s]))))
    cuts_s = np.linspace(0, duration_s, 2 + min(_MOST_CUTS, int(duration_s / (4 * tick_s))))
    before = np.searchsorted(starts_s, cuts_s).astype(np.float64)

    def between(first: Ints, last: Ints) -> Floats:
        return _likelihood(before[last] - before[first], cuts_s[last] - cuts_s[first])

    chosen = np.array([0, len(cuts_s) - 1])
    while len(chosen) <= _MOST_STEPS and len(free := np.setdiff1d(np.arange(len(cuts_s)), chosen)):
        following = np.searchsorted(chosen, free)
        first, last = chosen[following - 1], chosen[following]
        gains = between(first, free) + between(free, last) - between(first, last)
        if gains.max() < _GAIN_PER_LEVEL:
            break
        chosen = np.union1d(chosen, free[gains.argmax()])
    return np.asarray(cuts_s[chosen])
