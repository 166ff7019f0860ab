"""Turn what a cache did into a row of bytes and dollars."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from mrc.catalog import Catalog, Tier
from mrc.catalog.cache_groups import CacheGroup, vllm_block_tokens
from mrc.catalog.system import RECOMPUTE
from mrc.errors import MrcError
from mrc.jit.arrays import Array
from mrc.options.analysis import AnalysisOptions
from mrc.options.counting import DEFAULT_BLOCK_TOKENS
from mrc.policies.workload import ObjectWorkload, PrefixWorkload
from mrc.pricing.bill import Bill, LinkUsage, NodeTime, TierUsage
from mrc.pricing.node import Node
from mrc.pricing.step_time import GpuWork
from mrc.pricing.sums import Asked, ObjectsServed, PrefixServed
from mrc.pricing.tiers import Traffic, read_time_s
from mrc.replay.capacities import Capacity, Scale
from mrc.replay.scoring import scored_duration_s
from mrc.replay.single import Outcome
from mrc.results import Row, ratio
from mrc.warnings import ResultWarning

_OBJECT_BACKING = "nvme"
TAIL_SHARES = (0.9, 0.99)
#: The tokens that one request misses, at each of those shares.
Tail = tuple[int | None, int | None]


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
    def choose(cls, catalog: Catalog, node: Node, options: AnalysisOptions) -> "Hardware":
        node = replace(node, offloads_one_copy=options.engine is None)
        cache, price = node.attach(catalog.tier(options.tier or "dram")), options.tier_price
        if price is not None:
            cache = msgspec.structs.replace(cache, usd_per_gb_month=price, source=f"price: given; else {cache.source}")
        backing = node.attach(catalog.tier(options.backing)) if options.backing not in (None, RECOMPUTE) else None
        return cls(node, cache, backing, options.decode_batch)

    @classmethod
    def in_gpu(cls, catalog: Catalog, node: Node, options: AnalysisOptions) -> "Hardware":
        """The cache is in GPU memory and misses come from the host's, unless the user says otherwise."""
        tier = options.tier or "hbm"
        backing = options.backing or ("nvme" if tier.lower() in ("dram", "cxl") else "dram")
        options = options.changed(tier=tier, backing=backing, decode_batch=None)
        return cls.choose(catalog, node, options).for_objects(catalog, backing)

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return self.node.cache_groups(self.tier)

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


