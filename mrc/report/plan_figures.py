"""The figures in the report of `mrc plan`."""

from collections.abc import Iterator

from mrc.report import simulation_figures as of_fleet
from mrc.report.analysis_figures import ttl_surface
from mrc.report.diagnosis import findings_figure
from mrc.report.figures import INK, MUTED, PALETTE, Figure, bars, drawing, label_axis, line
from mrc.report.page import usd
from mrc.report.simulation import part_name
from mrc.results import Result
from mrc.units import format_duration

#: Fleets slower than this multiple of the plan's p99 would flatten the rest.
_SLOWEST_SHOWN = 5


def draw_all(result: Result) -> list[Figure]:
    fleet = Result(**result["simulation"] | {"explorer": result["explorer"]})
    return [
        *of_fleet.curve_with_tiers(fleet),
        *_costs(result),
        *_frontier(result),
        *ttl_surface(Result(**result["analysis"])),
        *of_fleet.paths(fleet),
        *of_fleet.hits_over_time(fleet),
        *of_fleet.latency_over_time(fleet),
        *findings_figure(result["findings"], "input tokens"),
    ]


def _costs(result: Result) -> Iterator[Figure]:
    fleets = {"plan": result["best"], "baseline": result["baseline"]}
    parts = [part for part in result["best"]["cost_parts"] if any(own["cost_parts"][part] for own in fleets.values())]
    monthly = {
        name: [own["cost_parts"][part] * own["usd_per_month"] / own["usd"] for part in parts]
        for name, own in fleets.items()
    }
    caption = "Whole nodes are paid for, busy or idle, so a tier pays only if it lets a node go."
    with drawing("Where the money goes", caption) as made:
        bars(made.axes, list(map(part_name, parts)), monthly, usd, "Cost per month")
    yield made.figure


def _frontier(result: Result) -> Iterator[Figure]:
    best, target_s = result["best"], result["target"]["ttft_p99_s"]
    slowest_s = _SLOWEST_SHOWN * max(best["ttft_p99_s"], target_s or 0)
    rows = [row for row in result["frontier"] if row["ttft_p99_s"] <= slowest_s]
    caption = "The quickest fleet found at each cost. The plan is the leftmost at or below the target."
    with drawing("Latency against cost", caption) as made:
        x, y = ([row[field] for row in rows] for field in ("usd_per_mtok", "ttft_p99_s"))
        line(made.axes, x, y, "frontier", color=MUTED, marker="o", drawstyle="steps-post")
        for name, marker, colour in (("baseline", "s", INK), ("best", "D", PALETTE[0])):
            if (fleet := result[name])["ttft_p99_s"] <= slowest_s:
                label = "plan" if name == "best" else name
                made.axes.plot(
                    fleet["usd_per_mtok"], fleet["ttft_p99_s"], marker, color=colour, markersize=9, label=label
                )
        if target_s is not None and not result["target"]["is_knee"]:
            made.axes.axhline(target_s, color=INK, linestyle=":", label="target")
        made.axes.xaxis.set_major_formatter(lambda value, _: usd(value))
        made.axes.locator_params("x", nbins=6)
        made.axes.set(xlabel="Cost per million tokens")
        label_axis(made.axes, "Time to first token, p99", format_duration)
    yield made.figure
