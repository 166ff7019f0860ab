"""The HTML report of `mrc plan`."""

from collections.abc import Mapping
from typing import Any

from mrc.planning.result import PlanReport
from mrc.report import figures as plot
from mrc.report import plan_day_html
from mrc.report.analysis_html import ttl_surface
from mrc.report.diagnosis import findings_section
from mrc.report.diagnosis_html import findings_figure
from mrc.report.figures import INK, MUTED, PALETTE, Figures
from mrc.report.html import render
from mrc.report.page import Section, usd
from mrc.report.plan import describe, settings_note
from mrc.report.plan_answers import chosen_fleet
from mrc.report.simulation import link_table, part_name, tier_table
from mrc.report.simulation_html import curve_with_tiers, over_time, paths
from mrc.units import format_duration

#: Fleets slower than this multiple of the plan's p99 would flatten the rest.
_SLOWEST_SHOWN = 5


def as_html(result: PlanReport, command: str) -> bytes:
    page, figures, simulation = describe(result), Figures(), result.simulation
    page.tables.extend([tier_table(simulation), link_table(simulation)])
    page.sections.insert(0, findings_section("Why the baseline misses", result["findings"]))
    others = [settings_note(row) for row in result["settings"][1:] if row["engine"] != "Router"]
    page.sections.append(Section("The same hardware under other engines", others))
    curve_with_tiers(figures, result.explorer, simulation["tiers"])
    _costs(figures, result)
    _frontier(figures, result)
    plan_day_html.charts(figures, result.autoscaling)
    ttl_surface(figures, result.analysis)
    paths(figures, simulation)
    over_time(figures, simulation)
    findings_figure(figures, result["findings"], "input tokens")
    return render(result, page, figures, command)


def _rival(result: PlanReport) -> dict[str, Mapping[str, Any]]:
    if result.search["has_current"]:
        return {"current": result.baseline}
    other = result.hbm_recommended or result.hbm_kv_router
    return {"HBM only": other} if other else {}


def _costs(figures: Figures, result: PlanReport) -> None:
    fleets: dict[str, Mapping[str, Any]] = {"plan": chosen_fleet(result), **_rival(result)}
    parts = [part for part in result.best["cost_parts"] if any(row["cost_parts"][part] for row in fleets.values())]
    monthly = {
        name: [row["cost_parts"][part] * row["usd_per_month"] / row["usd"] for part in parts]
        for name, row in fleets.items()
    }
    caption = "Whole nodes are paid for, busy or idle, so a tier pays only if it lets a node go."
    with figures.add("Where the money goes", caption) as axes:
        plot.bars(axes, list(map(part_name, parts)), monthly, usd, "Cost per month")


def _frontier(figures: Figures, result: PlanReport) -> None:
    best, target_s = result.best, result.target["ttft_p99_s"]
    slowest_s = _SLOWEST_SHOWN * max(best["ttft_p99_s"], target_s or 0)
    rows = [row for row in result["frontier"] if row["ttft_p99_s"] <= slowest_s]
    caption = "The quickest fleet found at each cost. The cheapest is the leftmost at or below the target."
    with figures.add("Latency against cost", caption) as axes:
        plot.line(axes, rows, "usd_per_mtok", "ttft_p99_s", "frontier", color=MUTED, marker="o", drawstyle="steps-post")
        marks = [(label, fleet, "s", INK) for label, fleet in _rival(result).items()]
        marks.append(("plan", chosen_fleet(result), "D", PALETTE[0]))
        for label, fleet, marker, colour in marks:
            if fleet["ttft_p99_s"] <= slowest_s:
                axes.plot(fleet["usd_per_mtok"], fleet["ttft_p99_s"], marker, color=colour, markersize=9, label=label)
        if target_s is not None and not result.target["is_knee"]:
            axes.axhline(target_s, color=INK, linestyle=":", label="target")
        plot.format_ticks(axes.xaxis, usd)
        axes.locator_params("x", nbins=6)
        axes.set(xlabel="Cost per million tokens")
        plot.label_axis(axes, "Time to first token, p99", format_duration)
