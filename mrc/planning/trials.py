"""One replay of a search: a fleet, or something that should do better, under some conditions."""

from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mrc.catalog.system import System
from mrc.catalog.systems import load_system
from mrc.fleet.layout import Layout
from mrc.fleet.loop.event_loop import ANSWERING, DONE, FAILED
from mrc.fleet.loop.params import WRITE_THROUGH, FleetParams, RouterParams, TierParams
from mrc.fleet.loop.run import LRU
from mrc.fleet.setup import FleetSetup, Simulator
from mrc.fleet.simulation import SimulationRun
from mrc.jit.arrays import Array
from mrc.options.serving import SCHEDULES, FleetOptions, NodeOptions
from mrc.planning.bounds import Bounds
from mrc.planning.evaluation import evaluate, service_of
from mrc.planning.targets import Latencies, Service, out_of_reach
from mrc.pricing.node import Node
from mrc.trace import PrefixTrace
from mrc.trace.resampling import Resampler

#: An unbounded cache that is free to read: one that all share, under the best router or a given one, or one a node.
Ideal = Literal["any-router", "shared", "per-node"]
#: Of all routers, only this one weighs both the prompts to compute and the KV in use.
BEST_ROUTER = "kv-aware"
#: Of resampled traces, so many requests are kept in memory, and at least so many traces.
_KEPT_REQUESTS, _LEAST_KEPT = 1_000_000, 4
_LAYOUTS_KEPT = 64
#: The busiest hour is replayed after the first of these that adds at most this share to its cold tokens, in all
#: and at p99, if that leaves out most of the trace.
_PEAK_WARMUPS_S, _PEAK_LOSS, _MOST_PEAK_SHARE = (3600, 2 * 3600, 4 * 3600), 0.1, 0.5


class Conditions(NamedTuple):
    #: The number of a resampling, or None for the trace itself.
    sample: int | None = None
    #: Of each role.
    lost_nodes: int = 0
    #: How many times as long as modelled the GPUs take.
    slowness: float = 1.0
    #: Only the busiest hour is scored, and only enough before it is replayed to fill the caches.
    is_peak: bool = False


AS_LOGGED = Conditions()


class Trial(NamedTuple):
    #: Options of `simulate`.
    changes: tuple[tuple[str, Any], ...]
    conditions: Conditions = AS_LOGGED
    ideal: Ideal | None = None


class Traffic(NamedTuple):
    simulator: Simulator
    bounds: Bounds


class _TooLateError(Exception):
    def __init__(self, service: Service) -> None:
        self.service = service


