"""The HTML report of `mrc shootout`."""

import itertools

from mrc.batch.result import ShootoutResult, trace_on_system
from mrc.report.formats import points
from mrc.report.html import SETTINGS, Report
from mrc.report.page import TWO_COSTS, distinct, flatten
from mrc.report.shootout import cut, describe, with_margin
from mrc.report.shootout_figures import overviews, panels
from mrc.report.tables import Column, PageTable
from mrc.units import format_number

_MOST_ROWS, _MOST_PANELS = 300, 12
_DETAILS: list[Column] = [
    ("Gap to opt", "gap_to_opt", points),
    ("Hits, all tiers", "system_hit_ratio"),
    ("Effective latency", "effective_latency_ns"),
    "prefetched_bytes",
    ("TTFT p99", "ttft_p99_s"),
    ("TPOT p99", "tpot_p99_s"),
    ("Conversation", "conversation_mean_s"),
    ("Refused", "refused_requests", format_number),
    "step_p99_s",
    "usd_per_mtok",
    ("Saved over no cache", "usd_saved"),
    ("Saved over LRU", "usd_saved_over_lru"),
]


def report(result: ShootoutResult) -> Report:
    page = describe(result, _MOST_ROWS)
    page.tables.extend(cut(_detail_table(result, has_system=has_system), _MOST_ROWS) for has_system in (False, True))
    plots = [*overviews(result), *itertools.islice(panels(result), _MOST_PANELS)]
    settings = {title: _settings(result, field) for field, title in SETTINGS.items()}
    settings["Assumptions"].append(("code version", result.code_version))
    return Report(page, [plot.chart for plot in plots], result["warnings"], settings)


def _detail_table(result: ShootoutResult, *, has_system: bool) -> PageTable:
    rows = [row for row in result["means"] if bool(row["system"]) == has_system]
    sizes = distinct(rows, "size_given")
    order = {name: at for at, name in enumerate(dict.fromkeys(map(trace_on_system, rows)))}
    rows.sort(key=lambda row: (order[trace_on_system(row)], sizes.index(row["size_given"]), row["miss_ratio"]))
    is_shown = {field: any(row.get(field) for row in rows) for field in ("prefetched_bytes", "refused_requests")}
    columns: list[Column] = ["trace", "system", ("Size", "size_given"), "policy"]
    columns += [*with_margin("Miss ratio", "miss_ratio", rows), *with_margin("Miss reduction", "miss_reduction", rows)]
    columns += [column for column in _DETAILS if is_shown.get(column if isinstance(column, str) else column[1], True)]
    title = f"{'Systems' if has_system else 'One cache'}, by trace and size"
    note = "$/Mtok is provisioned, and savings are elastic. " + TWO_COSTS if has_system else "Costs are elastic."
    return PageTable.of(title, rows, columns, text_columns=4, note=note)


def _settings(result: ShootoutResult, field: str) -> list[tuple[str, str]]:
    """A value that differs between traces or systems is given for each."""
    holders: dict[str, dict[str, list[str]]] = {}
    for row in result["settings"]:
        for name, value in flatten(row[field]):
            holders.setdefault(name, {}).setdefault(value, []).append(trace_on_system(row))
    return [
        (name, "; ".join(f"{value} ({', '.join(at)})" if len(values) > 1 else value for value, at in values.items()))
        for name, values in holders.items()
    ]
