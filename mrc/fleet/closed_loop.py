"""What each request waits for before it is sent, known without a replay."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.arrivals import Arrivals
from mrc.fleet.loop.params import FleetParams
from mrc.fleet.loop.timers import Timers
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload


class Waits(NamedTuple):
    """Per request. It is sent `think_s` after `awaited` ends, and no sooner than `offset_s` after its client starts."""

    #: -1 if it waits for no reply.
    awaited: Array
    logged_s: Array
    offset_s: Array
    think_s: Array
    #: It is sent at its logged time, and so whether or not the fleet keeps up.
    is_open: Array

    @classmethod
    def of(cls, params: FleetParams, workload: PrefixWorkload) -> Self:
        count = len(workload.steps)
        logged_s = np.zeros(count) if workload.time_us is None else workload.time_us / 1e6
        arrivals, awaited = Arrivals.of(params, workload, logged_s, 1.0, 0, Timers.stopped(1)), np.zeros(count, int)
        awaited[arrivals.waiters] = np.repeat(np.arange(len(arrivals.offsets) - 1), np.diff(arrivals.offsets))
        awaited[awaited >= count] = -1
        is_open = (awaited < 0) & (params.scheduling.clients is None)
        return cls(awaited, logged_s, arrivals.sends["offset_s"], arrivals.sends["think_s"], is_open)

    def earliest_ends_s(self, takes_s: Array) -> Array:
        """From the start of each request's client, if it `takes_s`. Each round doubles the turns that are summed."""
        awaited, ends_s, after_s = self.awaited.copy(), self.offset_s + takes_s, self.think_s + takes_s
        while len(rows := np.flatnonzero(awaited >= 0)):
            before = awaited[rows]
            ends_s[rows] = np.maximum(ends_s[rows], ends_s[before] + after_s[rows])
            after_s[rows], awaited[rows] = after_s[rows] + after_s[before], awaited[before]
        return np.asarray(ends_s)
