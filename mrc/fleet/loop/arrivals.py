"""When each request is sent: at its logged time, or once the reply that it follows has ended."""

from typing import NamedTuple, Self

import numpy as np

from mrc.curves.checkpoints import offsets_of
from mrc.fleet.loop.params import FleetParams
from mrc.fleet.loop.timers import Timers
from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.policies.cache import NONE
from mrc.policies.workload import PrefixWorkload

#: A request is sent no sooner than `offset_s` after its group starts, and `think_s` after what it waits for ends.
_SEND = record(i8="group follows", f8="offset_s think_s due_s")
#: A group is one client's conversation or, without clients, the whole trace.
_GROUP = record(i8="unfinished", f8="start_s")


@struct(inlined=False)
class Arrivals(NamedTuple):
    sends: Array
    groups: Array
    #: Request r, or with r = requests + g the start of group g, is awaited by waiters[offsets[r] : offsets[r + 1]].
    offsets: Array
    waiters: Array
    #: The groups started so far, and how many run at once.
    started: Array
    clients: int
    timers: Timers
    #: A request's timer first goes off so long before it is sent.
    lead_s: float

    @classmethod
    def of(
        cls,
        params: FleetParams,
        workload: PrefixWorkload,
        logged_s: Array,
        load: float,
        first_step: int,
        timers: Timers,
    ) -> Self:
        """Requests before `first_step` are not sent."""
        options, lead_s, count = params.scheduling, float(params.scheduling.prefetch_lead_s), len(logged_s)
        sends: Array = np.zeros(count, _SEND)
        has_think = options.arrival_rule != "logged" and workload.trace.has("think_s")
        needs_follows = has_think or options.arrival_rule == "closed" or lead_s
        sends["follows"] = follows = workload.follows if needs_follows else np.full(count, NONE)
        sends["offset_s"], waits = logged_s, follows >= first_step
        if options.clients:
            _, firsts, numbers = np.unique(workload.clients_of[first_step:], return_index=True, return_inverse=True)
            sends["group"][first_step:] = numbers
            sends["offset_s"][first_step:] -= logged_s[first_step:][firsts][numbers]
            waits &= sends["group"][follows] == sends["group"]
        thinks = waits & ~np.isnan(workload.think_s) if has_think else np.zeros(count, bool)
        if has_think:
            sends["offset_s"][thinks], sends["think_s"][thinks] = 0, workload.think_s[thinks] / load
        is_held = waits if options.arrival_rule == "closed" else thinks
        awaited = np.where(is_held, follows, count + sends["group"])[first_step:]
        unfinished = np.bincount(sends["group"][first_step:])
        groups = np.zeros(len(unfinished), _GROUP)
        groups["unfinished"] = unfinished
        offsets = offsets_of(np.bincount(awaited, minlength=count + len(groups)))
        waiters = first_step + np.argsort(awaited, kind="stable")
        return cls(sends, groups, offsets, waiters, np.zeros(1, np.int64), options.clients or 1, timers, lead_s)

    def start_group(self, at_s: float, now_s: float) -> None:
        group = self.started[0]
        if group < len(self.groups):
            self.started[0], self.groups[group]["start_s"] = group + 1, at_s
            self._schedule(len(self.sends) + group, at_s, now_s)

    def end(self, request: int, at_s: float, now_s: float) -> None:
        """The client has the whole reply, or has given up, at `at_s`."""
        self._schedule(request, at_s, now_s)
        group = self.groups[self.sends[request]["group"]]
        group["unfinished"] -= 1
        if group["unfinished"] == 0:
            self.start_group(at_s, now_s)

    def _schedule(self, awaited: int, at_s: float, now_s: float) -> None:
        for place in range(self.offsets[awaited], self.offsets[awaited + 1]):
            send = self.sends[self.waiters[place]]
            send["due_s"] = max(self.groups[send["group"]]["start_s"] + send["offset_s"], at_s + send["think_s"])
            self.timers.set(self.waiters[place], max(now_s, send["due_s"] - self.lead_s))
