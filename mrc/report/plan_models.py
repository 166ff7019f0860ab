"""What the report of `mrc plan` says of a log with several models, ahead of each one's plan."""

from dataclasses import replace

from mrc.planning.models import FLEETS_SHOWN, ModelsResult
from mrc.report import plan
from mrc.report.page import Column, Page, PageTable, counted, labelled, listed, usd
from mrc.results import Row

_COLUMNS: list[Column] = [("Logged", "name"), ("Served as", "model"), "requests", ("GPUs", "gpus")]
_COLUMNS += [("TTFT p99", "ttft_p99_s"), ("TPOT p99", "tpot_p99_s"), "usd_per_month", ("Meets", "meets_target")]
_HEADLINES: list[Column] = [("GPUs", "gpus"), ("Per month", "usd_per_month"), ("Per million tokens", "usd_per_mtok")]


def describe(result: ModelsResult) -> Page:
    """With the plans that are shown as its `followers`."""
    total, rows = result.total, result["models"]
    summed, plans = total["recommended"] or total["best"], list(result.plans.items())
    answers = [
        f"In all, {counted(total['fleets'], 'fleet')} of {counted(summed['gpus'], 'GPU')}: "
        f"{usd(summed['usd_per_month'])} a month, or {usd(summed['usd_per_mtok'])} per million tokens."
    ]
    if (margin_usd := summed["usd_per_month"] - total["best"]["usd_per_month"]) >= 0.5:
        answers.append(f"Of that, {usd(margin_usd)} is the margin over the cheapest fleets that meet the targets here.")
    for has_plan, problem in ((True, "No fleet meets the targets for"), (False, "The total lacks a fleet for")):
        if names := [row["name"] for row in rows if not row["meets_target"] and bool(row["plan"]) == has_plan]:
            answers.append(f"{problem} {listed(names)}.")
    if len(plans) > FLEETS_SHOWN:
        answers.append(f"The {FLEETS_SHOWN} costliest plans follow. --json has all, and --only-model gives any one.")
    kind = "recommended" if total["recommended"] else "best"
    return Page(
        title="Capacity plan",
        subject=f"{counted(total['requests'], 'request')} to "
        + counted(sum(len(row["logged_models"]) for row in rows), "model"),
        answers=answers,
        tables=[PageTable.of("Fleets", [_row(row, kind) for row in rows], _COLUMNS, text_columns=2)],
        basis="Times and costs are modelled. The total pays for every fleet for the whole of the log.",
        headlines=labelled(summed, _HEADLINES),
        followers=[replace(plan.describe(one), title=f"Plan for {name}") for name, one in plans[:FLEETS_SHOWN]],
    )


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


def as_html(result: ModelsResult, reports: list[bytes], command: str) -> bytes:
    """`reports` are those of the plans that are shown."""
    from mrc.report.html import render

    page = describe(result)
    framed = {follower.title: report.decode() for follower, report in zip(page.followers, reports, strict=True)}
    return render(result, page, [], command, settings={}, framed=framed)
