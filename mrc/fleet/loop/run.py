"""Put a fleet together from its parameters, replay a workload through it, and return the counts."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from mrc.curves.checkpoints import Needs
from mrc.fleet.loop.arrivals import Arrivals
from mrc.fleet.loop.build import Caches
from mrc.fleet.loop.event_loop import CLOCK, REQUEST, Fleet, serve_requests
from mrc.fleet.loop.iterations import Iterations
from mrc.fleet.loop.links import Links
from mrc.fleet.loop.params import DECODES, FleetParams, TierParams
from mrc.fleet.loop.prompts import Prompts
from mrc.fleet.loop.replicas import Replicas
from mrc.fleet.loop.routers import Router
from mrc.fleet.loop.runs import OutOfRunsError
from mrc.fleet.loop.scheduler import Scheduler
from mrc.fleet.loop.sequential import ObjectLookups, serve_objects
from mrc.fleet.loop.steps import Steps
from mrc.fleet.loop.timers import Timers
from mrc.jit.arrays import Array
from mrc.jit.kernels import Typed
from mrc.jit.slices import Slice, run_in_slices
from mrc.policies.cache import NONE
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.replay.faults import explained
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import UNTIMED_STEP_US
from mrc.replay.store import FETCHED_AHEAD, USED_AHEAD

LRU = PolicySpec.parse("lru")
#: Room for runs, for each span of the trace. Unused room takes no memory, and a replay that lacks some starts again.
RUNS_PER_SPAN = 8
#: A watched replay pauses so many times, but not within fewer requests.
_PAUSES, _LEAST_PAUSE_REQUESTS = 16, 250

#: Is shown each `REQUEST` and the time, now and then. It may raise to end the replay.
Watch = Callable[[Array, float], None]


@dataclass(frozen=True)
class FleetOutcome:
    """Arrays by step or row cover the warm-up too; counters do not. Tiers and links are of the nodes that prefill."""

    #: As the policies saw it.
    workload: Workload
    #: When each step was sent.
    arrivals_s: Array
    #: The rank that looked each step up.
    ranks: Array
    tiers: Array
    links: Links
    #: By tier, in the unit of the capacity.
    prefetched: list[int]
    prefetched_unused: list[int]
    prompts: Prompts | None = None
    accesses: ObjectLookups | None = None
    #: Of requests served in time: a `REQUEST` for each, and a `NODE` for each node, those that only prefill last.
    requests: Array | None = None
    engines: Array | None = None
    #: The links of nodes that only decode.
    transfer_links: Links | None = None

    @property
    def is_refused(self) -> Array:
        """Per step."""
        return np.zeros(len(self.ranks), bool) if self.prompts is None else self.prompts.prompts["is_refused"] != 0


def replay_fleet(
    runner: Runner,
    params: FleetParams,
    *,
    timed: bool,
    load: float = 1.0,
    placement: Array | None = None,
    watch: Watch | None = None,
) -> FleetOutcome:
    """`load` shortens every gap between arrivals. A `placement` of each step on a rank overrides the router."""
    is_foreseen = params.router.name == "recorded"
    if placement is None and not timed and params.ranks > 1 and any(map(_needs_placement, params.tiers)):
        # Such a policy cannot run until the steps are placed, so the router looks into LRU caches.
        with_lru = tuple(replace(tier, policy=LRU) if _needs_placement(tier) else tier for tier in params.tiers)
        lru_runner = runner.for_part(runner.workload_for(_cells(params)))
        placement, is_foreseen = replay_fleet(lru_runner, replace(params, tiers=with_lru), timed=False).ranks, True
    workload = runner.workload_for(_cells(params) + (_cells(params.decode) if params.decode else []))
    time_us = np.arange(len(workload.steps)) * UNTIMED_STEP_US if workload.time_us is None else workload.time_us
    steps = Steps.of(workload, np.rint(time_us / load).astype(np.int64))
    most_runs = RUNS_PER_SPAN * (len(steps.chains) + 1)
    params = params.at_load(load)
    while True:
        with ExitStack() as faults, suppress(OutOfRunsError):
            replay = _Replay(params, workload, steps, placement, is_foreseen, most_runs, timed)
            for cell in _cells(params):
                faults.enter_context(explained(cell.policy))
            if isinstance(workload, ObjectWorkload):
                return replay.objects(workload)
            return replay.requests(workload, load, watch)
        most_runs *= 4


def _needs_placement(tier: TierParams) -> bool:
    return bool(tier.policy and tier.policy.needs_placement)


def _cells(params: FleetParams) -> list[Cell]:
    return [Cell(tier.policy, tier.capacity, params.in_bytes) for tier in params.tiers if tier.policy]


class _Replay:
    def __init__(
        self,
        params: FleetParams,
        workload: Workload,
        steps: Steps,
        placement: Array | None,
        is_foreseen: bool,
        most_runs: int,
        timed: bool,
    ) -> None:
        self._params, self._steps, self._most_runs, self._timed = params, steps, most_runs, timed
        self._caches = [Caches(params, workload, steps, placement if is_foreseen else None, most_runs, timed=timed)]
        self._router = self._new_router(params, workload, placement)

    def _new_router(self, params: FleetParams, workload: Workload, placement: Array | None) -> Router:
        caches = self._caches[-1]
        return Router.of(params, workload, self._steps, caches.stack, caches.live, placement, self._most_runs)

    def objects(self, workload: ObjectWorkload) -> FleetOutcome:
        accesses = ObjectLookups.of(self._params, workload, timed=self._timed)
        loop = partial(serve_objects, self._caches[0].object_tiers(), self._router, accesses)
        return replace(self._run(workload, loop), accesses=accesses)

    def requests(self, workload: PrefixWorkload, load: float, watch: Watch | None) -> FleetOutcome:
        params, steps, count, first_step = self._params, self._steps, len(workload.steps), self._caches[0].first_step
        decode = params.decode if self._timed else None
        timers, first_timer = Timers.stopped(count), decode.nodes if decode else 0
        node_timers = Timers.stopped(first_timer + params.nodes)
        front = back = self._replicas(params, workload, self._router, node_timers, first_timer)
        if decode:
            self._caches.append(Caches(decode, workload, steps, None, self._most_runs, timed=True))
            router = self._new_router(decode, workload, decode.placement)
            back = self._replicas(decode, workload, router, node_timers, 0)
        front.tiers.finder.stack.orders["step"] = first_step
        logged_s = steps.time_us / 1e6 * (workload.time_us is not None)
        arrivals = Arrivals.of(params, workload, logged_s, load, first_step, timers)
        requests, clocks = _new_requests(params, workload, back.scheduler), np.array([(np.inf,)], CLOCK)
        transfer = float(params.transfer_token_bytes), bool(params.decode_reuses_prefix)
        fleet = Fleet(requests, arrivals, front, back, timers, clocks, *transfer)
        loop = partial(serve_requests, cast(Fleet, Typed(fleet)))
        if watch and self._timed:
            every = max(_LEAST_PAUSE_REQUESTS, count // _PAUSES)
            for stop in range(workload.first_scored + every // 2, count - every // 2, every):
                run_in_slices("Simulating", partial(self._run_slice, loop), stop)
                watch(requests, front.tiers.finder.stack.orders[0]["now_us"] / 1e6)
        outcome = replace(self._run(workload, loop), prompts=front.prompts)
        if not self._timed:
            return outcome
        engines = np.concatenate([back.iterations.nodes, front.iterations.nodes][: 1 + bool(decode)])
        requests["sent_s"][:first_step] = logged_s[:first_step]
        transfer_links = back.tiers.finder.stack.links if decode else None
        return replace(
            outcome, arrivals_s=requests["sent_s"], requests=requests, engines=engines, transfer_links=transfer_links
        )

    def _replicas(
        self, params: FleetParams, workload: PrefixWorkload, router: Router, timers: Timers, first_timer: int
    ) -> Replicas:
        tiers = self._caches[-1].kv_tiers()
        prompts, scheduler = Prompts.of(params, workload, tiers), Scheduler.of(params, workload, tiers.holders)
        if params.role == DECODES:
            # They are sent the state that a request resumes from.
            prompts = prompts._replace(needs=Needs.none())
        iterations = Iterations.of(params, scheduler.ranks)
        return Replicas(params.role, tiers, prompts, router, scheduler, iterations, timers, first_timer)

    def _run(self, workload: Workload, loop: Callable[[Slice], None]) -> FleetOutcome:
        caches, steps = self._caches[0], self._steps
        run_in_slices("Simulating", partial(self._run_slice, loop), len(steps.time_us), caches.first_step)
        fetched, used = (caches.counts[:, cell].tolist() for cell in (FETCHED_AHEAD, USED_AHEAD))
        unused = [max(0, whole - part) for whole, part in zip(fetched, used, strict=True)]
        counters = caches.stack.tiers, caches.stack.links, fetched, unused
        return FleetOutcome(workload, steps.time_us / 1e6, self._router.bookings["rank"], *counters)

    def _run_slice(self, loop: Callable[[Slice], None], part: Slice) -> None:
        """Running the loop from here keeps the caches alive if it is left behind."""
        loop(part)


def _new_requests(params: FleetParams, workload: PrefixWorkload, scheduler: Scheduler) -> Array:
    requests, sequences, blocks = np.zeros(len(workload.steps), REQUEST), scheduler.sequences, workload.blocks
    requests["node"] = requests["prefill_node"] = NONE
    requests["outside_s"] = params.timing.request_s(blocks.input_tokens)
    decoded_tokens = sequences["decode_iterations"] * params.scheduling.tokens_per_iteration
    own_blocks = np.ceil((sequences["private_tokens"] + decoded_tokens) / blocks.block_tokens)
    requests["kv_blocks"] = sequences["prompt_blocks"] + own_blocks
    requests["state_bytes"] = workload.checkpoint_keys(blocks.input_tokens) * params.block_bytes
    return requests
