"""The sentences that a plan leads with."""

from collections.abc import Iterator

from mrc.planning.plugin import LEAST_HIT_GAIN
from mrc.planning.result import Comparison, PlannedFleet, PlanResult
from mrc.planning.savings import LIFE_MONTHS
from mrc.planning.targets import Percentile
from mrc.report import plan_day
from mrc.report.fleets import fleet_of, latency_of
from mrc.report.formats import percent, usd
from mrc.report.page import counted, listed
from mrc.report.prices import say_prices
from mrc.units import format_duration, format_number

_DAYS_PER_MONTH = 730 / 24
#: Smaller differences in the monthly bill are rounding.
LEAST_USD = 0.5
_HBM_ONLY = "the cheapest HBM-only fleet behind a cache-aware router"
_RIVALS = {
    "baseline": "your current fleet",
    "hbm_kv_router": _HBM_ONLY,
    "hbm_recommended": f"{_HBM_ONLY} with that margin",
}


def chosen_fleet(result: PlanResult) -> PlannedFleet:
    return result.recommended or result.best


def answers(result: PlanResult) -> list[str]:
    return [
        text
        for say in (_recommendation, _margin, _saving, _plugin, _prices, _day, _accuracy, _opportunity)
        for text in say(result)
    ]


def targets(result: PlanResult) -> str:
    keys = ((Percentile(row["measure"], row["percent"], row["class_name"]), row) for row in result["limits"])
    return listed([f"{key} within {format_duration(row['limit_s'])}" for key, row in keys])


def _recommendation(result: PlanResult) -> Iterator[str]:
    fleet = chosen_fleet(result)
    cost = f"{usd(fleet['usd_per_month'])} a month, or {usd(fleet['usd_per_mtok'])} per million tokens"
    if not result.meets_target:
        goal = f"has its {targets(result)}" if result["limits"] else "keeps up within its limits"
        yield f"No fleet {goal}. The nearest is {fleet_of(fleet)}: {cost}, with {latency_of(fleet)}."
        yield result["binds"]["message"]
        return
    yield f"Run {fleet_of(fleet)}: {cost}, with {latency_of(fleet)}."
    if result.target["is_knee"]:
        yield (
            "No target was given, so this starts from the knee of the frontier: beyond it, 1% more money buys less "
            "than 1% of p99 TTFT."
        )
    else:
        yield f"The target is {targets(result)}."
    if fleet["busiest_hour_ttft_p99_s"] is not None:
        yield f"In the busiest hour it has {latency_of(fleet, 'busiest_hour_')}."
    has_tried_tiers = any(size != "0" for sizes in result.search["sizes"].values() for size in sizes)
    if has_tried_tiers and all(tier["name"] == "hbm" for tier in fleet["tiers"]):
        margin = " with this margin," * any(tier["name"] != "hbm" for tier in result.best["tiers"])
        yield f"Buy no cache:{margin} no tier behind HBM lets a node go for less than it costs."
    if fleet["conversation_mean_s"] and result.rules["arrivals"] == "closed":
        took = format_duration(fleet["conversation_mean_s"])
        yield f"Turns wait for replies, and a conversation takes {took} on average."


def _margin(result: PlanResult) -> Iterator[str]:
    if not (margin := result.margin):
        if result.meets_target:
            yield "It has no margin: no fleet was found that meets the target with the spare nodes lost."
        return
    samples, lost = (
        margin["samples"],
        f" with {counted(margin['spare_nodes'], 'node')} lost" * bool(margin["spare_nodes"]),
    )
    holds = "keeps up" if result.target["is_knee"] else "meets the target"
    if not (samples or lost):
        yield "It has no margin for other traffic or a lost node."
        return
    confidence, resamplings = f"{margin['confidence']:.0%} confidence", f"{samples} resamplings of the traffic"
    if not samples:
        text = f"It {holds}{lost}"
    elif margin["holds"]:
        text = f"With {confidence} it {holds}{lost}, as it did on all {resamplings}"
    else:
        text = f"It falls short of {confidence}: it {holds}{lost} on {margin['meeting_target']} of {resamplings}"
    text += f", at worst with {latency_of(margin)}."
    if result["recommended"]["simulate_args"] == result.best["simulate_args"]:
        yield f"{text} It is also the cheapest fleet on this trace."
    elif margin["usd_per_month"] >= LEAST_USD:
        price = f"{usd(margin['usd_per_month'])} a month ({percent(margin['share'])})"
        yield f"{text} That margin costs {price} over the cheapest fleet on this trace: {fleet_of(result.best)}."
    else:
        yield f"{text} It costs no more a month than the cheapest fleet per token: {fleet_of(result.best)}."


