"""Whether work arrives faster than a fleet does it, and whether a trace is long enough to tell."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mrc.jit.arrays import Array

#: A backlog counts once it is longer than both of these.
OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES = 10.0, 20
_FAILED_SHARE = 0.01
#: The batch is still filling for most of a trace whose requests each run for this share of it.
_UNSTEADY_SHARE = 0.5


class Times(NamedTuple):
    """Per scored step. A request that failed counts with the time at which it was given up."""

    arrival_s: Array
    #: Until its node took it up.
    wait_s: Array
    #: Until its first token, or the end of a step of objects.
    latency_s: Array
    service_s: Array
    end_s: Array
    has_failed: Array
    #: It was sent at its logged time, and so whether or not the fleet kept up.
    is_open: Array

    @property
    def running_s(self) -> float:
        """The mean time from admission to the end."""
        return float((self.end_s - self.arrival_s - self.wait_s).mean())

    @property
    def is_steady(self) -> bool:
        return self.running_s <= _UNSTEADY_SHARE * float(np.ptp(self.arrival_s))


def is_overloaded(times: Times, load: float, needed_s: Callable[[Array], float]) -> bool:
    """`needed_s` is the least time in which the fleet could serve the chosen steps.

    A closed loop is judged only while new conversations still come. After that it slows itself.
    """
    if times.has_failed.mean() > _FAILED_SHARE:
        return True
    if not times.is_open.any():
        return False
    limit_s = max(OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES * times.service_s.mean())
    last_s = times.arrival_s[times.is_open].max()
    span_s, is_judged = last_s - times.arrival_s.min(), times.arrival_s <= last_s
    if not times.is_open.all() and span_s * load <= limit_s:
        return False
    waits_s = times.wait_s[is_judged][np.argsort(times.arrival_s[is_judged], kind="stable")]
    has_queued = max(map(np.median, np.array_split(waits_s, min(4, len(waits_s))))) > limit_s
    return bool(has_queued or needed_s(is_judged) > span_s + limit_s)
