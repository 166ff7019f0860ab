"""Turn what a cache did into a row of bytes and dollars."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from mrc.catalog import Catalog, Tier
from mrc.cost.elastic import Bill, GpuWork, Held, make_bill
from mrc.cost.node import Node
from mrc.cost.tiers import Traffic, read_time_s
from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.replay.single import Outcome
from mrc.studies.capacities import Capacity, Scale
from mrc.studies.result import Row, ratio
from mrc.studies.scoring import first_scored_row, scored_duration_s
from mrc.units import require_positive

RECOMPUTE = "recompute"
_OBJECT_BACKING = "nvme"


@dataclass(frozen=True)
class Hardware:
    node: Node
    tier: Tier
    #: A complete store behind the cache. Without one, a prefix miss is recomputed.
    backing: Tier | None
    decode_batch: int | None = None
    #: Each has a cache of the given size.
    nodes: int = 1

    @classmethod
    def choose(
        cls,
        catalog: Catalog,
        node: Node,
        tier: str,
        backing: str | None,
        tier_price: float | None = None,
        decode_batch: int | None = None,
    ) -> "Hardware":
        cache = node.attach(catalog.tier(tier))
        if tier_price is not None:
            price = tier_price and require_positive(tier_price, "--tier-price")
            cache = msgspec.structs.replace(cache, usd_per_gb_month=price, source=f"price: given; else {cache.source}")
        if decode_batch is not None:
            require_positive(decode_batch, "--decode-batch")
        return cls(
            node,
            cache,
            None if backing in (None, RECOMPUTE) else node.attach(catalog.tier(backing or "")),
            decode_batch,
        )

    def for_objects(self, catalog: Catalog, backing: str | None) -> "Hardware":
        if backing == RECOMPUTE:
            raise MrcError("an object cannot be recomputed. Give --backing a tier to fetch it from.")
        return replace(self, backing=self.backing or self.node.attach(catalog.tier(_OBJECT_BACKING)))

    def describe(self) -> dict[str, Any]:
        return {
            "cost_view": "elastic and modelled: the GPU time that the work takes, plus rent, wear and fees",
            "scope": "one cache that sees all the traffic" if self.nodes == 1 else "one cache on each node",
            "nodes": self.nodes,
            "tier": self.tier.name,
            "tier_details": msgspec.to_builtins(self.tier),
            "backing": self.backing.name if self.backing else RECOMPUTE,
            "backing_details": msgspec.to_builtins(self.backing),
        }


class PrefixPricing:
    def __init__(self, hardware: Hardware, workload: PrefixWorkload, seen_before: Array) -> None:
        self._hardware, self._blocks = hardware, workload.steps
        self._duration_s = scored_duration_s(workload)
        self._model_count = len(set(workload.trace.labels("model")[1]) - {None})
        self._scored = slice(workload.first_scored, None)
        self._seen_before = seen_before[self._scored]
        outputs = workload.trace.numbers("output_tokens", np.int64)[self._scored]
        #: Per row, what `total` counts.
        self.demand: Array | None = self._blocks.input_tokens
        self.total, self._output_tokens = int(self._blocks.input_tokens[self._scored].sum()), int(outputs.sum())
        self._work = GpuWork.of_requests(
            hardware.node, self._blocks.input_tokens[self._scored], outputs, hardware.decode_batch
        )
        self._new_blocks = (
            int((self._blocks.stored_blocks - workload.lineage.known_blocks)[self._scored].sum())
            if hardware.backing
            else 0
        )
        self.scale = Scale.of_blocks(self._blocks, self._block_bytes(hardware.tier))

    def describe(self) -> dict[str, Any]:
        timing = {"decode_batch": self._work.decode_batch, "timing_s": self._work.timing._asdict()}
        block = {"block_bytes": self.scale.entry_bytes}
        return self._hardware.node.describe() | self._hardware.describe() | timing | block

    def warnings(self) -> list[str]:
        node, found = self._hardware.node, self._hardware.node.warnings()
        if self._model_count > 1:
            found.append(f"The trace names {self._model_count} models. All are sized and priced as {node.model.name}.")
        for tier in filter(None, (self._hardware.tier, self._hardware.backing)):
            if read_time_s(tier, Traffic(node.kv_bytes_per_token(tier))) > self._work.timing.token_s:
                found.append(f"Reading a token from {tier.name} is slower than computing one early in a prompt.")
        return found

    def without_cache(self) -> Row:
        return self.row(self.scale.of(0, "blocks"), Outcome(np.zeros(len(self._blocks), np.int64), 0))

    def row(self, capacity: Capacity, outcome: Outcome) -> Row:
        node, tier, backing = self._hardware.node, self._hardware.tier, self._hardware.backing
        hits = outcome.hits[self._scored]
        rented_bytes = capacity.amount * self._block_bytes(tier) * self._hardware.nodes
        held = [Held(tier, rented_bytes, self._traffic(tier, hits, outcome.written))]
        cached = hits
        if backing:
            cached = np.maximum(hits, self._seen_before)
            stored_bytes = self._blocks.key_count * self._block_bytes(backing)
            held.append(Held(backing, stored_bytes, self._traffic(backing, cached - hits, self._new_blocks)))
        prefill_s = self._work.prefill_s(cached)
        bill = make_bill(held, self._duration_s, node.usd_per_s, prefill_s, self._work.decode_s)
        prefetched_bytes = outcome.prefetched * self._block_bytes(tier)
        miss_bytes = (self.total - int(hits.sum())) * node.kv_bytes_per_token(tier) + prefetched_bytes
        p90, p99 = np.quantile(self._blocks.input_tokens[self._scored] - hits, [0.9, 0.99], method="inverted_cdf")
        return _row(capacity, int(hits.sum()), self.total, held, bill) | {
            "missed_tokens_p90": int(p90),
            "missed_tokens_p99": int(p99),
            "miss_bytes": miss_bytes,
            "miss_bytes_per_token": ratio(miss_bytes, self._output_tokens),
            "miss_time_s": prefill_s + sum(read_time_s(tier, traffic) for tier, _, traffic in held[1:]),
            "usd_per_mtok": ratio(bill.usd, (self.total + self._output_tokens) / 1e6),
            "usd_per_output_mtok": ratio(bill.usd, self._output_tokens / 1e6),
            "stranded_tokens": 0 if outcome.stranded is None else int(outcome.stranded[self._scored].sum()),
            "prefetched_bytes": prefetched_bytes,
            "prefetched_unused_bytes": outcome.prefetched_unused * self._block_bytes(tier),
        }

    def _block_bytes(self, tier: Tier) -> int:
        return self._blocks.block_tokens * self._hardware.node.kv_bytes_per_token(tier)

    def _traffic(self, tier: Tier, read_tokens: Array, written_blocks: int) -> Traffic:
        tokens = int(read_tokens.sum())
        return Traffic(
            read_bytes=tokens * self._hardware.node.kv_bytes_per_token(tier),
            written_bytes=written_blocks * self._block_bytes(tier),
            reads=tokens / self._blocks.block_tokens,
            writes=written_blocks,
            fetches=int(np.count_nonzero(read_tokens)),
        )


class ObjectPricing:
    """Objects cost no GPU time: a miss is a read from the backing tier."""

    def __init__(self, hardware: Hardware, workload: ObjectWorkload) -> None:
        self._hardware, self._steps = hardware, workload.steps
        self._duration_s = scored_duration_s(workload)
        self._scored = slice(first_scored_row(workload), None)
        self.demand: Array | None = None
        self.total = len(self._steps.keys[self._scored])
        self._costs = workload.facts.costs[self._scored] if workload.trace.has("cost") else None
        self.scale = Scale.of_objects(self._steps)

    def describe(self) -> dict[str, Any]:
        return self._hardware.describe() | {"cost_view": "modelled: rent, wear and fees of both tiers"}

    def warnings(self) -> list[str]:
        if self._steps.sizes_bytes is None:
            return ["The objects have no sizes, so bytes, time and dollars are null. Give --object-size."]
        return []

    def without_cache(self) -> Row:
        return self.row(self.scale.of(0, self.scale.natural_unit), Outcome(np.zeros(len(self._steps.keys), bool), 0))

    def row(self, capacity: Capacity, outcome: Outcome) -> Row:
        is_hit = outcome.hits[self._scored]
        hits = int(np.count_nonzero(is_hit))
        logged = {} if self._costs is None else {"miss_cost": float(self._costs.sum(where=~is_hit))}
        if self._steps.sizes_bytes is None:
            counts = {"prefetched": outcome.prefetched, "prefetched_unused": outcome.prefetched_unused}
            return _row(capacity, hits, self.total, [], None) | counts | logged
        backing, sizes_bytes = self._hardware.backing, self._steps.sizes_bytes[self._scored]
        assert backing is not None
        hit_bytes, total_bytes, misses = int(sizes_bytes.sum(where=is_hit)), int(sizes_bytes.sum()), self.total - hits
        # Writes and prefetches are counted in the capacity's unit; the mean miss converts them to the other.
        mean_bytes = (total_bytes - hit_bytes) / misses if misses else total_bytes / self.total
        to_bytes, to_count = (1.0, 1 / (mean_bytes or 1)) if capacity.in_bytes else (mean_bytes, 1.0)
        miss_bytes = total_bytes - hit_bytes + round(outcome.prefetched * to_bytes)
        served = Traffic(hit_bytes, round(outcome.written * to_bytes), hits, outcome.written * to_count, hits)
        fetched = Traffic(miss_bytes, 0, misses + outcome.prefetched * to_count, 0, misses)
        stored_bytes = self.scale.working_set_bytes or 0
        rented_bytes = capacity.size_bytes or capacity.amount * stored_bytes / self.scale.distinct_entries
        held = [
            Held(self._hardware.tier, rented_bytes * self._hardware.nodes, served),
            Held(backing, stored_bytes, fetched),
        ]
        return (
            _row(capacity, hits, self.total, held, make_bill(held, self._duration_s, 0))
            | logged
            | {
                "hit_bytes": hit_bytes,
                "total_bytes": total_bytes,
                "byte_miss_ratio": ratio(total_bytes - hit_bytes, total_bytes),
                "miss_bytes": miss_bytes,
                "miss_time_s": read_time_s(backing, fetched),
                "prefetched_bytes": round(outcome.prefetched * to_bytes),
                "prefetched_unused_bytes": round(outcome.prefetched_unused * to_bytes),
            }
        )


Pricing = PrefixPricing | ObjectPricing


def _row(capacity: Capacity, hits: int, total: int, held: list[Held], bill: Bill | None) -> Row:
    """The fields that every row has, in their order."""
    return {
        "size": capacity.label,
        "capacity": capacity.amount,
        "capacity_unit": capacity.unit,
        "capacity_bytes": capacity.size_bytes,
        "hits": hits,
        "total": total,
        "hit_ratio": ratio(hits, total),
        "miss_ratio": ratio(total - hits, total),
        "miss_bytes": None,
        "miss_bytes_per_token": None,
        "miss_time_s": None,
        "read_bytes": held[0].traffic.read_bytes if held else None,
        "written_bytes": held[0].traffic.written_bytes if held else None,
        "backing_read_bytes": held[1].traffic.read_bytes if held[1:] else None,
        "usd_per_mtok": None,
        "usd_per_output_mtok": None,
        "usd": bill and bill.usd,
    } | (bill._asdict() if bill else dict.fromkeys(Bill._fields))
