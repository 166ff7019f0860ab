"""What a replay produced, and what it cost."""

from dataclasses import replace
from functools import cached_property

import msgspec
import numpy as np

from mrc.catalog import Link
from mrc.fleet.latency import tpots_s
from mrc.fleet.rows import Bottleneck, CostPart, LinkRow, NodeGroupRow
from mrc.fleet.simulation import SimulationRun
from mrc.fleet.tiering import NodeGroup
from mrc.fleet.traffic import link_traffic, tier_traffic
from mrc.fleet.work import prefill_weight
from mrc.jit.arrays import Array
from mrc.policies.workload import PrefixWorkload
from mrc.pricing.bill import ELASTIC, PROVISIONED, RULES, Bill, LinkUsage, NodeTime, TierUsage
from mrc.pricing.step_time import attention_pairs
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.results import Row, ratio


class Ledger:
    def __init__(self, run: SimulationRun) -> None:
        self._run, self._layout = run, run.layout
        self._input_tokens, self._cached, _ = run.served
        self._output_tokens = int(run.output_tokens.sum())

    @cached_property
    def work(self) -> NodeTime:
        """In full batches, and as if no fetch overlapped with anything. Prefill includes what was repeated."""
        run, requests = self._run, self._run.outcome.requests
        lower_tiers = list(enumerate(self._layout.tiers))[1:]
        reads_s = (read_time_s(tier.hardware, tier_traffic(run, at, with_weights=False)) for at, tier in lower_tiers)
        weight = prefill_weight(self._layout)
        return run.work_time._replace(
            prefill_s=run.work_time.prefill_s + self.recomputed_s,
            waiting_s=sum(reads_s) * weight + run.host_read_s,
            failed_retries_s=0.0 if requests is None else float(requests["wasted_s"][run.scored].sum()) * weight,
        )

    @property
    def recomputed_s(self) -> float:
        """The node time of computing preempted requests again. Only nodes that decode preempt."""
        requests = self._run.outcome.requests
        return 0.0 if requests is None else float(requests["recomputed_s"][self._run.scored].sum())

    @cached_property
    def time(self) -> NodeTime:
        """A real run can beat `work`, and is then not charged more than its nodes spent."""
        run = self._run
        return (self.work if run.spent_s is None else self.work.within(run.spent_s))._replace(
            provisioned_s=run.duration_s and run.duration_s * run.paid_nodes, warmup_s=run.warmup_node_s
        )

    def _rented_links(self, group: NodeGroup, link: Link) -> float:
        return self._run.mean_count(group, link.link_scope, -(-group.nodes // group.sharing_nodes(link.link_scope)))

    @cached_property
    def bill(self) -> Bill:
        run, layout = self._run, self._layout
        links = [
            LinkUsage(link, link_traffic(run, number), self._rented_links(layout.front, link))
            for number, link in enumerate(layout.links)
        ]
        if fabric := layout.fabric:
            # Nodes that reach a tier over it already pay for it.
            sides = [layout.decode, *[layout.prefill] * all(link.name != fabric.name for link in layout.links)]
            count = sum(self._rented_links(side, fabric) for side in sides if side)
            moved = link_traffic(run, len(links)) if len(links) < len(run.links) else Traffic()
            links.append(LinkUsage(fabric, moved, count))
        rented = layout.rented_tiers()
        tiers = [TierUsage(usage.tier, run.rented_bytes(at), tier_traffic(run, at)) for at, usage in rented.items()]
        has_sizes = run.has_bytes and all(layout.tiers[position].rented_bytes is not None for position in rented)
        duration_s, tokens = run.duration_s if has_sizes else None, (int(self._input_tokens.sum()), self._output_tokens)
        return Bill(layout.node, self.time, tiers, links, duration_s, *tokens, PROVISIONED, layout.system.ownership)

    @cached_property
    def _is_on_time(self) -> Array:
        """Served, and within the p99 TTFT and TPOT of every budget for its class."""
        run = self._run
        if run.times is None or run.outcome.prompts is None:
            return np.ones(len(self._input_tokens), bool)
        is_late, per_token_s = ~run.is_served, tpots_s(run)
        for budget in self._layout.system.budgets:
            is_bound = np.array([budget.class_name in (name, "*") for name in run.classes[1]])[run.step_classes]
            for times_s, limit_s in ((run.times.latency_s, budget.p99_s), (per_token_s, budget.tpot_p99_s)):
                is_late |= is_bound & (times_s > (limit_s or np.inf))
        return np.asarray(~is_late)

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
        completed = int(run.is_served.sum())
        found: dict[str, float | None] = {"completed_requests": completed, "failed_requests": run.failed_requests}
        found["requests_per_s"] = ratio(completed, duration_s)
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
            "compute_utilisation": self._share_of_peak(self._cached, run.is_served),
            "effective_compute_utilisation": self._share_of_peak(np.maximum(seen, self._cached), self._is_on_time),
            "stalled_share": ratio(run.stalled_s, self.time.provisioned_s),
        }

    def node_groups(self) -> list[NodeGroupRow]:
        """How busy the nodes of each role were, where requests are served in time."""
        layout, engines, duration_s = self._layout, self._run.outcome.engines, self._run.duration_s
        if engines is None or not duration_s:
            return []
        rows, sides = [], {"prefill": layout.prefill, "decode": layout.decode}
        for role, side in (sides if layout.prefill else {"prefill and decode": layout.decode}).items():
            assert side is not None
            own = engines[engines["is_prefill"] == (role == "prefill")]
            paid = self._run.paid_shares(side)
            used = (np.minimum(own[key] / duration_s, paid) for key in ("busy_s", "stalled_s"))
            busy, stalled = (float(shares.sum() / paid.sum()) for shares in used)
            gpus = side.node.gpu_count
            rows.append(NodeGroupRow(role=role, nodes=side.nodes, gpus=gpus, busy_share=busy, stalled_share=stalled))
        return rows

    def bottleneck(self, links: list[LinkRow]) -> Bottleneck | None:
        run, layout, time = self._run, self._layout, self.time
        if not time.provisioned_s:
            return None
        work_s = {
            "prefill": time.prefill_s + time.failed_retries_s,
            "decode": time.decode_s + time.wasted_speculation_s,
        }
        uses = {kind: time_s / time.provisioned_s for kind, time_s in work_s.items()}
        if layout.prefill:
            decode_share = run.mean_nodes(layout.decode) / run.paid_nodes
            uses = {"prefill": uses["prefill"] / (1 - decode_share), "decode": uses["decode"] / decode_share}
        kind = max(uses, key=uses.__getitem__)
        gpu_use = min(1.0, uses[kind] if layout.prefill else sum(uses.values()))
        link = max(links, key=lambda row: row["mean_use"] or 0, default=None)
        link_use = link["mean_use"] or 0 if link else 0
        if not gpu_use and not link_use:
            return None
        return Bottleneck(
            kind="link" if link_use > gpu_use else kind,
            use=max(gpu_use, link_use),
            gpu_use=gpu_use,
            gpu_role=kind if layout.prefill else None,
            busiest_link=link["name"] if link and link_use else None,
            raised_ttft_p99_s=None,
        )

    def _share_of_peak(self, skipped_tokens: Array, counts: Array) -> float | None:
        """The operations for the tokens after `skipped_tokens` of the requests that count, over the fleet's peak."""
        node = self._layout.node
        skipped = skipped_tokens[counts].astype(float)
        tokens = (self._input_tokens + self._run.output_tokens)[counts] - skipped
        pairs = attention_pairs(skipped, tokens).sum()
        flops = tokens.sum() * node.model.flops_per_token + pairs * node.model.flops_per_token_pair
        return ratio(float(flops), node.peak_flops_per_s * (self.time.provisioned_s or 0))
