"""What the sliders of a report need: the elastic cost of one LRU cache at many sizes, apart from its prices."""

from dataclasses import replace
from typing import Any

import numpy as np

from mrc.analysis.costs import Hardware, PrefixPricing
from mrc.policies.spec import PolicySpec
from mrc.policies.workload import PrefixWorkload
from mrc.replay.runner import Cell, Runner

_SIZES, _OCTAVES = 49, 12


def explore(runner: Runner, hardware: Hardware) -> dict[str, Any] | None:
    workload = runner.workload
    if not isinstance(workload, PrefixWorkload) or not len(workload.runs.step):
        return None
    pricing = PrefixPricing(replace(hardware, nodes=1), workload, runner.reuse().seen_before)
    largest, lru, points = pricing.scale.distinct_entries, PolicySpec.parse("lru"), []
    for blocks in np.unique(np.geomspace(largest / 2**_OCTAVES, largest, _SIZES).round().clip(1)).astype(int).tolist():
        capacity, served = pricing.scale.of(blocks, "blocks"), pricing.served(runner.run(Cell(lru, blocks)))
        row, bill = capacity.with_hits(served.hits, pricing.total), pricing.bill(capacity, served)
        if bill.usd_per_mtok is None:
            return None
        points.append({key: row[key] for key in ("size", "capacity", "capacity_bytes", "hit_ratio")} | bill.by_price())
    return {
        "tier": hardware.tier.name,
        "million_tokens": (bill.input_tokens + bill.output_tokens) / 1e6,
        "usd_per_gpu_hour": hardware.node.gpu.usd_per_hour,
        "usd_per_gb_month": hardware.tier.usd_per_gb_month,
        "points": points,
    }
