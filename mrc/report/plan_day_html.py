"""The figures of nodes by hour, in the HTML report of `mrc plan`."""

from functools import partial

from matplotlib.axes import Axes

from mrc.fleet.loop.schedule import HOUR_S
from mrc.planning.autoscaling import Autoscaling
from mrc.report import figures as plot
from mrc.report.figures import DASHED, DOTTED, MAIN, Chart, Charts
from mrc.report.formats import count
from mrc.results import Row
from mrc.units import format_duration


def add_charts(charts: Charts, day: Autoscaling | None) -> None:
    if day is None or not day["changes"]:
        return
    rows: list[Row] = [{**hour, "fixed_nodes": day["fixed"]["nodes"]} for hour in day["hours"]]
    # A step needs an end.
    rows.append(rows[-1] | {"start_s": rows[-1]["start_s"] + HOUR_S})
    shown = {
        "nodes": ("Nodes", "The schedule knows the traffic in advance. The gap between the lines is the saving."),
        "hit_ratio": ("Hit ratio", "A node starts cold, and takes its caches with it when it goes."),
        "ttft_p99_s": ("First token, p99", "Fewer nodes use up the slack of the quiet hours."),
    }

    def draw(field: str, label: str, axes: Axes) -> None:
        plot.line(axes, rows, "start_s", field, "autoscaled", drawstyle="steps-post", **MAIN)
        plot.line(axes, rows, "start_s", f"fixed_{field}", "fixed", drawstyle="steps-post", **DASHED)
        if field == "nodes" and day["fixed"]["prefill_nodes"]:
            plot.line(axes, rows, "start_s", "prefill_nodes", "to prefill", drawstyle="steps-post", **DOTTED)
        plot.time_axis(axes)
        if field == "hit_ratio":
            plot.percent_axis(axes, label)
        else:
            plot.label_axis(axes, label, count if field == "nodes" else format_duration)

    for field, (label, caption) in shown.items():
        charts.append(Chart(f"{label} by hour", caption, partial(draw, field, label)))
