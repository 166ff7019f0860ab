"""The counting rules that a user can set, and a trace made ready under them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from mrc.catalog.cache_groups import CacheGroup, needs_checkpoints, vllm_block_tokens
from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.options.counting import DEFAULT_BLOCK_TOKENS, CountingOptions, ForwardPassOptions, HitRuleOption, TtlOption
from mrc.options.kinds import LONGEST_S
from mrc.policies.workload import ObjectWorkload, PrefixWorkload, Workload
from mrc.trace import ObjectTrace, PrefixTrace, Trace
from mrc.trace.accesses import group_into_steps
from mrc.trace.blocks import cut_into_blocks
from mrc.trace.passes import in_batches, is_decode_row, is_token_loop
from mrc.units import format_duration, parse_duration_s, split_quantity
from mrc.warnings import ResultWarning

_IGNORES_CHECKPOINTS = ResultWarning(
    "checkpoints-ignored",
    "--hit-rule any counts every resident block. This model can resume only at a checkpoint of its windows or state, "
    "and those are left out of hits and sizes.",
)


class Rules(CountingOptions, TtlOption, HitRuleOption, ForwardPassOptions):
    """The counting options, with what they do to a trace."""

    @property
    def ttl_us(self) -> int | None:
        return ttl_in_us(self.ttl_s)

    def prepare(
        self,
        trace: Trace,
        cost_per_token_of_depth: float = 0.0,
        step_times: Callable[[ObjectWorkload], Array] | None = None,
        cache_groups: tuple[CacheGroup, ...] = (),
        engine: str | None = None,
    ) -> tuple[Workload, list[ResultWarning]]:
        """The workload, and what the user should know about how it was made.

        `step_times` models the seconds of each step, for an object trace without times.
        """
        if self.batch is not None and not is_token_loop(trace):
            raise MrcError(f"--batch is for traces of experts or decode-time KV, and {trace.origin} is neither.")
        if self.phase != "all" and not (is_token_loop(trace) or (trace.kind == "object" and trace.has("phase"))):
            raise MrcError(f"--phase is for traces of experts or decode-time KV, and {trace.origin} has no phases.")
        warnings = list(trace.provenance.coded_warnings)
        workload: Workload
        if isinstance(trace, PrefixTrace):
            workload = self._prepare_prefix(trace, cost_per_token_of_depth, cache_groups, engine, warnings)
            time_s = trace.numbers("time_s", np.float64)
        else:
            workload = self._prepare_objects(trace, warnings)
            time_s = workload.steps.per_step(workload.trace.numbers("time_s", np.float64))
        time_us = self._times_us(trace, time_s)
        if time_us is None and step_times and isinstance(workload, ObjectWorkload):
            took_s = step_times(workload)
            time_us, workload = _rounded((np.cumsum(took_s) - took_s) * 1e6), replace(workload, has_modelled_times=True)
        if time_us is None:
            problem = "every row has the same time" if trace.has("time_s") else "it has no times"
            for option, value in (("--ttl", self.ttl_s), ("--retain", self.retain_s)):
                if value is not None and not trace.has("time_s"):
                    raise MrcError(f"{option} cannot be applied to {trace.origin}: {problem}. Give --rate.")
            text = f"The trace's duration is unknown, as {problem}, so rent and totals are null. Give --rate."
            warnings.append(ResultWarning("unknown-duration", text))
            time_us = np.zeros(len(time_s), np.int64) if trace.has("time_s") else None
        workload = replace(workload, time_us=time_us, first_scored=self._warmup_steps(len(time_s), time_us))
        if isinstance(workload, ObjectWorkload) and not workload.is_scored.any():
            after = " after its warm-up" if workload.first_scored else ""
            raise MrcError(f"--phase {self.phase} leaves nothing to score: {trace.origin} has no such step{after}.")
        return workload, warnings

    def schedule(self, trace: PrefixTrace) -> tuple[Array | None, int]:
        """Each request's time in microseconds, if they take any time, and the first that is scored."""
        time_us = self._times_us(trace, trace.numbers("time_s", np.float64))
        return time_us, self._warmup_steps(len(trace), time_us)

    def describe(self, workload: Workload) -> dict[str, Any]:
        described: dict[str, Any] = {
            "order": "by time, ties in input order, into an empty cache",
            "warmup_steps": workload.first_scored,
            "ttl_s": None if self.ttl_us is None else self.ttl_us / 1e6,
            "retain_s": self.retain_s,
            "rate_per_s": self.rate,
        }
        if isinstance(workload, ObjectWorkload):
            described |= {"counts": "accesses", "hit_rule": "resident when its step begins", "phase": self.phase}
            return described | {"batch": self.batch, "step_times": "modelled" if workload.has_modelled_times else None}
        blocks: dict[str, Any] = {"block_size": workload.steps.block_tokens, "partial_block": self.partial_block}
        if workload.checkpoints:
            blocks["checkpoints"] = "at each prompt's end and at the deepest prefix seen before; they take room"
        return described | {"counts": "input tokens", "hit_rule": self.hit_rule} | blocks

    def _prepare_prefix(
        self,
        trace: PrefixTrace,
        cost_per_token: float,
        groups: tuple[CacheGroup, ...],
        engine: str | None,
        warnings: list[ResultWarning],
    ) -> PrefixWorkload:
        if self.object_size_bytes is not None:
            raise MrcError(f"--object-size is for object traces, and {trace.origin} is a prefix trace.")
        if self.hit_rule != "leading" and needs_checkpoints(groups):
            groups = ()
            warnings.append(_IGNORES_CHECKPOINTS)
        hashed = trace.hash_block_tokens
        block_tokens = self.block_size or hashed or DEFAULT_BLOCK_TOKENS
        # How coarsely a log was hashed says nothing of the engine's block.
        asked_tokens = self.block_size or DEFAULT_BLOCK_TOKENS
        if engine == "vllm" and (engine_tokens := vllm_block_tokens(groups, asked_tokens)) > asked_tokens:
            if self.block_size:
                warnings.append(_lengthened_block(asked_tokens, engine_tokens))
            else:
                block_tokens = engine_tokens
        if hashed and block_tokens % hashed:
            text = (
                f"The log shows sharing only in blocks of {hashed} tokens. At a block size of {block_tokens}, an "
                "engine could hit a little more than is counted here."
            )
            warnings.append(ResultWarning("coarser-hashes", text))
        blocks = cut_into_blocks(trace, block_tokens, partial_block=self.partial_block)
        workload = PrefixWorkload(trace, blocks, cost_per_depth=cost_per_token * block_tokens)
        return replace(workload, asked_block_tokens=asked_tokens).for_model(groups)

    def _prepare_objects(self, trace: ObjectTrace, warnings: list[ResultWarning]) -> ObjectWorkload:
        if self.block_size or self.partial_block or self.hit_rule != "leading":
            raise MrcError(
                f"--block-size, --partial-block and --hit-rule are for prefix traces, and {trace.origin} is an object "
                "trace."
            )
        trace = self.with_object_sizes(trace)
        kept, steps = group_into_steps(trace if self.batch is None else in_batches(trace, self.batch))
        if kept.has("step") and len(np.unique(steps.per_step(kept.numbers("step", np.int64)))) < len(steps):
            text = "Rows with the same step number lie apart. Each run of neighbouring rows counts as a step."
            warnings.append(ResultWarning("steps-apart", text))
        if self.phase == "all":
            return ObjectWorkload(kept, steps)
        return ObjectWorkload(kept, steps, is_in_phase=steps.per_step(is_decode_row(kept)) == (self.phase == "decode"))

    def with_object_sizes(self, trace: ObjectTrace) -> ObjectTrace:
        if self.object_size_bytes is None:
            return trace
        if trace.has("size_bytes"):
            raise MrcError(f"--object-size would hide the sizes that {trace.origin} has.")
        sizes = pa.array(np.full(len(trace), self.object_size_bytes))
        return replace(trace, table=trace.table.append_column("size_bytes", sizes))

    def _times_us(self, trace: Trace, time_s: Array) -> Array | None:
        if time_s[-1] > time_s[0] and self.rate is not None:
            raise MrcError(f"--rate is for a trace without times, and {trace.origin} has them.")
        if time_s[-1] <= time_s[0] and self.rate is None:
            return None
        return self.steps_in_us(time_s, 0, float(time_s[0]), float(time_s[-1]))

    def steps_in_us(self, time_s: Array, first_step: int, start_s: float, end_s: float) -> Array:
        """The times of the steps from `first_step` on, in a trace that is logged from `start_s` to `end_s`."""
        if end_s > start_s or self.rate is None:
            # Each time is rounded by itself, so that a gap of exactly the TTL stays exact.
            return _rounded(time_s * 1e6) - round(start_s * 1e6)
        if (first_step + len(time_s)) / self.rate > LONGEST_S:
            raise MrcError(f"--rate {self.rate} is too low: the trace would last for millennia.")
        return _rounded(np.arange(first_step, first_step + len(time_s)) * (1e6 / self.rate))

    def _warmup_steps(self, step_count: int, time_us: Array | None) -> int:
        times = None if time_us is None else (int(time_us[-1]), time_us.searchsorted)
        return self.count_warmup(step_count, times)

    def count_warmup(self, step_count: int, times: tuple[int, Callable[[int], Any]] | None) -> int:
        """`times` is the last step's time in microseconds, and what counts the steps before a time."""
        if self.warmup is None:
            return 0
        amount, unit = split_quantity(self.warmup) or (None, "")
        if amount is None or (unit == "" and amount.denominator != 1):
            raise MrcError(f"--warmup {self.warmup!r} is not a share (50%), a whole count (1000) or a duration (10m).")
        if unit in ("", "%"):
            steps = int(amount * step_count / 100 if unit else amount)
        else:
            duration_s = parse_duration_s(self.warmup, "--warmup", allow_zero=True)
            if times is None:
                raise MrcError("a --warmup given as a duration needs times, and the trace has none. Give --rate.")
            steps = int(times[1](_microseconds(duration_s))) if duration_s else 0
        if steps >= step_count:
            lasting = f" over {format_duration(times[0] / 1e6)}" if times is not None else ""
            raise MrcError(
                f"--warmup {self.warmup} leaves nothing to score: the trace has {step_count:,} steps{lasting}."
            )
        return steps


