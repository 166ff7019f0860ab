"""What the sliders of a report need: the elastic cost of one cache at many sizes, apart from its prices."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mrc.analysis.costs import Hardware, PrefixPricing
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.replay.capacities import Capacity
from mrc.replay.runner import Cell, Runner
from mrc.replay.single import Outcome
from mrc.results import Row

#: Sizes up to the working set. Beyond it only the rent grows, so a few more do.
_SIZES, _OCTAVES, _MULTIPLES = 49, 12, (2, 4, 16)


def explore(runner: Runner, hardware: Hardware, sizes: Iterable[tuple[str, int]] = ()) -> Row | None:
    """Under LRU. `sizes` are the label and the bytes of further ones."""
    workload = runner.workload
    if not isinstance(workload, PrefixWorkload) or not len(workload.runs.step):
        return None
    pricing = PrefixPricing(replace(hardware, nodes=1), workload, runner.reuse().seen_before)
    scale, lru = pricing.scale, PolicySpec.parse("lru")
    no_room, no_hits = pricing.no_cache
    if (bill := pricing.bill(no_room, pricing.served(no_hits))).usd_per_mtok is None:
        return None
    largest = scale.distinct_entries
    spread = np.geomspace(largest / 2**_OCTAVES, largest, _SIZES).round().clip(1).astype(int).tolist()
    labels: dict[int, str | None] = dict.fromkeys([*spread, *(largest * multiple for multiple in _MULTIPLES)])
    labels |= {max(1, size_bytes // (scale.entry_bytes or 1)): label for label, size_bytes in sizes}
    return {
        "tier": hardware.tier.name,
        "million_tokens": (bill.input_tokens + bill.output_tokens) / 1e6,
        "usd_per_gpu_hour": hardware.node.gpu.usd_per_hour,
        "usd_per_gb_month": hardware.tier.usd_per_gb_month,
        "block_bytes": scale.entry_bytes,
        "no_cache": priced_point(pricing, no_room, no_hits),
        "points": [
            priced_point(pricing, scale.of(blocks, "blocks", labels[blocks]), runner.run(Cell(lru, blocks)))
            for blocks in sorted(labels)
        ],
        "curves": [],
    }


def priced_point(pricing: PrefixPricing, capacity: Capacity, outcome: Outcome) -> Row:
    served = pricing.served(outcome)
    row, bill = capacity.with_hits(served.hits, pricing.total), pricing.bill(capacity, served)
    return {key: row[key] for key in ("size", "capacity", "capacity_bytes", "hit_ratio")} | bill.by_price()
