"""What the report of `mrc plan` says of a log with several models, ahead of each one's plan."""

from dataclasses import replace

from mrc.planning.models import FLEETS_SHOWN, ModelsResult
from mrc.report import plan, plan_headlines
from mrc.report.formats import usd
from mrc.report.page import Headline, Page, counted, listed
from mrc.report.plan_answers import LEAST_USD
from mrc.report.prices import provisioned_cost
from mrc.report.tables import Column, PageTable
from mrc.results import Row

_COLUMNS: list[Column] = [("Logged", "name"), ("Served as", "model"), "requests", ("GPUs", "gpus")]
_COLUMNS += [("TTFT p99", "ttft_p99_s"), ("TPOT p99", "tpot_p99_s"), "usd_per_month", ("Meets", "meets_target")]
_WITHOUT_MARGIN = (
    "Not every model has a fleet to recommend, so these and the total are the cheapest fleets, with no margin. A "
    "model's own plan may recommend more."
)


def describe(result: ModelsResult) -> Page:
    """With the plans that are shown as its `followers`."""
    total, rows = result.total, result["models"]
    summed, plans = total["recommended"] or total["best"], list(result.plans.items())
    fleets = f"{counted(total['fleets'], 'fleet')} of {counted(summed['gpus'], 'GPU')}"
    answers = [
        f"In all, {fleets}: "
        f"{usd(summed['usd_per_month'])} a month, or {usd(summed['usd_per_mtok'])} per million tokens."
    ]
    if (margin_usd := summed["usd_per_month"] - total["best"]["usd_per_month"]) >= LEAST_USD:
        answers.append(f"Of that, {usd(margin_usd)} is the margin over the cheapest fleets that meet the targets here.")
    if abs(saved_usd := _saved_usd(result) or 0) >= LEAST_USD:
        change = (
            f"save {usd(saved_usd)} a month against" if saved_usd > 0 else f"cost {usd(-saved_usd)} a month more than"
        )
        answers.append(f"Together they {change} the fleets that each plan compares with.")
    for has_plan, problem in ((True, "No fleet meets the targets for"), (False, "The total lacks a fleet for")):
        if names := [row["name"] for row in rows if not row["meets_target"] and bool(row["plan"]) == has_plan]:
            answers.append(f"{problem} {listed(names)}.")
    if len(plans) > FLEETS_SHOWN:
        answers.append(f"The {FLEETS_SHOWN} costliest plans follow. --json has all, and --only-model gives any one.")
    note = "" if total["recommended"] else _WITHOUT_MARGIN
    return Page(
        title="Capacity plan",
        subject=f"{counted(total['requests'], 'request')} to "
        + counted(sum(len(row["logged_models"]) for row in rows), "model"),
        answers=answers,
        tables=[PageTable.of("Fleets", fleet_rows(result), _COLUMNS, text_columns=2, note=note)],
        basis="Times and costs are modelled. The provisioned cost pays for every fleet for the whole of the log.",
        headlines=_headlines(result),
        lead=f"{'Run' if result.meets_target else 'A target is missed. The nearest is'} {fleets} in all.",
        followers=[replace(plan.describe(one), title=f"Plan for {name}") for name, one in plans[:FLEETS_SHOWN]],
    )


def _saved_usd(result: ModelsResult) -> float | None:
    """Of the recommended fleets, where those are the ones summed."""
    saved = [plan.comparison["usd_per_month"] for plan in result.plans.values() if plan.comparison]
    return sum(saved) if saved and result.total["recommended"] else None


def _headlines(result: ModelsResult) -> list[Headline]:
    total, saving = result.total, Headline("Saving", "none claimed")
    if (saved_usd := _saved_usd(result)) is not None:
        saving = plan_headlines.monthly_saving(saved_usd, "Summed over the plans below.")
    cost = provisioned_cost(total["recommended"] or total["best"])
    return [plan_headlines.target(result), *cost, saving, plan_headlines.how_sure(list(result.plans.values()))]


def fleet_rows(result: ModelsResult) -> list[Row]:
    """The costliest first, and then those without a plan."""
    return [_row(row, "recommended" if result.total["recommended"] else "best") for row in result["models"]]


def _row(row: Row, kind: str) -> Row:
    shown = {key: row[key] for key in ("name", "model", "requests", "meets_target")}
    if not row["plan"]:
        return shown
    fleet = row["plan"][kind]
    return (
        shown
        | {"gpus": fleet["total_gpus"]}
        | {key: fleet[key] for key in ("ttft_p99_s", "tpot_p99_s", "usd_per_month")}
    )
