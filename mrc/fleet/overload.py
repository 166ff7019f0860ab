"""Whether work arrives faster than a fleet does it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mrc.jit.arrays import Array

#: A backlog counts once it is longer than both of these.
OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES = 10.0, 20
FAILED_SHARE = 0.01


class Times(NamedTuple):
    """Per scored step. A request that failed counts with the time at which it was given up."""

    arrival_s: Array
    logged_s: Array
    #: Until its node took it up.
    wait_s: Array
    #: Until its first token, or the end of a step of objects.
    latency_s: Array
    service_s: Array
    end_s: Array
    has_failed: Array
    #: It was sent at its logged time, and so whether or not the fleet kept up.
    is_open: Array

    def where(self, chosen: Array) -> "Times":
        return Times(*(values[chosen] for values in self))

    @property
    def running_s(self) -> float:
        """The mean time from admission to the end."""
        return float((self.end_s - self.arrival_s - self.wait_s).mean())

    @property
    def standing_wait_s(self) -> float:
        """The median wait, in that quarter of the steps in which it is longest."""
        waits_s = self.wait_s[np.argsort(self.arrival_s, kind="stable")]
        return float(max(map(np.median, np.array_split(waits_s, min(4, len(waits_s))))))

    @property
    def limit_s(self) -> float:
        return backlog_limit_s(float(self.service_s.mean()))

    @property
    def has_standing_queue(self) -> bool:
        return self.standing_wait_s > self.limit_s

    @property
    def open_span_s(self) -> float:
        """For how long work came that did not wait for the fleet."""
        return float(self.arrival_s[self.is_open].max() - self.arrival_s.min()) if self.is_open.any() else 0.0


def backlog_limit_s(mean_service_s: float) -> float:
    return max(OVERLOAD_WAIT_S, OVERLOAD_SERVICE_TIMES * mean_service_s)


def is_overloaded(times: Times, load: float, needed_s: Callable[[Array], float]) -> bool:
    """`needed_s` is the least time in which the fleet could serve the chosen steps.

    A closed loop is judged only while new conversations still come. Turns that the log has by then count as work that
    has arrived, even if a slow fleet has held them back.
    """
    if not len(times.end_s) or times.has_failed.mean() > FAILED_SHARE:
        return bool(times.has_failed.any())
    limit_s, span_s = times.limit_s, times.open_span_s
    if not times.is_open.all() and span_s * load <= limit_s:
        return False
    last_s = times.arrival_s[times.is_open].max()
    is_sent = times.arrival_s <= last_s
    has_queued = times.where(is_sent).standing_wait_s > limit_s
    return bool(has_queued or needed_s(is_sent | (times.logged_s <= last_s)) > span_s + limit_s)