def _lengthened_block(asked_tokens: int, engine_tokens: int) -> ResultWarning:
    text = (
        f"vLLM lengthens a block of {asked_tokens:,} tokens to {engine_tokens:,}, to fit this model's state. Here only "
        "analyze's policy vllm does, so others may hit more than vLLM could. Leave out --block-size."
    )
    return ResultWarning("engine-lengthens-block", text)


def without_engine_checkpoints(policies: list[str]) -> list[ResultWarning]:
    """For engines that run on a model with checkpoints, but not through their own manager of those."""
    text = (
        f"{', '.join(policies)} here keeps mrc's checkpoints, not the engine's. Those are modelled only in analyze, "
        "for vllm and sglang without a TTL or parts."
    )
    return [ResultWarning("not-the-engines-checkpoints", text)] if policies else []


def ttl_in_us(ttl_s: float | None) -> int | None:
    return None if ttl_s is None else _microseconds(ttl_s)


def scored_duration_s(workload: Workload) -> float | None:
    """None where the trace does not say. With one phase scored, the time that the other takes is left out."""
    if workload.time_us is None or workload.has_modelled_times:
        return None
    if isinstance(workload, ObjectWorkload) and workload.is_in_phase is not None:
        return float(np.diff(workload.time_us).sum(where=workload.is_scored[:-1])) / 1e6 or None
    return float(workload.time_us[-1] - workload.time_us[workload.first_scored]) / 1e6 or None


def _rounded(values: Array) -> Array:
    return np.asarray(np.rint(values), np.int64)


def _microseconds(duration_s: float) -> int:
    return max(1, round(min(duration_s, LONGEST_S) * 1e6))
