"""Serve steps one after another, by the counting rules. Object traces always run this way."""

from typing import NamedTuple

from mrc.fleet.loop.hierarchy import ALL_READY, Hierarchy
from mrc.fleet.loop.params import CAPACITY, COLD
from mrc.fleet.loop.prompts import Prompts
from mrc.fleet.loop.routers import Router
from mrc.fleet.loop.steps import Steps
from mrc.jit import helper, inplace_kernel, struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.policies.cache import fact

#: With no queues to look at, a router takes this many of the latest steps per node to be in flight.
IN_FLIGHT_PER_NODE = 4
ACCESS = record(u1="source cause")


@struct
class Accesses(NamedTuple):
    #: Per row, or one for all: the object's bytes, and whether it exists before its first use.
    sizes_bytes: Array
    is_stored: Array
    #: Filled in, per row.
    outcomes: Array
    #: Filled in if timed, per step: when its node took it up, and when it was done.
    starts_s: Array
    ends_s: Array
    #: Per node.
    free_s: Array
    compute_s: float
    #: Without times, each step follows the one before.
    has_times: bool


@helper
def _open(steps: Steps, tiers: Hierarchy, router: Router, step: int, first_step: int) -> int:
    """Bring the fleet up to the step's time, and return the number of its keys."""
    tiers.links.count_from_now(step >= steps.first_scored and fact(steps.is_in_phase, step) != 0)
    tiers.set_clock(steps.time_us[step], step)
    if step - IN_FLIGHT_PER_NODE * len(router.loads) >= first_step:
        router.end(step - IN_FLIGHT_PER_NODE * len(router.loads))
    return steps.expand(step, tiers.step_keys)


@inplace_kernel
def serve_requests(steps: Steps, tiers: Hierarchy, router: Router, prompts: Prompts, first_step: int) -> None:
    nodes = len(router.loads)
    for step in range(first_step, steps.total()):
        length, now_s = _open(steps, tiers, router, step, first_step), steps.time_us[step] / 1e6
        lookup, node = as_int(prompts.prompts[step]["lookup_blocks"]), 0
        # The passes before the last only expire each node's entries. `place` is large, so it is named once.
        for turn in range(0 if tiers.has_ttl else nodes, nodes + 1):
            if turn == nodes:
                node = router.route(tiers, step, lookup, now_s)
                matched = prompts.match(tiers, node, lookup)
                prompts.classify(tiers, node, step, matched, matched)
                prompts.fetch(tiers, node, step, matched, False, now_s)
                for position in range(length):
                    tiers.touch(node, as_int(tiers.step_keys[position]), step, True)
                tiers.publish(node, 0, length, now_s)
            is_step = turn == nodes
            tiers.place(node if is_step else turn, length * is_step, is_step, step, lookup, ALL_READY, now_s)


@inplace_kernel
def serve_accesses(steps: Steps, tiers: Hierarchy, router: Router, accesses: Accesses, first_step: int) -> None:
    nodes = len(router.loads)
    for step in range(first_step, steps.total()):
        length, now_s = _open(steps, tiers, router, step, first_step), steps.time_us[step] / 1e6
        first_row, node = steps.first_row(step), 0
        for turn in range(0 if tiers.has_ttl else nodes, nodes + 1):
            if turn == nodes:
                node = router.route(tiers, step, length, now_s)
                if tiers.is_timed:
                    now_s = max(now_s * accesses.has_times, accesses.free_s[node])
                ready_s = _fetch_objects(tiers, accesses, node, first_row, length, now_s)
                if tiers.is_timed:
                    accesses.starts_s[step] = now_s
                    accesses.ends_s[step] = accesses.free_s[node] = ready_s + accesses.compute_s
            is_step = turn == nodes
            tiers.place(node if is_step else turn, length * is_step, is_step, first_row, 0, ALL_READY, now_s)


@helper
def _fetch_objects(tiers: Hierarchy, accesses: Accesses, node: int, first_row: int, length: int, now_s: float) -> float:
    ready_s = now_s
    for position in range(length):
        key, row = as_int(tiers.step_keys[position]), first_row + position
        known, source = tiers.hand.keys[key], tiers.locate(node, key)
        outcome, size_bytes = accesses.outcomes[row], fact(accesses.sizes_bytes, row)
        outcome["cause"] = COLD if source < tiers.top_tiers else tiers.cause(node, key, source)
        if fact(accesses.is_stored, row):
            source = min(source, tiers.last_resort)
            known["fate"] = CAPACITY
        outcome["source"] = source
        if source >= tiers.last_resort and size_bytes != fact(tiers.hand.sizes_bytes, key):
            tiers.hand.sizes_bytes[key] = size_bytes
        if source < len(tiers.tiers):
            if known["node"] == 0 or known["node"] == node + 1:
                ready_s = max(ready_s, known["arrives_s"])
            ready_s = max(ready_s, tiers.read(source, node, key, 1, size_bytes, now_s))
        tiers.touch(node, key, row, True)
    tiers.publish(node, 0, length, now_s)
    return ready_s
