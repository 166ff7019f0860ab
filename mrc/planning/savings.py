"""What each kind of change saves on the baseline, and when a purchase pays back."""

from collections.abc import Mapping
from dataclasses import replace

from mrc.planning.branch_and_bound import find
from mrc.planning.evaluation import Plan
from mrc.planning.result import FleetRow
from mrc.planning.search import Search
from mrc.planning.targets import Latencies
from mrc.pricing.node import GB, HOURS_PER_MONTH
from mrc.results import ratio

#: A purchase is written off over this long.
LIFE_MONTHS = 48


def split_saving(search: Search, baseline: Plan, best: Plan, limits: Latencies) -> dict[str, float | None]:
    """Each kind of change is made on top of those before: the number of nodes, routing, hardware, then policy."""
    whole, chosen = best.candidate.space, best.candidate
    resized = replace(baseline.candidate.space, nodes=whole.nodes)
    routers = {name: values for name, values in whole.settings.items() if name == "router"}
    spaces = [resized, replace(resized, settings={**resized.settings, **routers})]
    policies = {tier["policy"] for tier in baseline.figures["tiers"] if tier["policy"]}
    has_other_policy = chosen.policy not in (None, *policies) or chosen.ttl not in (None, "none")
    if has_other_policy:
        usual = {"policy": tuple(sorted(policies)), "ttl": ("none",)}
        spaces.append(replace(whole, settings={**whole.settings, **usual}))
    monthly = [baseline.usd_per_month]
    for space in spaces:
        # From a baseline that misses the target, a step can cost more. It is then credited with nothing.
        found = find(search, space, limits).plan or baseline
        monthly.append(min(monthly[-1], max(found.usd_per_month, best.usd_per_month)))
    monthly += [best.usd_per_month] * (5 - len(monthly))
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
        return sizes_gb | {"gpu": figures["total_gpus"]}

    before, after = amounts(baseline.figures), amounts(best.figures)
    before["gpu"] *= baseline.figures["gpu"] == best.figures["gpu"]
    spent_usd = sum(price * max(0, after.get(name, 0) - before.get(name, 0)) for name, price in purchase.items())
    gain_usd = baseline.usd_per_month - best.usd_per_month + spent_usd / LIFE_MONTHS
    return {
        "purchase_usd": spent_usd if purchase else None,
        "payback_months": spent_usd / gain_usd if spent_usd and gain_usd > 1e-6 * spent_usd else None,
    }


def rent_of(name: str, purchase_usd: float) -> float:
    """Per GPU-hour, or per GB-month."""
    return purchase_usd / LIFE_MONTHS / (HOURS_PER_MONTH if name == "gpu" else 1)