class PrefixTariff:
    """Prices from sums. `new_blocks` are the scored blocks that no earlier request had."""

    def __init__(
        self, hardware: Hardware, scale: Scale, duration_s: float | None, asked: Asked, new_blocks: int, models: int
    ) -> None:
        self._hardware, self.scale, self._duration_s = hardware, scale, duration_s
        self.asked, self.total, self._new_blocks, self._model_count = asked, asked.tokens, new_blocks, models
        self._block_tokens = scale.block_tokens or 1
        self._work = GpuWork.of_decoding(
            hardware.node, asked.output_tokens, asked.context_tokens, hardware.decode_batch
        )

    def describe(self) -> dict[str, Any]:
        timing = {"decode_batch": self._work.decode_batch, "timing_s": self._work.timing._asdict()}
        block = {"block_bytes": self.scale.entry_bytes}
        return self._hardware.node.describe() | self._hardware.describe() | timing | block

    def warnings(self) -> list[ResultWarning]:
        node, found = self._hardware.node, self._hardware.node.warnings()
        if self._model_count > 1:
            text = f"The trace names {self._model_count} models. All are sized and priced as {node.model.name}."
            found.append(ResultWarning("several-models", text))
        if node.attention_ranks > 1:
            text = (
                f"This counts one cache for a node, where each of its {node.attention_ranks} attention ranks has its "
                "own and so hits less. `mrc simulate` splits it."
            )
            found.append(ResultWarning("ranks-share-a-cache", text))
        groups = self._hardware.cache_groups, node.model.cache_groups_on(node.rank_gpus)
        counted_tokens, real_tokens = (vllm_block_tokens(held, DEFAULT_BLOCK_TOKENS) for held in groups)
        if node.offloads_one_copy and counted_tokens != real_tokens:
            text = (
                f"This counts one copy of the KV, as one GPU holds it. {node.rank_gpus} GPUs hold more, and vLLM's "
                f"block is then {real_tokens:,} tokens, not {counted_tokens:,}. Give --engine vllm for that."
            )
            found.append(ResultWarning("one-copy-of-kv", text))
        for tier in filter(None, (self._hardware.tier, self._hardware.backing)):
            if read_time_s(tier, Traffic(node.kv_bytes_per_token(tier))) > self._work.timing.marginal_s(1, 0, 0):
                text = f"Reading a token from {tier.name} is slower than computing one early in a prompt."
                found.append(ResultWarning("tier-slower-than-prefill", text))
        return found

    def bill(self, capacity: Capacity, served: PrefixServed) -> Bill:
        node, tier, backing, asked = self._hardware.node, self._hardware.tier, self._hardware.backing, self.asked
        rented_bytes = (capacity.size_bytes or 0) * self._hardware.nodes
        read_tokens = served.hits + served.checkpoint_blocks * self._block_tokens
        tiers = [TierUsage(tier, rented_bytes, self._traffic(tier, read_tokens, served.hit_requests, served.written))]
        if backing:
            stored_bytes = self.scale.distinct_entries * self._block_bytes(backing)
            read_tokens = served.cached_tokens - served.hits + served.backed_checkpoint_blocks * self._block_tokens
            reads = read_tokens, served.backed_requests
            tiers.append(TierUsage(backing, stored_bytes, self._traffic(backing, *reads, self._new_blocks)))
        pairs = (asked.squares - served.cached_squares) / 2
        prefill_s = float(self._work.timing.marginal_s(self.total - served.cached_tokens, pairs, 0))
        time = NodeTime(prefill_s, self._work.decode_s, waiting_s(tiers))
        return Bill(node, time, tiers, links_of(tiers), self._duration_s, self.total, asked.output_tokens)

    def price(self, capacity: Capacity, served: PrefixServed, missed_tokens: Tail = (None, None)) -> Row:
        node, tier, bill = self._hardware.node, self._hardware.tier, self.bill(capacity, served)
        prefetched_bytes = served.prefetched * self._block_bytes(tier)
        miss_bytes = (self.total - served.hits) * node.kv_bytes_per_token(tier) + prefetched_bytes
        return _row(capacity, served.hits, self.total, bill.tiers, bill) | {
            "missed_tokens_p90": missed_tokens[0],
            "missed_tokens_p99": missed_tokens[1],
            "miss_bytes": miss_bytes,
            "miss_bytes_per_token": ratio(miss_bytes, bill.output_tokens),
            "miss_time_s": bill.time.prefill_s + waiting_s(bill.tiers[1:]),
            "stranded_tokens": served.stranded_tokens,
            "prefetched_bytes": prefetched_bytes,
            "prefetched_unused_bytes": served.prefetched_unused * self._block_bytes(tier),
        }

    def _block_bytes(self, tier: Tier) -> int:
        return self._block_tokens * self._hardware.node.kv_bytes_per_token(tier)

    def _traffic(self, tier: Tier, read_tokens: int, fetches: int, written_blocks: int) -> Traffic:
        return Traffic(
            read_bytes=read_tokens * self._hardware.node.kv_bytes_per_token(tier),
            written_bytes=written_blocks * self._block_bytes(tier),
            reads=read_tokens / self._block_tokens,
            writes=written_blocks,
            fetches=fetches,
        )


