"""How the fleet that a plan leads with fares under growth and faults."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mrc.catalog.systems import with_tier
from mrc.fleet.routing import parse_router
from mrc.planning.evaluation import Evaluation, Plan, evaluate_alone
from mrc.planning.result import StressCase
from mrc.planning.search import Search
from mrc.planning.targets import TTFT, Latencies
from mrc.planning.trials import Conditions
from mrc.results import ratio
from mrc.trace import PrefixTrace, transform
from mrc.trace.rollout import roll_out
from mrc.units import format_duration

_GROWTHS = (2, 10)
#: A grown trace is replayed only up to this many requests, and at so many fleet sizes.
_MOST_GROWN_REQUESTS, _GROWTH_TRIES = 160_000, 4
_AFTER_ROLLOUT_S = 300


def case_row(case: str, evaluation: Evaluation, limits: Latencies) -> StressCase:
    return StressCase(
        case=case,
        ttft_p99_s=evaluation.p99_s,
        tpot_p99_s=evaluation.tpot_p99_s,
        meets_target=evaluation.meets(limits),
        nodes=evaluation.figures["nodes"],
        prefill_nodes=evaluation.figures["prefill_nodes"] or None,
        hit_ratio=evaluation.figures["hit_ratio"],
        usd_per_mtok=evaluation.bill.usd_per_mtok,
        overloaded=evaluation.is_overloaded,
    )


def stress(search: Search, plan: Plan, rival: Plan | None, limits: Latencies) -> Iterator[StressCase]:
    workload, fleet, system = search.bounds.workload, plan.candidate, search.layout(plan.candidate).system
    fleets = {"plan": plan} | ({"HBM only, KV router": rival} if rival and rival.figures is not plan.figures else {})
    if parse_router(system.router).name == "recorded":
        return
    for factor in (factor for factor in _GROWTHS if len(workload.steps) * factor <= _MOST_GROWN_REQUESTS):
        trace = transform.scale(workload.trace, workload.lineage.conversations, factor, search.setup.rules.seed)
        # Named conversations would be other clients than the trace's own.
        if not workload.trace.has("conversation"):
            trace = replace(trace, table=trace.table.drop_columns("conversation"))
        for name, other in fleets.items():
            yield case_row(f"{factor} times the traffic: {name}", _grown(search, other, factor, trace, limits), limits)
    if 1 in (fleet.nodes, fleet.prefill_nodes):
        yield StressCase(case="One node lost", nodes=fleet.nodes - 1, ttft_p99_s=None, meets_target=False)
    else:
        yield case_row("One node lost", search.under(fleet, [Conditions(lost_nodes=1)])[0], limits)
    if workload.trace.has("time_s") and not system.scheduler.clients:
        yield from _rollouts(search, plan, limits)


def _grown(search: Search, plan: Plan, factor: int, trace: PrefixTrace, limits: Latencies) -> Evaluation:
    """Clients and shared tiers grow with the conversations, and the nodes of both roles as needed."""
    layout = search.layout(plan.candidate)
    simulator = search.replayer.traffic(layout.system).simulator.with_trace(trace)
    system = layout.system if plan.candidate.has_routing else layout.system.changed(router="kv-aware")
    clients = system.scheduler.clients
    system = system.changed(scheduler=system.scheduler.changed(clients=clients and clients * factor))
    for tier in layout.tiers:
        if tier.hardware.scope == "fleet" and tier.capacity:
            system = with_tier(system, search.setup.catalog, tier.name, tier.capacity.amount * factor)
    failing, meeting, nodes, found = 0, 0, layout.nodes * factor, []
    for _ in range(_GROWTH_TRIES):
        prefill_nodes = math.ceil(system.prefill_nodes * nodes / layout.nodes)
        found.append(evaluate_alone(search.run(system.changed(nodes=nodes, prefill_nodes=prefill_nodes), simulator)))
        failing, meeting = (failing, nodes) if found[-1].meets(limits) else (nodes, meeting)
        if meeting == failing + 1:
            break
        fewer, more = max((failing + meeting) // 2, int(0.8 * meeting), 1), max(nodes + 1, round(1.2 * nodes))
        nodes = fewer if meeting else more
    return min((fleet for fleet in found if fleet.meets(limits)), key=Evaluation.usd, default=found[0])


def _rollouts(search: Search, plan: Plan, limits: Latencies) -> Iterator[StressCase]:
    """Every prompt changes halfway through."""
    system, nodes = search.layout(plan.candidate).system, plan.candidate.nodes
    simulator, workload = search.replayer.traffic(system).simulator, search.bounds.workload
    at_s = float(np.median(workload.trace.numbers("time_s", np.float64)[workload.scored_steps]))
    for name, copies in (("No rollout", None), ("Prompt rollout", 0), ("Prompt rollout, warmed", nodes)):
        trace = workload.trace
        trace = trace if copies is None else roll_out(trace, workload.lineage.conversations, at_s, copies)
        run = search.run(system, simulator.with_trace(trace))
        after_s = trace.numbers("time_s", np.float64)[run.scored] - at_s
        chosen = (after_s >= 0) & (after_s < _AFTER_ROLLOUT_S)
        hit_ratio = ratio(int(run.cached_tokens[chosen].sum()), int(run.request_tokens[chosen].sum(dtype=np.int64)))
        case, p99_s = f"{name}: the next {format_duration(_AFTER_ROLLOUT_S)}", run.latency_s(99, chosen)
        is_met = (p99_s or 0) <= limits.get(TTFT, math.inf)
        yield StressCase(case=case, nodes=nodes, ttft_p99_s=p99_s, hit_ratio=hit_ratio, meets_target=is_met)
