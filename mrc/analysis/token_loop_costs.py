"""A cache inside the token loop as bytes per token, tokens a second and dollars."""

from typing import Any

import numpy as np

from mrc.analysis.costs import Hardware, ObjectPricing, links_of, waiting_s
from mrc.policies.workload import ObjectWorkload
from mrc.pricing.bill import Bill, NodeTime, TierUsage
from mrc.pricing.sums import ObjectsServed
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.capacities import Capacity
from mrc.replay.single import Outcome
from mrc.replay.token_loop import TokenLoop
from mrc.results import Row, ratio

_PER_TOKEN = ("weight_miss_bytes", "expert_miss_bytes", "link_tokens_per_s", "tokens_per_s")


class LoopPricing(ObjectPricing):
    """The GPU computes a step and waits for its misses, one after the other. Its price includes its own memory."""

    def __init__(self, hardware: Hardware, workload: ObjectWorkload, loop: TokenLoop) -> None:
        super().__init__(hardware, workload)
        self._loop = loop
        inputs, outputs = (tokens[workload.scored_steps] for tokens in workload.step_tokens)
        self._input_tokens, self._output_tokens = int(inputs.sum()), int(outputs.sum())
        is_decode = workload.is_decode[workload.scored_steps]
        compute_s = loop.step_compute_s(workload)[workload.scored_steps]
        self._prefill_s, self._decode_s = float(compute_s[~is_decode].sum()), float(compute_s[is_decode].sum())
        self._row_steps = workload.steps.per_access(np.arange(len(workload.steps)))[self._scored]
        codes, names = workload.trace.labels("class")
        self._classes, self._class_names = codes[self._scored], names

    def describe(self) -> dict[str, Any]:
        return self._loop.describe() | self._hardware.describe()

    def served(self, outcome: Outcome) -> ObjectsServed:
        """The misses of a step are fetched together, so it waits out the latency once."""
        missing_steps = np.count_nonzero(np.bincount(self._row_steps[~outcome.hits[self._scored]]))
        return super().served(outcome)._replace(fetches=int(missing_steps))

    def row(self, capacity: Capacity, outcome: Outcome) -> Row:
        row = super().row(capacity, outcome)
        if self._steps.sizes_bytes is None:
            return row | dict.fromkeys(_PER_TOKEN)
        missed_bytes = self._steps.sizes_bytes[self._scored] * ~outcome.hits[self._scored]
        by_class = dict(zip(self._class_names, np.bincount(self._classes, missed_bytes).tolist(), strict=False))
        busy_s, tier = self._prefill_s + self._decode_s + row["miss_time_s"], self._hardware.tier
        if not tier.is_in_gpu:
            busy_s += read_time_s(tier, Traffic(row["read_bytes"], fetches=row["hits"]))
        return row | {
            "miss_bytes_per_token": ratio(row["miss_bytes"], self._output_tokens),
            "weight_miss_bytes": round(by_class.get("weight", 0) + by_class.get("expert", 0)),
            "expert_miss_bytes": round(by_class.get("expert", 0)),
            "link_tokens_per_s": ratio(self._output_tokens or None, row["miss_time_s"]),
            "tokens_per_s": ratio(self._output_tokens or None, busy_s),
        }

    def _bill(self, tiers: list[TierUsage]) -> Bill:
        tiers = [usage for usage in tiers if not usage.tier.is_in_gpu]
        time = NodeTime(self._prefill_s, self._decode_s, waiting_s(tiers))
        tokens = self._input_tokens, self._output_tokens
        return Bill(self._loop.node, time, tiers, links_of(tiers), self._duration_s or time.useful_s, *tokens)
