"""What a replay produced, and what it cost."""

from dataclasses import replace
from functools import cached_property

import msgspec
import numpy as np

from mrc.fleet.rows import CostPart
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.traffic import link_traffic, tier_traffic
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import ELASTIC, PROVISIONED, RULES, Bill, LinkUsage, NodeTime
from mrc.pricing.step_time import attention_pairs
from mrc.pricing.tiers import read_time_s
from mrc.results import Row, ratio


class Ledger:
    def __init__(self, run: SimulationRun) -> None:
        self._run, self._layout = run, run.layout
        self._input_tokens, self._cached, _ = run.served
        self._output_tokens = int(run.output_tokens.sum())

    @cached_property
    def work(self) -> NodeTime:
        """At the usual batch, and as if no fetch overlapped with anything."""
        run, requests = self._run, self._run.outcome.requests
        lower_tiers = list(enumerate(self._layout.tiers))[1:]
        reads_s = (read_time_s(tier.hardware, tier_traffic(run, at, with_weights=False)) for at, tier in lower_tiers)
        return run.work_time._replace(
            waiting_s=sum(reads_s) + run.host_read_s,
            failed_retries_s=0.0 if requests is None else float(requests["wasted_s"][run.scored].sum()),
        )

    @cached_property
    def time(self) -> NodeTime:
        """A real run can beat `work`, and is then not charged more than its nodes spent."""
        run, layout = self._run, self._layout
        before_s = float(run.outcome.arrivals_s[run.workload.first_scored]) * (run.workload.time_us is not None)
        return (self.work if run.spent_s is None else self.work.within(run.spent_s))._replace(
            provisioned_s=run.duration_s and run.duration_s * layout.nodes,
            warmup_s=layout.nodes * (before_s + layout.system.startup_s),
        )

    @cached_property
    def bill(self) -> Bill:
        run, layout = self._run, self._layout
        links = [
            LinkUsage(link, link_traffic(run, number), count)
            for number, (link, count) in enumerate(zip(layout.links, layout.link_counts, strict=True))
        ]
        rented = layout.rented_tiers()
        tiers = [usage._replace(traffic=tier_traffic(run, position)) for position, usage in rented.items()]
        has_sizes = run.has_bytes and all(layout.tiers[position].rented_bytes is not None for position in rented)
        duration_s, tokens = run.duration_s if has_sizes else None, (int(self._input_tokens.sum()), self._output_tokens)
        return Bill(layout.node, self.time, tiers, links, duration_s, *tokens, PROVISIONED, layout.system.ownership)

    @cached_property
    def _is_on_time(self) -> Array:
        """Served, and within the p99 of every budget for its class."""
        run = self._run
        if run.times is None or run.outcome.prompts is None:
            return np.ones(len(self._input_tokens), bool)
        budgets = [budget for budget in self._layout.system.budgets if budget.p99_s]
        by_class = ([budget.p99_s for budget in budgets if budget.class_name in (name, "*")] for name in run.classes[1])
        limits_s = np.array([min(filter(None, limits), default=np.inf) for limits in by_class])
        return np.asarray(~run.times.has_failed & (run.times.latency_s <= limits_s[run.step_classes]))

    @cached_property
    def elastic(self) -> Bill:
        return replace(self.bill, rule=ELASTIC)

    def totals(self) -> dict[str, float | None]:
        elastic = {"elastic_usd": self.elastic.usd, "elastic_usd_per_mtok": self.elastic.usd_per_mtok}
        return self.bill.totals() | {"usd_per_month": self.bill.usd_per_month} | elastic

    def cost_parts(self) -> list[CostPart]:
        parts, elastic = self.bill.parts.items(), self.elastic.parts
        return [CostPart(part=part, provisioned_usd=usd, elastic_usd=elastic[part]) for part, usd in parts]

    def accounts(self) -> list[Row]:
        inputs, outputs, rows = self._input_tokens, self._run.output_tokens, []
        billable = {
            "all": inputs + outputs,
            "uncached": inputs - self._cached + outputs,
            "output": outputs,
            "on-time": (inputs + outputs) * self._is_on_time,
        }
        for name, rule in (RULES | self._layout.system.accounting).items():
            bill, tokens = replace(self.bill, rule=rule), int(billable[rule.billable].sum())
            row = {"rule": name, **msgspec.structs.asdict(rule), "gpu_hours": bill.gpu_hours, "usd": bill.usd}
            rows.append(row | {"billable_tokens": tokens or None, "usd_per_mtok": bill.per_mtok(tokens)})
        return rows

    def throughput(self) -> dict[str, float | None]:
        run, duration_s, requests = self._run, self._run.duration_s, self._run.outcome.requests
        steps, failed = len(run.step_classes), run.failed_requests
        found: dict[str, float | None] = {"completed_requests": steps - failed, "failed_requests": failed}
        found["requests_per_s"] = ratio(steps - failed, duration_s)
        if self._output_tokens or isinstance(run.workload, PrefixWorkload):
            found["decode_tokens_per_s"] = ratio(self._output_tokens, duration_s)
        if not isinstance(run.workload, PrefixWorkload):
            return found
        effective = int((run.output_tokens * self._is_on_time).sum())
        seen = np.minimum(run.layout.runner.reuse().seen_before[run.scored], self._input_tokens)
        return found | {
            "retries": 0 if requests is None else int((requests["attempts"][run.scored] - 1).sum()),
            "prefill_tokens_per_s": ratio(int((self._input_tokens - self._cached).sum()), duration_s),
            "effective_output_tokens": effective,
            "effective_output_tokens_per_s": ratio(effective, duration_s),
            "wasted_draft_tokens": run.served.wasted_draft_tokens(self._layout),
            "compute_utilisation": self._share_of_peak(self._cached, np.ones(steps, bool)),
            "effective_compute_utilisation": self._share_of_peak(np.maximum(seen, self._cached), self._is_on_time),
            "stalled_share": ratio(run.stalled_s, self.time.provisioned_s),
        }

    def _share_of_peak(self, skipped_tokens: Array, counts: Array) -> float | None:
        """The operations for the tokens after `skipped_tokens` of the requests that count, over the fleet's peak."""
        node = self._layout.node
        skipped = skipped_tokens[counts].astype(float)
        tokens = (self._input_tokens + self._run.output_tokens)[counts] - skipped
        pairs = attention_pairs(skipped, tokens).sum()
        flops = tokens.sum() * node.model.flops_per_token + pairs * node.model.flops_per_token_pair
        return ratio(float(flops), node.peak_flops_per_s * (self.time.provisioned_s or 0))
