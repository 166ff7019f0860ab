"""The first screen of a plan: its target, cost and saving, and how sure that is."""

from collections.abc import Sequence

from mrc.planning.result import PlanResult
from mrc.report.fleets import fleet_of, latency_of, model_error
from mrc.report.formats import percent, usd
from mrc.report.page import Headline, counted, listed
from mrc.report.plan_answers import LEAST_USD, chosen_fleet, pays_back, targets
from mrc.report.prices import provisioned_cost
from mrc.units import format_duration

_RIVALS = {
    "baseline": "your current fleet",
    "hbm_recommended": "HBM only, with the same margin",
    "hbm_kv_router": "HBM only, with no margin",
}


def lead(result: PlanResult) -> str:
    fleet = fleet_of(chosen_fleet(result))
    return f"Run {fleet}." if result.meets_target else f"No fleet meets the target. The nearest is {fleet}."


def headlines(result: PlanResult) -> list[Headline]:
    fleet = chosen_fleet(result)
    has = f"It has {latency_of(fleet)}."
    if result["limits"] and not result.target["is_knee"]:
        hour = ", counting its busiest hour" * (fleet["busiest_hour_ttft_p99_s"] is not None)
        has = f"It has {listed([format_duration(row['value_s']) for row in result['limits']])}{hour}."
    return [target(result)._replace(note=has), *provisioned_cost(fleet), _saving(result), how_sure([result])]


def target(result: PlanResult) -> Headline:
    if result.target["is_knee"]:
        return Headline("Target", "none given, so the knee of cost against TTFT")
    return Headline("Target", targets(result) if result["limits"] else "to keep up")


def monthly_saving(saved_usd: float, note: str) -> Headline:
    if abs(saved_usd) < LEAST_USD:
        return Headline("Saving", "none", note)
    return Headline("Saving" if saved_usd > 0 else "Extra cost", f"{usd(abs(saved_usd))} a month", note)


def _saving(result: PlanResult) -> Headline:
    if not (comparison := result.comparison):
        why = "No other fleet was found to compare with." if result.recommended else "No fleet is recommended."
        return Headline("Saving", "none claimed", "That takes a target." if result.target["is_knee"] else why)
    saved_usd, rival = comparison["usd_per_month"], _RIVALS[comparison["against"]]
    if abs(saved_usd) < LEAST_USD:
        is_current = comparison["against"] == "baseline"
        return monthly_saving(
            0, "It costs what your fleet does." if is_current else "Offload would not lower the bill at this margin."
        )
    note = f"{percent(abs(comparison['share'] or 0))} against {rival}."
    if comparison["purchase_usd"]:
        note += f" Buying for {usd(comparison['purchase_usd'])} {pays_back(comparison['payback_months'])}."
    return monthly_saving(saved_usd, note)


def how_sure(plans: Sequence[PlanResult]) -> Headline:
    """Of the least sure of them."""
    errors = [plan.expected_error for plan in plans]
    error = model_error(max(errors, key=lambda error: (not error["is_measured"], error["ttft_median_error"] or 0)))
    margins = [plan.margin for plan in plans if plan.margin]
    if len(margins) < len(plans) or not all(margin["samples"] or margin["spare_nodes"] for margin in margins):
        return Headline("How sure", "no margin", error)
    margin = min(margins, key=lambda margin: margin["meeting_target"])
    lost = f" with {counted(margin['spare_nodes'], 'node')} lost" * bool(margin["spare_nodes"])
    if not margin["samples"]:
        return Headline("How sure", f"holds{lost}", f"On this traffic only. {error}")
    sure = "under " * (not margin["holds"]) + f"{margin['confidence']:.0%} confidence"
    return Headline(
        "How sure", sure, f"Held on {margin['meeting_target']} of {margin['samples']} resamplings{lost}. {error}"
    )