class PrefixPricing(PrefixTariff):
    def __init__(self, hardware: Hardware, workload: PrefixWorkload, seen_before: Array) -> None:
        self._blocks = blocks = workload.steps
        self._checkpoint_keys = workload.checkpoint_keys if workload.checkpoints else None
        self._scored = scored = slice(workload.first_scored, None)
        self._backed = seen_before[scored] if hardware.backing else None
        #: Per row, what `total` counts.
        self.demand: Array | None = blocks.input_tokens
        super().__init__(
            hardware,
            Scale.of_blocks(blocks, blocks.block_tokens * hardware.node.kv_bytes_per_token(hardware.tier)),
            scored_duration_s(workload),
            Asked.of(blocks.input_tokens[scored], workload.trace.numbers("output_tokens", np.int64)[scored]),
            int(workload.new_keys[scored].sum()) if hardware.backing else 0,
            len(set(workload.trace.labels("model")[1]) - {None}),
        )

    @property
    def no_cache(self) -> tuple[Capacity, Outcome]:
        return self.scale.of(0, "blocks"), Outcome(np.zeros(len(self._blocks), np.int64), 0)

    def without_cache(self) -> Row:
        return self.row(*self.no_cache)

    def served(self, outcome: Outcome) -> PrefixServed:
        hits = outcome.hits[self._scored]
        served = PrefixServed.of(hits, self._backed, outcome.written)._replace(
            stranded_tokens=0 if outcome.stranded is None else int(outcome.stranded[self._scored].sum()),
            prefetched=outcome.prefetched,
            prefetched_unused=outcome.prefetched_unused,
        )
        if self._checkpoint_keys is None:
            return served
        # A request reads one checkpoint, from the tier that takes it furthest.
        backed = hits if self._backed is None else self._backed
        is_backed = backed > hits
        return served._replace(
            checkpoint_blocks=int(self._checkpoint_keys(hits[~is_backed]).sum()),
            backed_checkpoint_blocks=int(self._checkpoint_keys(backed[is_backed]).sum()),
        )

    def row(self, capacity: Capacity, outcome: Outcome) -> Row:
        missed = (self._blocks.input_tokens - outcome.hits)[self._scored]
        p90, p99 = np.quantile(missed, TAIL_SHARES, method="inverted_cdf")
        return self.price(capacity, self.served(outcome), (int(p90), int(p99)))


class ObjectTariff:
    """Prices from sums. Objects cost no GPU time: a miss is a read from the backing tier."""

    def __init__(
        self, hardware: Hardware, scale: Scale, duration_s: float | None, total: int, total_bytes: int
    ) -> None:
        self._hardware, self.scale, self._duration_s = hardware, scale, duration_s
        self.total, self.total_bytes = total, total_bytes

    def describe(self) -> dict[str, Any]:
        return self._hardware.describe() | {"cost_view": "modelled: rent, wear and fees of both tiers"}

    def warnings(self) -> list[ResultWarning]:
        if self.scale.working_set_bytes is None:
            text = "The objects have no sizes, so bytes, time and dollars are null. Give --object-size."
            return [ResultWarning("no-object-sizes", text)]
        return []

    def price(self, capacity: Capacity, counted: ObjectsServed) -> Row:
        hits, hit_bytes, total_bytes = counted.hits, counted.hit_bytes, self.total_bytes
        logged = {} if counted.miss_cost is None else {"miss_cost": counted.miss_cost}
        if self.scale.working_set_bytes is None:
            counts = {"prefetched": counted.prefetched, "prefetched_unused": counted.prefetched_unused}
            return _row(capacity, hits, self.total, [], self._bill([])) | counts | logged
        backing, misses = self._hardware.backing, self.total - hits
        assert backing is not None
        # Writes and prefetches are counted in the capacity's unit; the mean miss converts them to the other.
        mean_bytes = (total_bytes - hit_bytes) / misses if misses else total_bytes / self.total
        to_bytes, to_count = (1.0, 1 / (mean_bytes or 1)) if capacity.in_bytes else (mean_bytes, 1.0)
        miss_bytes = total_bytes - hit_bytes + round(counted.prefetched * to_bytes)
        served = Traffic(hit_bytes, round(counted.written * to_bytes), hits, counted.written * to_count, hits)
        fetches = misses if counted.fetches is None else counted.fetches
        fetched = Traffic(miss_bytes, 0, misses + counted.prefetched * to_count, 0, fetches)
        stored_bytes = self.scale.working_set_bytes or 0
        rented_bytes = capacity.size_bytes or capacity.amount * stored_bytes / self.scale.distinct_entries
        tiers = [
            TierUsage(self._hardware.tier, rented_bytes * self._hardware.nodes, served),
            TierUsage(backing, stored_bytes, fetched),
        ]
        in_bytes = {
            "hit_bytes": hit_bytes,
            "total_bytes": total_bytes,
            "byte_miss_ratio": ratio(total_bytes - hit_bytes, total_bytes),
            "miss_bytes": miss_bytes,
            "miss_time_s": read_time_s(backing, fetched),
            "prefetched_bytes": round(counted.prefetched * to_bytes),
            "prefetched_unused_bytes": round(counted.prefetched_unused * to_bytes),
        }
        return _row(capacity, hits, self.total, tiers, self._bill(tiers)) | logged | in_bytes

    def _bill(self, tiers: list[TierUsage]) -> Bill:
        return Bill(self._hardware.node, NodeTime(), tiers, links_of(tiers), self._duration_s)


