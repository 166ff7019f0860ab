"""The baseline, what each kind of change saves on it, and when a purchase pays back."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mrc.planning.frontier import quickest, survey
from mrc.planning.judge import Verdict
from mrc.planning.search import Search
from mrc.planning.space import NONE, Candidate, Space
from mrc.pricing.node import GB, HOURS_PER_MONTH
from mrc.results import Row, ratio

#: A purchase is written off over this long.
LIFE_MONTHS = 48


class Pick(NamedTuple):
    space: Space
    candidate: Candidate
    verdict: Verdict


def pick(search: Search, space: Space, target_s: float, factors: tuple[float, float] = (1, 1)) -> Pick | None:
    candidate = search.cheapest(space, target_s, factors)
    return candidate and Pick(space, candidate, search.verdict(space, candidate))


def nearest(search: Search, space: Space) -> Pick:
    return Pick(space, *quickest(survey(search, space)))


def hbm_only(space: Space, router: str) -> Space:
    outer = [level.name for level in space.base.levels if not level.hardware.is_in_gpu]
    return Space(space.base, None, space.gpus[:1], dict.fromkeys(outer, (NONE,)), {"router": (router,)})


def split_saving(search: Search, baseline: Pick, best: Pick, target_s: float) -> Row:
    """Each kind of change is made on top of those before: the number of nodes, routing, hardware, then policy."""
    whole = best.space
    resized = replace(baseline.space, nodes=whole.nodes)
    router = {name: values for name, values in whole.settings.items() if name == "router"}
    routed = replace(resized, settings=resized.settings | router)
    usual = {name: values if name == "router" else values[:1] for name, values in whole.settings.items()}
    monthly = [baseline.verdict.figures["usd_per_month"]]
    for space in (resized, routed, replace(whole, settings=usual)):
        found = pick(search, space, target_s)
        # From a baseline that misses the target, a step can cost more. It is then credited with nothing.
        monthly.append(min(monthly[-1], found.verdict.figures["usd_per_month"]) if found else monthly[-1])
    monthly.append(best.verdict.figures["usd_per_month"])
    return {
        "usd_per_month": monthly[0] - monthly[4],
        "share": ratio(monthly[0] - monthly[4], monthly[0]),
        "routing_usd_per_month": monthly[1] - monthly[2],
        "hardware_usd_per_month": monthly[0] - monthly[1] + monthly[2] - monthly[3],
        "policy_usd_per_month": monthly[3] - monthly[4],
    }


def pay_back(baseline: Verdict, best: Verdict, purchase: Mapping[str, float]) -> Row:
    """What the plan has beyond the baseline is bought outright, and so costs no rent."""

    def amounts(verdict: Verdict) -> dict[str, float]:
        figures = verdict.figures
        sizes_gb = {tier["name"]: (tier["capacity_bytes"] or 0) * tier["instances"] / GB for tier in figures["tiers"]}
        return sizes_gb | {"gpu": figures["nodes"] * figures["gpus"]}

    before, after = amounts(baseline), amounts(best)
    before["gpu"] *= baseline.figures["gpu"] == best.figures["gpu"]
    spent_usd = sum(price * max(0, after.get(name, 0) - before.get(name, 0)) for name, price in purchase.items())
    gain_usd = baseline.figures["usd_per_month"] - best.figures["usd_per_month"] + spent_usd / LIFE_MONTHS
    months = 0.0 if not spent_usd else spent_usd / gain_usd if gain_usd > 0 else math.inf
    return {
        "purchase_usd": spent_usd if purchase else None,
        "payback_months": months if purchase and months < math.inf else None,
    }


def rent_of(name: str, purchase_usd: float) -> float:
    """Per GPU-hour, or per GB-month."""
    return purchase_usd / LIFE_MONTHS / (HOURS_PER_MONTH if name == "gpu" else 1)
