"""What each kind of change saves on the baseline, and when a purchase pays back."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mrc.planning.evaluation import Plan
from mrc.planning.result import FleetRow
from mrc.planning.search import Search
from mrc.pricing.node import GB, HOURS_PER_MONTH
from mrc.results import ratio

#: A purchase is written off over this long.
LIFE_MONTHS = 48


def split_saving(search: Search, baseline: Plan, best: Plan, target_s: float) -> dict[str, float | None]:
    """Each kind of change is made on top of those before: the number of nodes, routing, hardware, then policy."""
    whole = best.candidate.space
    resized = replace(baseline.candidate.space, nodes=whole.nodes)
    router = {name: values for name, values in whole.settings.items() if name == "router"}
    routed = replace(resized, settings=resized.settings | router)
    usual = {name: values[:1] for name, values in whole.settings.items()} | router
    monthly = [baseline.usd_per_month]
    for space in (resized, routed, replace(whole, settings=usual)):
        # From a baseline that misses the target, a step can cost more. It is then credited with nothing.
        monthly.append(min(monthly[-1], (search.cheapest(space, target_s) or baseline).usd_per_month))
    monthly.append(best.usd_per_month)
    return {
        "usd_per_month": monthly[0] - monthly[4],
        "share": ratio(monthly[0] - monthly[4], monthly[0]),
        "routing_usd_per_month": monthly[1] - monthly[2],
        "hardware_usd_per_month": monthly[0] - monthly[1] + monthly[2] - monthly[3],
        "policy_usd_per_month": monthly[3] - monthly[4],
    }


def pay_back(baseline: Plan, best: Plan, purchase: Mapping[str, float]) -> dict[str, float | None]:
    """What the plan has beyond the baseline is bought outright, and so costs no rent."""

    def amounts(figures: FleetRow) -> dict[str, float]:
        sizes_gb = {tier["name"]: (tier["capacity_bytes"] or 0) * tier["instances"] / GB for tier in figures["tiers"]}
        prefill_gpus = figures["prefill_nodes"] * (figures["prefill_gpus"] or 0)
        return sizes_gb | {"gpu": figures["nodes"] * figures["gpus"] + prefill_gpus}

    before, after = amounts(baseline.figures), amounts(best.figures)
    before["gpu"] *= baseline.figures["gpu"] == best.figures["gpu"]
    spent_usd = sum(price * max(0, after.get(name, 0) - before.get(name, 0)) for name, price in purchase.items())
    gain_usd = baseline.usd_per_month - best.usd_per_month + spent_usd / LIFE_MONTHS
    months = 0.0 if not spent_usd else spent_usd / gain_usd if gain_usd > 0 else math.inf
    return {
        "purchase_usd": spent_usd if purchase else None,
        "payback_months": months if purchase and months < math.inf else None,
    }


def rent_of(name: str, purchase_usd: float) -> float:
    """Per GPU-hour, or per GB-month."""
    return purchase_usd / LIFE_MONTHS / (HOURS_PER_MONTH if name == "gpu" else 1)
