"""The HTML report of `mrc plan`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes

from mrc.planning.models import ModelsResult
from mrc.planning.result import PlannedFleet, PlanReport, PlanResult
from mrc.report import explorer, plan_day_html, plan_models
from mrc.report import figures as plot
from mrc.report.analysis_html import ttl_surface
from mrc.report.diagnosis import findings_section
from mrc.report.diagnosis_html import findings_chart
from mrc.report.figures import COLOURS, INK, MUTED, Charts
from mrc.report.fleets import fleet_of
from mrc.report.formats import usd
from mrc.report.html import Report
from mrc.report.page import Section
from mrc.report.plan import describe, settings_note
from mrc.report.plan_answers import chosen_fleet
from mrc.report.simulation import link_table, tier_table
from mrc.report.simulation_html import curve_with_tiers, money_chart, over_time, paths
from mrc.units import format_duration

#: Fleets slower than this multiple of the plan's p99 would flatten the rest.
_SLOWEST_SHOWN = 5
#: Of all plans on one page, to keep it small.
_MOST_CHARTS = 32


def report(result: PlanResult) -> Report:
    page, charts = describe(result), Charts()
    others = [settings_note(row) for row in result["settings"][1:] if row["engine"] != "Router"]
    page.sections.append(Section("The same hardware under other engines", others))
    _frontier(charts, result)
    _costs(charts, result)
    plan_day_html.add_charts(charts, result.autoscaling)
    if not isinstance(result, PlanReport):
        return Report.of(result, page, charts)
    simulation = result.simulation
    page.tables.extend([tier_table(simulation), link_table(simulation)])
    introduction = "The plan takes its place. These dollars are elastic: GPU time, which is saved once a node can go."
    page.sections.append(
        findings_section("Why the baseline misses", result["findings"], remedies=False)._replace(
            introduction=introduction
        )
    )
    curve_with_tiers(charts, result.explorer, simulation["tiers"])
    ttl_surface(charts, result.analysis)
    paths(charts, simulation)
    over_time(charts, simulation)
    findings_chart(charts, result["findings"], "input tokens")
    return Report.of(result, page, charts, explorer.of_fleet(result.explorer, simulation["tiers"]))


def of_models(result: ModelsResult, plans: Sequence[PlanResult] = ()) -> Report:
    """`plans` are those that are shown, with their background."""
    page, charts = plan_models.describe(result), Charts()
    rows = plan_models.fleet_rows(result)[: len(page.followers)]
    monthly = {"": [row["usd_per_month"] for row in rows]}
    names, caption = [row["name"] for row in rows], "The costliest first."
    charts.add_bars("What each fleet costs", caption, names, monthly, usd, "Provisioned cost per month")
    followers = [
        replace(
            one,
            page=replace(one.page, title=titled.title),
            charts=one.charts[: _MOST_CHARTS // len(plans)],
            # The page begins with them.
            warnings=(),
        )
        for one, titled in zip(map(report, plans), page.followers, strict=False)
    ]
    return Report(page, charts, result["warnings"], followers=followers)


def _rivals(result: PlanResult) -> dict[str, PlannedFleet]:
    """The current fleet, and the one that the saving is against."""
    found = {"current": result.baseline} if result.search["has_current"] else {}
    other = result.hbm_recommended or result.hbm_kv_router
    is_compared = not (result.comparison and result.comparison["against"] == "baseline")
    return found | {"HBM only": other} if other and other != chosen_fleet(result) and is_compared else found


def _cheapest(result: PlanResult) -> dict[str, PlannedFleet]:
    return {} if result.best == chosen_fleet(result) else {"cheapest": result.best}


def _costs(charts: Charts, result: PlanResult) -> None:
    fleets: dict[str, Mapping[str, Any]] = {"plan": chosen_fleet(result), **(_rivals(result) or _cheapest(result))}
    parts = [part for part in result.best["cost_parts"] if any(row["cost_parts"][part] for row in fleets.values())]
    monthly = {
        name: [row["cost_parts"][part] * row["usd_per_month"] / row["usd"] for part in parts]
        for name, row in fleets.items()
    }
    money_chart(charts, parts, monthly)


def _frontier(charts: Charts, result: PlanResult) -> None:
    best, target_s = result.best, result.target["ttft_p99_s"]
    slowest_s = _SLOWEST_SHOWN * max(best["ttft_p99_s"], chosen_fleet(result)["ttft_p99_s"], target_s or 0)
    rows = [row for row in result["frontier"] if row["ttft_p99_s"] <= slowest_s]
    caption = "The line joins the quickest fleets that the search for the cheapest tried. Others may lie below it."

    @charts.add("Latency against cost", caption)
    def _(axes: Axes) -> None:
        plot.line(axes, rows, "usd_per_mtok", "ttft_p99_s", "frontier", color=MUTED, marker="o", drawstyle="steps-post")
        fleets = {"plan": chosen_fleet(result), **_rivals(result), **_cheapest(result)}
        for (label, fleet), marker, colour in zip(fleets.items(), "Ds^v", COLOURS, strict=False):
            if fleet["ttft_p99_s"] <= slowest_s:
                cost, p99_s = fleet["usd_per_mtok"] or 0, fleet["ttft_p99_s"]
                axes.plot(cost, p99_s, marker, color=colour, markersize=9, label=label, zorder=3 + (label == "plan"))
        if target_s is not None and not result.target["is_knee"]:
            axes.axhline(target_s, color=INK, linestyle=":", label="target")
        shown = [*rows, *fleets.values()]
        names = {row["usd_per_mtok"]: f" for {fleet_of(row)}" for row in shown}
        plot.format_axis(axes.xaxis, lambda cost: usd(cost) + names.get(cost, ""), lambda cost, _: usd(cost))
        axes.locator_params("x", nbins=5)
        axes.set(xlabel="Provisioned cost per million tokens")
        plot.label_axis(axes, "p99 TTFT of all traffic", format_duration)
