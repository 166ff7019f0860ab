"""Elastic cost: the GPU time that the work takes, plus rent, wear and fees for one cache and what backs it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mrc.catalog import Tier
from mrc.pricing.node import Node
from mrc.pricing.tiers import Traffic, fees_usd, read_time_s, rent_usd, wear_usd
from mrc.pricing.timing import StepTime

DEFAULT_DECODE_BATCH = 64


class Held(NamedTuple):
    """A tier, how much of it is paid for, and what goes in and out."""

    tier: Tier
    capacity_bytes: float
    traffic: Traffic


class Bill(NamedTuple):
    """Dollars for the scored part of a trace. Rent and wear are None where its duration is unknown."""

    prefill_usd: float
    decode_usd: float
    waiting_usd: float
    rent_usd: float | None
    wear_usd: float | None
    fees_usd: float

    @property
    def usd(self) -> float | None:
        return None if self.rent_usd is None else sum(part or 0.0 for part in self)


def make_bill(
    held: list[Held], duration_s: float | None, usd_per_s: float, prefill_s: float = 0, decode_s: float = 0
) -> Bill:
    waiting_s = sum(read_time_s(tier, traffic) for tier, _, traffic in held)
    rent = wear = None
    if duration_s is not None:
        rent = sum(rent_usd(tier, capacity_bytes, duration_s) for tier, capacity_bytes, _ in held)
        wear = sum(wear_usd(tier, capacity_bytes, duration_s, traffic) for tier, capacity_bytes, traffic in held)
    fees = sum(fees_usd(tier, traffic) for tier, _, traffic in held)
    return Bill(prefill_s * usd_per_s, decode_s * usd_per_s, waiting_s * usd_per_s, rent, wear, fees)


@dataclass(frozen=True)
class GpuWork:
    """The node time that some requests take, as if steps were always full."""

    timing: StepTime
    decode_batch: int
    input_tokens: NDArray[np.float64]
    output_tokens: float
    #: The tokens of context that decoding reads, over all its steps.
    context_tokens: float

    @classmethod
    def of_requests(
        cls, node: Node, input_tokens: NDArray[Any], output_tokens: NDArray[Any], decode_batch: int | None
    ) -> "GpuWork":
        inputs, outputs = input_tokens.astype(np.float64), output_tokens.astype(np.float64)
        work = cls.of_decoding(node, float(outputs.sum()), float(outputs @ (inputs + outputs / 2)), decode_batch)
        return replace(work, input_tokens=inputs)

    @classmethod
    def of_decoding(cls, node: Node, generated: float, context_read: float, decode_batch: int | None) -> "GpuWork":
        """From sums alone, with no prompts."""
        if decode_batch is None:
            sequence_bytes = context_read / max(generated, 1) * node.resident_kv_bytes_per_token
            fitting = node.free_memory_bytes // max(sequence_bytes + node.model.fixed_bytes_per_sequence, 1)
            decode_batch = int(np.clip(fitting, 1, DEFAULT_DECODE_BATCH)) if fitting >= 0 else DEFAULT_DECODE_BATCH
        return cls(StepTime.modelled(node, decode_batch), decode_batch, np.zeros(0), generated, context_read)

    @property
    def decode_s(self) -> float:
        step_s = self.timing.decode_s(0, self.decode_batch)
        return self.output_tokens * step_s / self.decode_batch + self.context_tokens * self.timing.context_s

    def prefill_s(self, cached_tokens: NDArray[Any]) -> float:
        """The time to compute what follows each request's `cached_tokens`."""
        return self.between_s(cached_tokens, self.input_tokens)

    def between_s(self, start_tokens: NDArray[Any], end_tokens: NDArray[Any]) -> float:
        """The time to compute a stretch of each prompt, attending to all that comes before."""
        start, end = (np.asarray(tokens, np.float64) for tokens in (start_tokens, end_tokens))
        return self.stretches_s(end.sum() - start.sum(), float(end @ end - start @ start))

    def stretches_s(self, tokens: float, squares: float) -> float:
        """The same from sums: of the stretches' tokens, and of their ends squared less their starts squared."""
        return float(tokens * self.timing.token_s + squares / 2 * self.timing.pair_s)
