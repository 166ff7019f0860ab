"""What the sliders of a report need: the elastic cost of one LRU cache at many sizes, apart from its prices."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from mrc.analysis.costs import Hardware, PrefixPricing
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.replay.runner import Cell, Runner

_SIZES, _OCTAVES = 49, 12


def explore(runner: Runner, hardware: Hardware) -> dict[str, Any] | None:
    """Cost is `gpu_hours` times the GPU's price, plus `gb_months` times the tier's, plus `other_usd`."""
    workload = runner.workload
    if not isinstance(workload, PrefixWorkload) or not len(workload.runs.step):
        return None
    node, tier = hardware.node, hardware.tier

    def pricing(tier_price: float) -> PrefixPricing:
        unit_node = replace(node, gpu=msgspec.structs.replace(node.gpu, usd_per_hour=1.0))
        priced = replace(
            hardware, node=unit_node, tier=msgspec.structs.replace(tier, usd_per_gb_month=tier_price), nodes=1
        )
        return PrefixPricing(priced, workload, runner.reuse().seen_before)

    free, rented, lru, points = pricing(0), pricing(1), PolicySpec.parse("lru"), []
    largest = free.scale.distinct_entries
    for blocks in np.unique(np.geomspace(largest / 2**_OCTAVES, largest, _SIZES).round().clip(1)).astype(int).tolist():
        capacity, outcome = free.scale.of(blocks, "blocks"), runner.run(Cell(lru, blocks))
        row, at_unit_rent = free.row(capacity, outcome), rented.row(capacity, outcome)
        if not row["usd_per_mtok"]:
            return None
        gpu_hours = row["prefill_usd"] + row["decode_usd"] + row["waiting_usd"]
        parts = {
            "gpu_hours": gpu_hours,
            "gb_months": at_unit_rent["usd"] - row["usd"],
            "other_usd": row["usd"] - gpu_hours,
        }
        points.append({field: row[field] for field in ("size", "capacity", "capacity_bytes", "hit_ratio")} | parts)
    prices = {"usd_per_gpu_hour": node.gpu.usd_per_hour, "usd_per_gb_month": tier.usd_per_gb_month}
    return {"tier": tier.name, "million_tokens": row["usd"] / row["usd_per_mtok"], **prices, "points": points}
