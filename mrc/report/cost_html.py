"""The charts of `mrc.cost`."""

from mrc.analysis.calculator import CostResult
from mrc.report.cost import describe
from mrc.report.figures import Charts
from mrc.report.html import Report
from mrc.units import format_bytes


def report(result: CostResult) -> Report:
    charts, room = Charts(), result.room
    parts = {"weights": room["weight_bytes"], "KV": max(0, room["kv_bytes"]), "activations": room["activation_bytes"]}
    parts |= {"driver, communication": room["runtime_bytes"], "left out": room["reserved_bytes"]}
    caption = "An estimate, over all GPUs of a node. What is left for KV is the first cache."
    charts.add_bars("What GPU memory holds", caption, list(parts), {"": list(parts.values())}, format_bytes, "Memory")
    return Report.of(result, describe(result), charts)