def _saving(result: PlanResult) -> Iterator[str]:
    baseline, comparison = result.baseline, result.comparison
    if result.target["is_knee"] and not comparison:
        yield "No saving is claimed without a target. Give --ttft-p99 or --tpot-p99 for one."
        return
    if result.meets_target and result.search["has_current"] and not baseline["meets_target"]:
        reason = "is overloaded" if baseline["overloaded"] else f"has {latency_of(baseline)}"
        reason += f", and breaks {listed(baseline['broken'])}" if baseline["broken"] else ""
        cost = f"{usd(baseline['usd_per_month'])} a month"
        yield f"Your current fleet misses the target, so no saving is claimed against it: for {cost} it {reason}."
    if comparison:
        yield _compared(result, comparison)
    elif result.recommended:
        yield "No HBM-only fleet behind a cache-aware router meets the target, so there is none to compare with."


def _compared(result: PlanResult, comparison: Comparison) -> str:
    against, saved_usd, share = comparison["against"], comparison["usd_per_month"], comparison["share"] or 0
    other, name = result[against], _RIVALS[against]
    if other["simulate_args"] == result["recommended"]["simulate_args"] and against != "baseline":
        return f"It is also {name}."
    change = "costs the same as"
    if abs(saved_usd) >= LEAST_USD:
        amount = f"{usd(abs(saved_usd))} a month ({percent(abs(share))})"
        change = f"saves {amount} against" if saved_usd > 0 else f"costs {amount} more than"
    text, samples = f"The plan {change} {name}: {fleet_of(other)}.", result["margin"]["samples"]
    if samples and (meeting := comparison["other_meeting_target"]) is not None:
        text += f" With all its nodes, that meets the target on {meeting} of the {samples} resamplings."
    if against == "hbm_kv_router" and result["margin"]["usd_per_month"] >= LEAST_USD:
        plain_share = result["saving"]["share_over_hbm_kv_router"] or 0
        text += (
            " That fleet has no margin"
            + f", and without one the plan saves {percent(plain_share)}" * (plain_share > 0)
            + "."
        )
    if comparison["purchase_usd"]:
        text += f" The purchase of {usd(comparison['purchase_usd'])} {pays_back(comparison['payback_months'])}."
    return text


def pays_back(months: float | None) -> str:
    if months is None or months > LIFE_MONTHS:
        return f"does not pay back against it in {LIFE_MONTHS} months"
    if months >= 2:
        return f"pays back in {format_number(round(months, 1))} months"
    days = months * _DAYS_PER_MONTH
    return "pays back within a day" if days <= 1 else f"pays back in {counted(round(days), 'day')}"


def _plugin(result: PlanResult) -> Iterator[str]:
    if plugin := result.plugin:
        fleet, saved = plugin["fleet"], usd(plugin["saving_usd_per_month"])
        yield (
            f"With mrc's eviction plug-in for vLLM, a fleet that costs {saved} a month less has the same margin: "
            f"{fleet_of(fleet)}. It hits {percent(fleet['hit_ratio'])} where LRU would hit "
            f"{percent(plugin['lru_hit_ratio'])}. The plug-in has never run on a GPU."
        )


def _prices(result: PlanResult) -> list[str]:
    fleet = chosen_fleet(result)
    return say_prices(fleet["prices"], fleet["tokens"]) if result.meets_target else []


def _day(result: PlanResult) -> list[str]:
    return plan_day.sentences(result.autoscaling, "the knee's p99" if result.target["is_knee"] else "the targets")


def _accuracy(result: PlanResult) -> Iterator[str]:
    cases, found = result["if_slower"], []
    for case in cases if not result.target["is_knee"] or not all(case["meets_target"] for case in cases) else []:
        text = f"{case['slower_share']:.0%} slower (its {case['error']} error), the fleet "
        text += "still meets the target" if case["meets_target"] else f"misses the target with {latency_of(case)}"
        if case["needed_gpus"] and not case["meets_target"]:
            text += f", and needs {case['needed_gpus']:,} GPUs at {usd(case['needed_usd_per_month'])} a month"
        found.append(text)
    if found:
        yield f"The margin does not count the model's own error. Were the GPUs {'; '.join(found)}."
    yield result.expected_error["summary"]


def _opportunity(result: PlanResult) -> Iterator[str]:
    best = result["best"]
    which = "in the cheapest fleet, without the margin, " * (best != chosen_fleet(result))
    chance = None if result.plugin else result["opportunity"]
    if chance and chance["meets_target"] and chance["hit_ratio"] > best["hit_ratio"] + LEAST_HIT_GAIN:
        frees_a_node = chance["nodes"] < best["nodes"]
        gain = f"save {usd(chance['saving_usd_per_month'])} a month more" if frees_a_node else "free no node"
        yield (
            f"Not in the plan, since no engine has it in every tier: {which}the {chance['policy']} policy would hit "
            f"{percent(chance['hit_ratio'])} in place of {percent(best['hit_ratio'])}, and {gain}."
        )
    if cheaper := [row for row in result["other_gpus"] if row["usd_per_mtok"] < best["usd_per_mtok"]]:
        other = min(cheaper, key=lambda row: row["usd_per_mtok"])
        prices = f"{usd(other['usd_per_mtok'])} per million tokens in place of {usd(best['usd_per_mtok'])}"
        yield f"At catalog prices, {which}{other['gpu']} would cost {prices}. Give --gpu all to let the plan choose."