class ObjectPricing(ObjectTariff):
    def __init__(self, hardware: Hardware, workload: ObjectWorkload) -> None:
        self._steps = steps = workload.steps
        self._scored = workload.scored_rows
        self.demand = None if workload.is_in_phase is None else steps.per_access(workload.is_scored)
        self._costs = workload.facts.costs[self._scored] if workload.trace.has("cost") else None
        self._sizes_bytes = None if steps.sizes_bytes is None else steps.sizes_bytes[self._scored]
        totals = len(steps.keys[self._scored]), 0 if self._sizes_bytes is None else int(self._sizes_bytes.sum())
        super().__init__(hardware, Scale.of_objects(steps), scored_duration_s(workload), *totals)

    def without_cache(self) -> Row:
        return self.row(self.scale.of(0, self.scale.natural_unit), Outcome(np.zeros(len(self._steps.keys), bool), 0))

    def served(self, outcome: Outcome) -> ObjectsServed:
        is_hit = outcome.hits[self._scored]
        return ObjectsServed(
            hits=int(np.count_nonzero(is_hit)),
            hit_bytes=0 if self._sizes_bytes is None else int(self._sizes_bytes.sum(where=is_hit)),
            miss_cost=None if self._costs is None else float(self._costs.sum(where=~is_hit)),
            written=outcome.written,
            prefetched=outcome.prefetched,
            prefetched_unused=outcome.prefetched_unused,
        )

    def row(self, capacity: Capacity, outcome: Outcome) -> Row:
        return self.price(capacity, self.served(outcome))


Pricing = PrefixPricing | ObjectPricing


def waiting_s(tiers: Sequence[TierUsage]) -> float:
    return sum(read_time_s(tier, traffic) for tier, _, traffic in tiers)


def links_of(tiers: Sequence[TierUsage]) -> list[LinkUsage]:
    """Apart from a fleet, a tier's traffic crosses only the tier's link."""
    return [LinkUsage(tier, traffic) for tier, _, traffic in tiers]


def _row(capacity: Capacity, hits: int, total: int, tiers: Sequence[TierUsage], bill: Bill) -> Row:
    """The fields that every row has, in their order. Without tiers, bytes and dollars are unknown."""
    dollars = {"usd_per_mtok": None, "usd_per_output_mtok": None} | bill.totals() | bill.by_activity()
    traffic = {
        "miss_bytes": None,
        "miss_bytes_per_token": None,
        "miss_time_s": None,
        "read_bytes": tiers[0].traffic.read_bytes if tiers else None,
        "written_bytes": tiers[0].traffic.written_bytes if tiers else None,
        "backing_read_bytes": tiers[1].traffic.read_bytes if tiers[1:] else None,
    }
    return capacity.with_hits(hits, total) | traffic | (dollars if tiers else dict.fromkeys(dollars))
