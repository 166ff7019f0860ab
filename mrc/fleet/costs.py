"""What a replay produced, and what it cost."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from mrc.catalog.system import Accounting
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_traffic, tier_traffic
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.pricing.bill import ELASTIC, PROVISIONED, RULES, Bill, LinkUsage, NodeTime
from mrc.pricing.step_time import attention_pairs
from mrc.pricing.tiers import read_time_s
from mrc.results import Row, ratio


class Ledger:
    def __init__(self, run: SimulationRun) -> None:
        self._run, self._layout = run, run.layout
        self._input_tokens = self._cached = np.zeros(0, np.int64)
        if run.outcome.prompts is not None:
            self._input_tokens = run.request_tokens.sum(axis=(1, 2), dtype=np.int64)
            self._cached = run.cached_tokens
        elif isinstance(run.workload, ObjectWorkload) and run.workload.passes:
            self._input_tokens = run.workload.step_tokens[0][run.scored]
            self._cached = np.zeros_like(self._input_tokens)
        self._output_tokens = int(run.output_tokens.sum())

    @cached_property
    def wasted_draft_tokens(self) -> int:
        rules, decoded = self._layout.design.scheduling, np.maximum(self._run.output_tokens - 1, 0)
        return int((np.ceil(decoded / rules.tokens_per_step) * (1 + rules.draft_tokens) - decoded).sum())

    @cached_property
    def time(self) -> NodeTime:
        run, layout, design = self._run, self._layout, self._layout.design
        waiting_s = sum(
            read_time_s(placed.tier, tier_traffic(run, level, with_weights=False))
            for level, placed in enumerate(layout.placed)
            if level
        )
        prefill_s, decode_s = 0.0, design.step_compute_s * len(run.step_classes)
        if work := layout.work:
            prefill_s = work.prefill_s(self._cached, self._input_tokens)
            served_share = ratio(self._output_tokens, work.output_tokens) or 0
            decode_s = work.decode_s * served_share / design.scheduling.tokens_per_step
        scheduler = run.outcome.scheduler
        before_s = float(run.outcome.arrivals_s[run.workload.first_scored]) * (run.workload.time_us is not None)
        return NodeTime(
            prefill_s=prefill_s,
            decode_s=decode_s,
            waiting_s=waiting_s + run.unhoused_s,
            failed_retries_s=0.0 if scheduler is None else float(scheduler.requests["wasted_s"][run.scored].sum()),
            wasted_speculation_s=float(design.timing.time_s(tokens=self.wasted_draft_tokens)),
            provisioned_s=run.duration_s and run.duration_s * design.nodes,
            warmup_s=design.nodes * (before_s + layout.system.startup_s),
        )

    @cached_property
    def bill(self) -> Bill:
        run, layout = self._run, self._layout
        links = [
            LinkUsage(link, link_traffic(run, number), -(-layout.design.nodes // params.sharing_nodes))
            for number, (link, params) in enumerate(zip(layout.links, layout.design.links, strict=True))
        ]
        rented = layout.rented_tiers()
        tiers = [usage._replace(traffic=tier_traffic(run, level)) for level, usage in rented.items()]
        has_sizes = run.has_bytes and all(layout.placed[level].rented_bytes is not None for level in rented)
        duration_s, tokens = run.duration_s if has_sizes else None, (int(self._input_tokens.sum()), self._output_tokens)
        return Bill(layout.node, self.time, tiers, links, duration_s, *tokens, PROVISIONED, layout.system.ownership)

    @cached_property
    def _is_on_time(self) -> Array:
        """Served, and within the p99 of every budget for its class."""
        run = self._run
        if run.times is None or run.outcome.prompts is None:
            return np.ones(len(self._input_tokens), bool)
        limits_s = [
            min(
                (budget.p99_s or np.inf for budget in self._layout.system.budgets if budget.class_name in (name, "*")),
                default=np.inf,
            )
            for name in run.classes[1]
        ]
        return np.asarray(~run.times.has_failed & (run.times.latency_s <= np.array(limits_s)[run.step_classes]))

    def _billable_tokens(self, rule: Accounting) -> int:
        outputs = self._run.output_tokens
        by_rule = {
            "all": self._input_tokens + outputs,
            "uncached": self._input_tokens - self._cached + outputs,
            "output": outputs,
            "on-time": (self._input_tokens + outputs) * self._is_on_time,
        }
        return int(by_rule[rule.billable].sum())

    def _account(self, name: str, rule: Accounting) -> Row:
        bill, tokens = replace(self.bill, rule=rule), self._billable_tokens(rule)
        amounts = {
            "gpu_hours": bill.gpu_hours,
            "usd": bill.usd,
            "billable_tokens": tokens or None,
            "usd_per_mtok": bill.per_mtok(tokens),
        }
        return {"rule": name} | msgspec.structs.asdict(rule) | amounts

    def describe(self) -> dict[str, Any]:
        bill, elastic = self.bill, replace(self.bill, rule=ELASTIC)
        return bill.totals() | {
            "usd_per_month": bill.usd_per_month,
            "elastic_usd": elastic.usd,
            "elastic_usd_per_mtok": elastic.usd_per_mtok,
            "gpu_hours": bill.gpu_hours,
            "cost_parts": [
                {"part": part, "provisioned_usd": usd, "elastic_usd": elastic.parts[part]}
                for part, usd in bill.parts.items()
            ],
            "accounts": [self._account(*named) for named in (RULES | self._layout.system.accounting).items()],
            "node_time_s": self.time._asdict(),
            "throughput": self._throughput(),
        }

    def _throughput(self) -> Row:
        run, duration_s, scheduler = self._run, self._run.duration_s, self._run.outcome.scheduler
        steps = len(run.step_classes)
        failed = 0 if run.times is None else int(run.times.has_failed.sum())
        found: Row = {"completed_requests": steps - failed, "failed_requests": failed}
        found["requests_per_s"] = ratio(steps - failed, duration_s)
        if not isinstance(run.workload, PrefixWorkload):
            return found | (
                {"decode_tokens_per_s": ratio(self._output_tokens, duration_s)} if self._output_tokens else {}
            )
        effective = int((run.output_tokens * self._is_on_time).sum())
        seen = np.minimum(run.runner.reuse().seen_before[run.scored], self._input_tokens)
        return found | {
            "retries": 0 if scheduler is None else int((scheduler.requests["attempts"][run.scored] - 1).sum()),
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
        skipped = skipped_tokens[counts].astype(float)
        tokens = (self._input_tokens + self._run.output_tokens)[counts] - skipped
        pairs = attention_pairs(skipped, tokens).sum()
        flops = tokens.sum() * node.model.flops_per_token + pairs * node.model.flops_per_token_pair
        return ratio(float(flops), node.peak_flops_per_s * (self.time.provisioned_s or 0))