class Replayer:
    """Threads may share one. A worker of a cluster makes its own."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.setup = simulator, simulator.setup
        self.bounds = Bounds(simulator.runner, self.setup.system)
        trace, options, catalog = self.bounds.workload.trace, self.setup.options, self.setup.catalog
        self.with_tiers = cache(lambda flags: load_system(options.changed(tier=flags), catalog))
        self.layout = lru_cache(_LAYOUTS_KEPT)(self._layout)
        self._prepared = lru_cache(max(_LEAST_KEPT, _KEPT_REQUESTS // len(trace)))(self._prepare)
        self._peaks = lru_cache(_LAYOUTS_KEPT)(self._peak)
        self._resampler = cache(lambda: Resampler(trace, self.bounds.workload.lineage.conversations))

    @classmethod
    def of(cls, options: FleetOptions, trace: PrefixTrace) -> "Replayer":
        return cls(FleetSetup(options).prepare(trace))

    def system(self, changes: dict[str, Any]) -> System:
        others = {name: value for name, value in changes.items() if name != "tier"}
        others |= {by_hour: None for role, by_hour in SCHEDULES.items() if role in changes}
        return self.with_tiers(changes.get("tier", ())).changed(**others)

    def traffic(self, system: System, sample: int | None = None) -> Traffic:
        return self._prepared(self._node_that_matters(system), sample)

    def _node_that_matters(self, system: System) -> tuple[tuple[str, Any], ...]:
        """Checkpoints are sized for the node, and policies other than LRU may weigh its costs."""
        policies = {tier.policy or system.policy for tier in system.tiers}
        is_alike = policies == {LRU.text} and not self.bounds.workload.checkpoints
        node = {} if is_alike else system.part(NodeOptions).given
        if node and policies == {LRU.text}:
            chosen = Node.choose(self.setup.catalog, system)
            node = {"gpus": chosen.rank_gpus, "attention_dp": 1, "expert_parallel": 1, "kv_dtype": system.kv_dtype}
        return tuple(node.items())

    def _prepare(self, node: tuple[tuple[str, Any], ...], sample: int | None) -> Traffic:
        if not node and sample is None:
            return Traffic(self.simulator, self.bounds)
        setup, trace, rules = self.setup, self.bounds.workload.trace, self.setup.rules
        if node:
            setup = FleetSetup(setup.options, setup.system.changed(**dict(node)))
        if sample is not None:
            random = np.random.default_rng([rules.seed, sample])
            trace, warmup = self._resampler().draw(random, self.bounds.workload.first_scored)
            rules = rules.changed(warmup=str(warmup))
        simulator = Simulator(setup, trace, rules)
        return Traffic(simulator, Bounds(simulator.runner, setup.system))

    def peak(self, system: System, sample: int | None) -> Traffic | None:
        """None where it would save little, or lose reuse that comes from long before."""
        return self._peaks(self._node_that_matters(system), sample)

    def _peak(self, node: tuple[tuple[str, Any], ...], sample: int | None) -> Traffic | None:
        simulator, whole = self._prepared(node, sample)
        workload, hour = whole.workload, whole.busiest_hour
        if hour is None or workload.time_us is None or simulator.setup.rules.rate:
            return None
        first, last = whole.rows[hour][[0, -1]]
        for warmup_s in _PEAK_WARMUPS_S:
            start = int(np.searchsorted(workload.time_us, workload.time_us[first] - warmup_s * 10**6))
            if last - start > _MOST_PEAK_SHARE * len(workload.steps):
                break
            trace = replace(workload.trace, table=workload.trace.table.slice(start, last + 1 - start))
            part = simulator.with_trace(trace, warmup=str(first - start))
            bounds = Bounds(part.runner, simulator.setup.system)
            sizes = ([cold.sum(), np.percentile(cold, 99)] for cold in (bounds.cold_tokens, whole.cold_tokens[hour]))
            if all(here <= (1 + _PEAK_LOSS) * there for here, there in zip(*sizes, strict=True)):
                return Traffic(part, bounds)
        return None

    def _layout(self, changes: tuple[tuple[str, Any], ...]) -> Layout:
        system = self.system(dict(changes))
        return self.traffic(system).simulator.lay_out(system)

    def run(self, trial: Trial, limits: Latencies, margin: float | None) -> Service:
        """It is ended once its `miss_factor` is sure to pass the `margin`. Else a real fleet gives an Evaluation."""
        system, (sample, lost_nodes, slowness, is_peak) = self.system(dict(trial.changes)), trial.conditions
        if lost_nodes:
            prefill_nodes = system.prefill_nodes and system.prefill_nodes - lost_nodes
            system = system.changed(nodes=(system.nodes or 1) - lost_nodes, prefill_nodes=prefill_nodes)
        simulator, bounds = (is_peak and self.peak(system, sample)) or self.traffic(system, sample)
        layout = simulator.lay_out(system)
        params = self._idealised(layout, trial.ideal) if trial.ideal else layout.params
        params, watch = _slowed(params, slowness), None
        if margin is not None and limits:
            floors_s = bounds.idle(params).floors_s
            if out_of_reach(floors_s, limits):
                return Service(latencies_s=floors_s, floors_s=floors_s)
            watch = partial(_watch, bounds, floors_s, limits, margin)
        try:
            run = SimulationRun(layout, timed=True, params=params, watch=watch)
        except _TooLateError as late:
            return late.service
        # A backlog that lasts an hour, or that another router might avoid, counts only through its latency.
        if is_peak or (trial.ideal == "any-router" and limits):
            return replace(service_of(run, bounds), is_overloaded=False)
        return service_of(run, bounds) if trial.ideal else evaluate(run, bounds)

    def _idealised(self, layout: Layout, ideal: Ideal) -> FleetParams:
        params = layout.params
        in_gpu = params.tiers[: params.gpu_tiers]
        top = replace(in_gpu[-1], policy=LRU, ttl_us=None, capacity=sum(tier.capacity for tier in in_gpu))
        behind = TierParams(LRU, max(1, layout.workload.steps.key_count), top.route, WRITE_THROUGH)
        if ideal == "per-node":
            credit = self.setup.catalog.tier("dram").router_credit
            behind = replace(behind, sharing_ranks=params.attention_ranks, router_credit=credit)
        else:
            behind = replace(behind, sharing_ranks=params.ranks)
        if ideal == "any-router":
            router = RouterParams(BEST_ROUTER)
            params = replace(params, router=router, decode=params.decode and replace(params.decode, router=router))
        return replace(params, tiers=(top, behind), top_tiers=1, gpu_tiers=1)


def _slowed(params: FleetParams, slowness: float) -> FleetParams:
    if slowness == 1:
        return params
    decode = params.decode and _slowed(params.decode, slowness)
    return replace(params, timing=params.timing.scaled(slowness), decode=decode)


def _watch(
    bounds: Bounds, floors_s: Latencies, limits: Latencies, margin: float, requests: Array, now_s: float
) -> None:
    """No request can end sooner than now, and those not yet sent count as taking no time."""
    state, sent_s, first_s, end_s = (
        requests[field][bounds.rows] for field in ("state", "sent_s", "first_token_s", "finished_s")
    )
    is_done, has_answered = state == DONE, (state == DONE) | (state == ANSWERING)
    waited_s = np.where(has_answered, first_s, np.where(state == FAILED, end_s, now_s)) - sent_s
    decoding_s = (np.where(is_done, end_s, now_s) - first_s) * has_answered
    values_s = {
        "ttft": waited_s * (requests["attempts"][bounds.rows] > 0),
        "tpot": decoding_s / (bounds.output_tokens - 1).clip(1),
    }
    # Counting is far quicker than taking percentiles.
    if any(
        np.count_nonzero(values_s[key.measure][group] > limit_s) > len(group) * (1 - key.percent / 100)
        for key, limit_s in limits.items()
        for group in bounds.groups[key]
    ):
        so_far = Service(latencies_s=bounds.percentiles_s(values_s["ttft"], values_s["tpot"]), floors_s=floors_s)
        if so_far.miss_factor(limits) > margin * (1 + 1e-4):
            raise _TooLateError(so_far)
