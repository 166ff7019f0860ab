"""What a replay produced, and what it cost."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from mrc.catalog.system import Accounting
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_traffic, tier_traffic
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.pricing.accounts import ELASTIC, PROVISIONED, RULES, NodeTime, Overheads, dollars_by_part, total_usd
from mrc.pricing.node import HOURS_PER_MONTH
from mrc.pricing.tiers import fees_usd, read_time_s, rent_usd, wear_usd
from mrc.results import Row, ratio


class Ledger:
    def __init__(self, trial: SimulationRun) -> None:
        self._trial, self._layout = trial, trial.layout
        self._input_tokens = self._cached = np.zeros(0, np.int64)
        if trial.outcome.prompts is not None:
            self._input_tokens = trial.request_tokens.sum(axis=(1, 2), dtype=np.int64)
            self._cached = trial.request_tokens[:, :-1].sum(axis=(1, 2), dtype=np.int64)
        elif isinstance(trial.workload, ObjectWorkload) and trial.workload.passes:
            self._input_tokens = trial.workload.step_tokens[0][trial.scored]
            self._cached = np.zeros_like(self._input_tokens)
        self._output_tokens = int(trial.output_tokens.sum())

    @cached_property
    def wasted_draft_tokens(self) -> int:
        rules, decoded = self._layout.design.scheduling, np.maximum(self._trial.output_tokens - 1, 0)
        return int((np.ceil(decoded / rules.tokens_per_step) * (1 + rules.draft_tokens) - decoded).sum())

    @cached_property
    def time(self) -> NodeTime:
        trial, layout, design = self._trial, self._layout, self._layout.design
        waiting_s = sum(
            read_time_s(own.tier, tier_traffic(trial, level, with_weights=False))
            for level, own in enumerate(layout.placed)
            if level
        )
        prefill_s, decode_s = 0.0, design.step_compute_s * len(trial.step_classes)
        if work := layout.work:
            prefill_s = work.between_s(self._cached, self._input_tokens)
            decode_s = (
                work.decode_s
                * (ratio(self._output_tokens, work.output_tokens) or 0)
                / design.scheduling.tokens_per_step
            )
        scheduler = trial.outcome.scheduler
        before_s = float(trial.outcome.arrivals_s[trial.workload.first_scored]) * (trial.workload.time_us is not None)
        return NodeTime(
            prefill_s=prefill_s,
            decode_s=decode_s,
            waiting_s=waiting_s + trial.unhoused_s,
            failed_retries_s=0.0 if scheduler is None else float(scheduler.requests["wasted_s"][trial.scored].sum()),
            wasted_speculation_s=self.wasted_draft_tokens * design.timing.token_s,
            provisioned_s=trial.duration_s and trial.duration_s * design.nodes,
            warmup_s=design.nodes * (before_s + layout.system.startup_s),
        )

    @cached_property
    def overheads(self) -> Overheads:
        trial, layout, duration_s = self._trial, self._layout, self._trial.duration_s
        if duration_s is None or not trial.has_bytes:
            return Overheads(None, None, None, None)
        network = memory = storage = wear = 0.0
        for level, own in enumerate(layout.placed):
            # The GPU's price includes its own memory.
            if not own.tier.is_in_gpu:
                if own.rented_bytes is None:
                    return Overheads(None, None, None, None)
                size_bytes = own.rented_bytes * own.instances
                rent = rent_usd(own.tier, size_bytes, duration_s)
                storage += rent * (own.tier.path == "storage")
                memory += rent * (own.tier.path != "storage")
                wear += wear_usd(own.tier, size_bytes, duration_s, tier_traffic(trial, level))
        for number, (link, design) in enumerate(zip(layout.links, layout.design.links, strict=True)):
            link_hours = -(-layout.design.nodes // design.sharing_nodes) * duration_s / 3600
            network += fees_usd(link, link_traffic(trial, number)) + link.usd_per_link_hour * link_hours
        return Overheads(float(network), memory, storage, wear)

    def parts(self, rule: Accounting = RULES[PROVISIONED]) -> dict[str, float | None]:
        return dollars_by_part(
            self._layout.node, self._layout.system.ownership, self.time.counted_s(rule), self.overheads
        )

    @cached_property
    def usd(self) -> float | None:
        return total_usd(self.parts())

    @property
    def usd_per_mtok(self) -> float | None:
        return ratio(self.usd, (int(self._input_tokens.sum()) + self._output_tokens) / 1e6)

    @property
    def usd_per_month(self) -> float | None:
        return ratio(self.usd, (self._trial.duration_s or 0) / 3600 / HOURS_PER_MONTH)

    @cached_property
    def _is_on_time(self) -> Array:
        """Served, and within the p99 of every budget for its class."""
        trial = self._trial
        if trial.times is None or trial.outcome.prompts is None:
            return np.ones(len(self._input_tokens), bool)
        limits_s = [
            min(
                (budget.p99_s or np.inf for budget in self._layout.system.budgets if budget.class_name in (name, "*")),
                default=np.inf,
            )
            for name in trial.classes[1]
        ]
        return np.asarray(~trial.times.has_failed & (trial.times.latency_s <= np.array(limits_s)[trial.step_classes]))

    def _billable_tokens(self, rule: Accounting) -> int:
        outputs = self._trial.output_tokens
        by_rule = {
            "all": self._input_tokens + outputs,
            "uncached": self._input_tokens - self._cached + outputs,
            "output": outputs,
            "on-time": (self._input_tokens + outputs) * self._is_on_time,
        }
        return int(by_rule[rule.billable].sum())

    def _account(self, name: str, rule: Accounting) -> Row:
        usd, tokens = total_usd(self.parts(rule)), self._billable_tokens(rule)
        hours = ratio(self.time.counted_s(rule), 3600 / self._layout.node.gpu_count)
        amounts = {
            "gpu_hours": hours,
            "usd": usd,
            "billable_tokens": tokens or None,
            "usd_per_mtok": ratio(usd, tokens / 1e6),
        }
        return {"rule": name} | msgspec.structs.asdict(rule) | amounts

    def describe(self) -> dict[str, Any]:
        accounts = {name: self._account(name, rule) for name, rule in (RULES | self._layout.system.accounting).items()}
        provisioned, elastic = self.parts(), self.parts(RULES[ELASTIC])
        return {
            "usd": self.usd,
            "usd_per_mtok": self.usd_per_mtok,
            "usd_per_output_mtok": ratio(self.usd, self._output_tokens / 1e6),
            "usd_per_month": self.usd_per_month,
            "elastic_usd": total_usd(elastic),
            "elastic_usd_per_mtok": self._account(ELASTIC, RULES[ELASTIC])["usd_per_mtok"],
            "gpu_hours": self._account(PROVISIONED, RULES[PROVISIONED])["gpu_hours"],
            "cost_parts": [
                {"part": part, "provisioned_usd": usd, "elastic_usd": elastic[part]}
                for part, usd in provisioned.items()
            ],
            "accounts": list(accounts.values()),
            "node_time_s": self.time._asdict(),
            "throughput": self._throughput(),
        }

    def _throughput(self) -> Row:
        trial, duration_s, scheduler = self._trial, self._trial.duration_s, self._trial.outcome.scheduler
        steps = len(trial.step_classes)
        failed = 0 if trial.times is None else int(trial.times.has_failed.sum())
        found: Row = {"completed_requests": steps - failed, "failed_requests": failed}
        found["requests_per_s"] = ratio(steps - failed, duration_s)
        if not isinstance(trial.workload, PrefixWorkload):
            return found | (
                {"decode_tokens_per_s": ratio(self._output_tokens, duration_s)} if self._output_tokens else {}
            )
        effective = int((trial.output_tokens * self._is_on_time).sum())
        seen = np.minimum(trial.runner.reuse().seen_before[trial.scored], self._input_tokens)
        return found | {
            "retries": 0 if scheduler is None else int((scheduler.requests["attempts"][trial.scored] - 1).sum()),
            "prefill_tokens_per_s": ratio(int((self._input_tokens - self._cached).sum()), duration_s),
            "decode_tokens_per_s": ratio(self._output_tokens, duration_s),
            "effective_output_tokens": effective,
            "effective_output_tokens_per_s": ratio(effective, duration_s),
            "wasted_draft_tokens": self.wasted_draft_tokens,
            "compute_utilisation": self._share_of_peak(self._cached, np.ones(steps, bool)),
            "effective_compute_utilisation": self._share_of_peak(np.maximum(seen, self._cached), self._is_on_time),
            "stalled_share": scheduler and ratio(float(scheduler.nodes["stalled_s"].sum()), self.time.provisioned_s),
        }

    def _share_of_peak(self, skipped_tokens: Array, counts: Array) -> float | None:
        """The operations for the tokens after `skipped_tokens` of the requests that count, over the fleet's peak."""
        node = self._layout.node
        start, end = (
            tokens[counts].astype(float) for tokens in (skipped_tokens, self._input_tokens + self._trial.output_tokens)
        )
        flops = (end - start).sum() * node.model.flops_per_token + (
            end @ end - start @ start
        ) / 2 * node.model.flops_per_token_pair
        return ratio(float(flops), node.peak_flops_per_s * (self.time.provisioned_s or 0))
