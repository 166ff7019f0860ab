"""A model that is larger than the GPU: what fits, how fast each way to run it decodes, and what a target needs."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mrc.analysis.setup import PreparedTrace
from mrc.jit.arrays import Array
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import ObjectWorkload
from mrc.pricing.bill import Bill, NodeTime, TierUsage
from mrc.pricing.node import GB
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.runner import Cell
from mrc.replay.single import Outcome
from mrc.replay.token_loop import TokenLoop, highest_expert_id
from mrc.results import Row

_SEARCH_TOLERANCE = 1.01


def describe_offload(prepared: PreparedTrace) -> dict[str, Any] | None:
    """For the scored decode tokens. None unless the trace has all of a model's weights, with sizes."""
    workload, loop = prepared.workload, prepared.loop
    if not (loop and loop.holds_weights and workload.trace.has("size_bytes") and loop.model_share == 1):
        return None
    assert isinstance(workload, ObjectWorkload)
    decoding = replace(workload, is_in_phase=workload.is_decode)
    if loop.dense_layer_bytes is None or not decoding.step_tokens[1][decoding.scored_steps].any():
        return None
    return _Offload(prepared, decoding, loop).describe(prepared.setup.options.target_tokens_per_s)


class _Offload:
    def __init__(self, prepared: PreparedTrace, workload: ObjectWorkload, loop: TokenLoop) -> None:
        assert prepared.hardware.backing is not None
        self._runner, self._workload, self._loop = prepared.runner.for_part(workload), workload, loop
        self._specs = [spec for spec in prepared.setup.policies if not spec.is_offline] or [PolicySpec.parse("lru")]
        self._backing, self._cpu_gb_s = prepared.hardware.backing, prepared.setup.options.cpu_gb_s
        self._rows = workload.scored_rows
        self._layers = np.unique(workload.trace.numbers("layer", np.int64), return_inverse=True)[1]
        self._tokens = int(workload.step_tokens[1][workload.scored_steps].sum())
        self._compute_s = float(loop.step_compute_s(workload)[workload.scored_steps].sum())
        self._sizes_bytes = workload.trace.numbers("size_bytes", np.int64)[self._rows]
        self._steps = workload.steps.per_access(np.arange(len(workload.steps)))[self._rows]
        self._layer_bytes = self._stored_bytes()
        self._all_bytes = int(self._layer_bytes.sum())

    def describe(self, target: float | None) -> dict[str, Any]:
        loop, batch = self._loop, self._workload.decode_batch
        budget_bytes = loop.budget_bytes(batch)
        return {
            "usable_memory_bytes": loop.node.usable_memory_bytes,
            "dense_bytes": loop.resident_bytes,
            "kv_bytes": loop.kv_bytes(batch),
            "batch": batch,
            "expert_budget_bytes": max(budget_bytes, 0),
            "all_experts_bytes": self._all_bytes,
            "streams_dense": loop.streams_dense,
            "cpu_gb_s": self._cpu_gb_s,
            "unbounded_tokens_per_s": self._tokens / self._compute_s,
            "ways": self._ways(budget_bytes) if 0 < budget_bytes < self._all_bytes else [],
            "target": None if target is None else self._for_target(target),
        }

    def _stored_bytes(self) -> Array:
        """Per layer: every expert, used or not, and the dense weights if they are streamed."""
        loop = self._loop
        sizes_bytes = loop.trace.numbers("size_bytes", np.int64)
        if not loop.trace.has("size_bytes"):
            sizes_bytes[:] = self._sizes_bytes[0]
        if loop.model and loop.model.experts:
            count = loop.model.experts.count
        else:
            most_used = np.bincount(self._layers[self._workload.steps.previous < 0]).max()
            count = max(most_used, (highest_expert_id(loop) or 0) + 1)
        expert_bytes, dense_bytes = (loop.per_layer(sizes_bytes * flags) for flags in (loop.is_expert, ~loop.is_expert))
        return np.asarray(count * expert_bytes + dense_bytes)

    def _ways(self, budget_bytes: int) -> list[Row]:
        spec, outcome = self._best(budget_bytes)
        kept = int(np.searchsorted(np.cumsum(self._layer_bytes[::-1]), budget_bytes, side="right"))
        cache = {"way": "cache", "policy": spec.text, "layers_on_gpu": None}
        static = {"way": "static", "policy": None, "layers_on_gpu": kept}
        is_cached, is_static = outcome.hits[self._rows], self._layers[self._rows] >= len(self._layer_bytes) - kept
        rows = [
            cache | self._over_link(is_cached, outcome.prefetched),
            static | self._over_link(is_static, 0),
        ]
        if self._backing.path == "next-tier":
            rows += [cache | self._on_cpu(is_cached, outcome.written), static | self._on_cpu(is_static, 0)]
        return rows

    def _best(self, capacity_bytes: int) -> tuple[PolicySpec, Outcome]:
        runs = [(spec, self._runner.run(Cell(spec, capacity_bytes, True))) for spec in self._specs]
        return max(runs, key=lambda run: self._speed(run[1]))

    def _speed(self, outcome: Outcome) -> float:
        return float(self._over_link(outcome.hits[self._rows], outcome.prefetched)["tokens_per_s"])

    def _missing_steps(self, is_hit: Array) -> int:
        return int(np.count_nonzero(np.bincount(self._steps[~is_hit])))

    def _over_link(self, is_hit: Array, prefetched_bytes: int) -> Row:
        moved_bytes = int(self._sizes_bytes.sum(where=~is_hit)) + prefetched_bytes
        waiting_s = read_time_s(self._backing, Traffic(moved_bytes, fetches=self._missing_steps(is_hit)))
        return self._figures("link", is_hit, moved_bytes, self._compute_s + waiting_s)

    def _on_cpu(self, is_hit: Array, refilled_bytes: int) -> Row:
        """The CPU reads each missed expert once, and a layer's activations go there and back.

        A cache still takes in what its policy admits. That goes on in the background, as fast as the link allows.
        """
        cpu_s = int(self._sizes_bytes.sum(where=~is_hit)) / (self._cpu_gb_s * GB)
        round_trips_s = 2 * self._backing.latency_s * self._missing_steps(is_hit)
        busy_s = max(self._compute_s + cpu_s + round_trips_s, read_time_s(self._backing, Traffic(refilled_bytes)))
        return self._figures("cpu", is_hit, refilled_bytes, busy_s)

    def _figures(self, misses: str, is_hit: Array, moved_bytes: int, busy_s: float) -> Row:
        backing = TierUsage(self._backing, self._all_bytes, Traffic(moved_bytes))
        # The ways are compared on one machine, where no link charges a fee.
        bill = Bill(self._loop.node, NodeTime(decode_s=busy_s), [backing], links=(), duration_s=busy_s)
        return {
            "misses": misses,
            "hit_ratio": float(is_hit.mean()),
            "link_bytes_per_token": moved_bytes / self._tokens,
            "tokens_per_s": self._tokens / busy_s,
            "usd_per_output_mtok": bill.per_mtok(self._tokens),
        }

    def _for_target(self, target: float) -> Row:
        """A bisection. Few policies lose speed with size, so it finds the least cache or one close to it."""
        found: Row = {"tokens_per_s": target, "cache_bytes": None, "gpu_memory_bytes": None, "policy": None}
        if target > self._tokens / self._compute_s:
            return found
        low, high = int(self._sizes_bytes.min()) // 2 or 1, self._all_bytes
        # With room for everything, the weights are loaded beforehand and nothing misses.
        if self._over_link(np.zeros(len(self._steps), bool), 0)["tokens_per_s"] >= target:
            high = 0
        while high > low * _SEARCH_TOLERANCE + 1:
            middle = (low + high) // 2
            spec, outcome = self._best(middle)
            if self._speed(outcome) >= target:
                high, found["policy"] = middle, spec.text
            else:
                low = middle
        node = self._loop.node
        needed_bytes = high + node.usable_memory_bytes - self._loop.budget_bytes(self._workload.decode_batch)
        usable_share = node.usable_memory_bytes / (node.gpu_count * node.gpu.memory_gb * GB)
        return found | {"cache_bytes": high, "gpu_memory_bytes": math.ceil(needed_bytes / usable_share)}
