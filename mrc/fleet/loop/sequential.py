"""Serve steps one after another, by the counting rules. Object traces always run this way."""

from typing import NamedTuple, Self

import numpy as np

from mrc.fleet.loop.kv_tiers import ALL_BLOCKS
from mrc.fleet.loop.object_tiers import ObjectTiers
from mrc.fleet.loop.params import CAPACITY, COLD, FleetParams
from mrc.fleet.loop.replicas import Replicas
from mrc.fleet.loop.routers import LLM_D, Router
from mrc.fleet.loop.stack import CACHE
from mrc.jit import helper, inplace_kernel, struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int
from mrc.jit.slices import Slice
from mrc.policies.cache import fact
from mrc.policies.workload import ObjectWorkload

#: With no queues to look at, a router takes this many of the latest steps per node to be in flight.
IN_FLIGHT_PER_NODE = 4
ACCESS = record(u1="source cause")


@helper
def _end_earlier(router: Router, step: int) -> None:
    """With no engines to look at, all steps in flight count as waiting."""
    if step >= IN_FLIGHT_PER_NODE * len(router.loads):
        router.end(step - IN_FLIGHT_PER_NODE * len(router.loads))
    for rank in range(len(router.loads) * (router.settings[0]["rule"] == LLM_D)):
        router.loads[rank]["waiting"] = router.loads[rank]["requests"]


@helper
def serve_in_turn(replicas: Replicas, part: Slice) -> None:
    finder, steps = replicas.tiers.finder, replicas.router.steps
    for step in range(part.start, part.stop):
        now_s = steps.time_us[step] / 1e6
        replicas.focus(step >= steps.first_scored, now_s)
        finder.stack.orders[0]["step"], finder.stack.orders[0]["now_us"] = step, steps.time_us[step]
        _end_earlier(replicas.router, step)
        if not replicas.prompts.prompts[step]["is_refused"]:
            rank, blocks = replicas.route(step, now_s), as_int(finder.stored_blocks[step])
            replicas.prompts.look_up(rank, step, True, now_s)
            replicas.show(rank, step, blocks, as_int(finder.prompt_blocks[step]), ALL_BLOCKS, True, now_s)
        if part.ends_at(step + 1):
            return


@struct
class ObjectLookups(NamedTuple):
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

    @classmethod
    def of(cls, params: FleetParams, workload: ObjectWorkload, *, timed: bool) -> Self:
        steps, (codes, names) = workload.steps, workload.trace.labels("class")
        # Decoding with no prefill in the trace reads KV that was written before it began.
        has_context = bool(workload.passes and workload.passes.is_decode.all())
        return cls(
            sizes_bytes=np.zeros(1, np.int64) if steps.sizes_bytes is None else steps.sizes_bytes,
            is_stored=np.array([name != "kv" or has_context for name in names])[codes],
            outcomes=np.zeros(len(steps.keys), ACCESS),
            starts_s=np.zeros(len(steps) * timed),
            ends_s=np.zeros(len(steps) * timed),
            free_s=np.zeros(params.nodes),
            compute_s=params.scheduling.step_compute_s,
            has_times=workload.time_us is not None and not workload.has_modelled_times,
        )

    def fetch(self, tiers: ObjectTiers, node: int, step: int, now_s: float) -> float:
        """Returns when the node took the step up."""
        stack = tiers.stack
        if stack.is_timed:
            now_s = max(now_s * self.has_times, self.free_s[node])
        ready_s = now_s
        for position in range(tiers.step[1]):
            key, row = tiers.step_key(position), tiers.step[0] + position
            known, source = tiers.buffers.keys[key], tiers.locate(node, key)
            outcome, size_bytes = self.outcomes[row], fact(self.sizes_bytes, row)
            outcome["cause"] = COLD if source < stack.top_tiers else tiers.cause(node, key, source)
            if fact(self.is_stored, row):
                source = min(source, stack.last_resort)
                known["miss_cause"] = CAPACITY
            outcome["source"] = source
            if source >= stack.last_resort and size_bytes != fact(tiers.buffers.sizes_bytes, key):
                tiers.buffers.sizes_bytes[key] = size_bytes
            elif tiers.in_bytes and source < stack.last_resort and stack.tiers[source]["kind"] == CACHE:
                # A hit keeps the stored size, whatever size another node has since fetched.
                tiers.buffers.sizes_bytes[key] = tiers.stored_bytes[stack.cache_number(source, node), key]
            if source < len(stack.tiers):
                if known["rank"] == 0 or known["rank"] == node + 1:
                    ready_s = max(ready_s, known["arrives_s"])
                ready_s = max(ready_s, tiers.read(source, node, key, size_bytes, now_s))
            tiers.touch(node, key, row)
        if stack.is_timed:
            self.starts_s[step] = now_s
            self.ends_s[step] = self.free_s[node] = ready_s + self.compute_s
        return now_s


@inplace_kernel
def serve_objects(tiers: ObjectTiers, router: Router, lookups: ObjectLookups, part: Slice) -> None:
    nodes, steps, stack = len(router.loads), router.steps, tiers.stack
    for step in range(part.start, part.stop):
        stack.links.state[0]["is_counting"] = step >= steps.first_scored and fact(steps.is_in_phase, step) != 0
        stack.orders[0]["now_us"], stack.orders[0]["step"] = steps.time_us[step], step
        _end_earlier(router, step)
        length, now_s = as_int(steps.offsets[step + 1] - steps.offsets[step]), steps.time_us[step] / 1e6
        tiers.step[0], tiers.step[1] = steps.offsets[step], length
        # The passes before the last only expire each node's entries. `place` is large, so it is named once.
        for turn in range(0 if stack.has_ttl else nodes, nodes + 1):
            node, is_step = turn, turn == nodes
            if is_step:
                node = router.route(tiers, step, length, length, now_s)
                now_s = lookups.fetch(tiers, node, step, now_s)
                tiers.publish(node, now_s)
            tiers.place(node, is_step, now_s)
        if part.ends_at(step + 1):
            return
