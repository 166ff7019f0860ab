"""What the report of `mrc shootout` says."""

from dataclasses import replace
from typing import Any

from mrc.batch.cells import describe_cell
from mrc.files import PathLike
from mrc.report.page import Column, Page, Row, Table, count, flatten, listed, percent, usd
from mrc.results import Result
from mrc.units import format_bytes, format_duration, format_number

#: Longer tables are cut. The page's CSV link and results.parquet hold every row.
_ROWS_ON_A_TERMINAL, _ROWS_ON_A_PAGE = 25, 300
_PANELS_ON_A_PAGE = 12


def describe(result: Result, most_rows: int = _ROWS_ON_A_TERMINAL) -> Page:
    tables = [_regression_table(result), _failure_table(result), _standings_table(result), _rank_table(result)]
    return Page(
        title="Policy shootout",
        subject=_subject(result),
        answers=_answers(result),
        tables=[_cut(table, most_rows) for table in tables if table.cells],
        basis=_basis(result),
        warnings=result["warnings"],
        headlines=_headlines(result),
    )


def write_html(result: Result, output: PathLike, command: str) -> None:
    from mrc.report.html import write_page
    from mrc.report.shootout_figures import for_page

    page = describe(result, _ROWS_ON_A_PAGE)
    tables = [*page.tables, *(_cut(table, _ROWS_ON_A_PAGE) for table in _detail_tables(result) if table.cells)]
    write_page(replace(page, tables=tables), for_page(result, _PANELS_ON_A_PAGE), _settings(result), output, command)


def distinct(rows: list[Row], field: str) -> list[Any]:
    return list(dict.fromkeys(row[field] for row in rows))


def signed(share: float) -> str:
    return f"{share:+.1%}" if round(share, 3) else "0.0%"


def _counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _cut(table: Table, most_rows: int) -> Table:
    if len(table.cells) <= most_rows:
        return table
    title = f"{table.title} (first {most_rows} of {len(table.cells):,})"
    return replace(table, title=title, cells=table.cells[:most_rows])


def _subject(result: Result) -> str:
    rows, cells = result["curves"], result["cells"]
    axes = [("trace", "trace", ""), ("policy", "policy", "policies"), ("size_given", "size", "")]
    axes += [(field, field, "") for field in ("system", "seed") if len(distinct(rows, field)) > 1]
    shape = " x ".join(_counted(len(distinct(rows, field)), *words) for field, *words in axes)
    done = f"{cells['ran']:,} cells run, {cells['reused']:,} reused, {cells['failed']:,} failed"
    return f"{result['summary'].rstrip('.') + '. ' if result['summary'] else ''}{shape}: {done}."


def _ranked(result: Result) -> list[Row]:
    return [row for row in result["standings"] if row["rank"] is not None]


def _with_margin(row: Row, field: str) -> str | None:
    if row[field] is None:
        return None
    shown, margin = (percent if field == "miss_ratio" else signed)(row[field]), row[f"{field}_margin"]
    return shown if not margin else f"{shown} ± {100 * margin:.1f}"


def _worst_place(row: Row) -> str:
    system = f" on {row['worst_system']}" if row["worst_system"] else ""
    return f"{row['worst_size_given']} of {row['worst_trace']}{system}"


def _answers(result: Result) -> list[str]:
    found, ranked = [], _ranked(result)
    if failed := result["cells"]["failed"]:
        found.append(f"{_counted(failed, 'cell')} failed, and the figures below are of the rest.")
    if against := result["against"]:
        worse = len({describe_cell(row) for row in result["regressions"]})
        found.append(f"Against {against['table']}, {worse:,} of {_counted(against['compared'], 'cell')} got worse.")
        if against["only_old"]:
            found[-1] += f" {against['only_old']:,} of its cells are not here."
    if not ranked:
        return found
    best = ranked[0]
    if len(ranked) > 1:
        tied = [row["policy"] for row in ranked if row["rank"] == best["rank"]]
        lead = f"{listed(tied)} {'tie for' if tied[1:] else 'ranks'} first"
        found.append(f"{lead}, with a mean rank of {best['rank']:.2f} among {len(ranked)} online policies.")
    if best["miss_reduction"]:
        change = "fewer" if best["miss_reduction"] > 0 else "more"
        found.append(
            f"{best['policy']} has {percent(abs(best['miss_reduction']))} {change} misses than LRU on average. Its "
            f"worst miss reduction is {signed(best['worst_miss_reduction'])}, at {_worst_place(best)}."
        )
    if len({row["cells"] for row in ranked}) > 1:
        found.append("The policies finished different cells, so their means are not strictly comparable.")
    return found


def _headlines(result: Result) -> list[tuple[str, str]]:
    if len(ranked := _ranked(result)) < 2:
        return []
    shown: list[Column] = [("First by mean rank", "policy", str), ("Its miss reduction", "miss_reduction", signed)]
    shown += [("Its worst case", "worst_miss_reduction", signed), ("Its gap to opt", "gap_to_opt", _points)]
    return [(label, show(ranked[0][field])) for label, field, show in shown if ranked[0][field]]


def _points(share: float) -> str:
    return f"{100 * share:.1f} pt"


def _basis(result: Result) -> str:
    notes = [
        "Miss reduction is the share of LRU's misses avoided, and the gap to opt is in points of miss ratio. Means "
        "weigh every trace, system and size alike. Dollars are modelled, per replay of a trace."
    ]
    if any(row["seeds"] > 1 for row in result["standings"]):
        notes.append("± is the 95% interval over seeds, in points.")
    if any(row["system"] for row in result["curves"]):
        notes.append("With a system, sizes, policies and misses are the top tier's, and savings are in elastic cost.")
    return " ".join(notes)


def _table(title: str, rows: list[Row], shown: list[Row], columns: list[Column], text_columns: int) -> Table:
    """`shown` are the rows with some fields put into words. The download keeps the numbers."""
    return replace(Table.of(title, shown, columns, text_columns), data=rows)


def _standings_table(result: Result) -> Table:
    rows = result["standings"]
    shown = [
        row
        | {
            "reduction": _with_margin(row, "miss_reduction"),
            "at": _worst_place(row) if row["worst_miss_reduction"] else None,
        }
        for row in rows
    ]
    columns: list[Column] = [
        ("Policy", "policy", str),
        ("Mean rank", "rank", "{:.2f}".format),
        ("First in", "first_share", "{:.0%}".format),
        ("Miss reduction", "reduction", str),
        ("Gap to opt", "gap_to_opt", _points),
        ("Saved over LRU", "usd_saved_over_lru", usd),
        ("Worst case", "worst_miss_reduction", signed),
        ("Worst at", "at", str),
    ]
    return _table("Standings", rows, shown, columns, 1)


def _rank_table(result: Result) -> Table:
    rows, ranked = result["by_size"], _ranked(result)
    ranks = {(row["policy"], row["size_given"]): row["rank"] for row in rows}
    sizes = [str(size) for size in distinct(rows, "size_given")]
    shown = [row | {size: ranks.get((row["policy"], size)) for size in sizes} for row in ranked if ranked[1:]]
    columns: list[Column] = [("Policy", "policy", str), *((size, size, "{:.2f}".format) for size in sizes)]
    return _table("Mean rank by size", rows, shown, columns, 1)


def _failure_table(result: Result) -> Table:
    """One line for each cause."""
    rows = result["failures"]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["cause"], []).append(row)
    shown = [{"first": describe_cell(own[0]), "count": len(own), "cause": cause} for cause, own in groups.items()]
    columns: list[Column] = [("Cells", "count", count), ("The first", "first", str), ("Cause", "cause", str)]
    return _table("Failed cells", rows, shown, columns, 3)


def _regression_table(result: Result) -> Table:
    rows = result["regressions"]
    shown = [row | {"cell": describe_cell(row)} for row in rows]
    columns: list[Column] = [("Cell", "cell", str), ("Measure", "measure", str)]
    columns += [("Before", "old", "{:.6g}".format), ("Now", "new", "{:.6g}".format)]
    return _table("Regressions", rows, shown, columns, 2)


def _detail_tables(result: Result) -> list[Table]:
    names: list[Column] = [("Trace", "trace", str), ("System", "system", str), ("Size", "size_given", str)]
    columns: list[Column] = [
        ("Policy", "policy", str),
        ("Miss ratio", "misses", str),
        ("Miss reduction", "reduction", str),
        ("Gap to opt", "gap_to_opt", _points),
        ("Hits, all tiers", "system_hit_ratio", percent),
        ("Effective latency", "effective_latency_ns", lambda time_ns: f"{format_number(time_ns)} ns"),
        ("Prefetched", "prefetched_bytes", format_bytes),
        ("TTFT p99", "ttft_p99_s", format_duration),
        ("Step p99", "step_p99_s", format_duration),
        ("Per Mtok", "usd_per_mtok", usd),
        ("Saved over no cache", "usd_saved", usd),
        ("Saved over LRU", "usd_saved_over_lru", usd),
    ]
    tables = []
    for title, has_system in (("One cache", False), ("Systems", True)):
        rows = [row for row in result["means"] if bool(row["system"]) == has_system]
        order = {name: at for at, name in enumerate(distinct(rows, "size_given"))}
        panels = {name: at for at, name in enumerate(dict.fromkeys((row["trace"], row["system"]) for row in rows))}
        rows.sort(key=lambda row: (panels[row["trace"], row["system"]], order[row["size_given"]], row["miss_ratio"]))
        words = {"misses": "miss_ratio", "reduction": "miss_reduction"}
        shown = [row | {key: _with_margin(row, field) for key, field in words.items()} for row in rows]
        has_prefetch = any(row.get("prefetched_bytes") for row in rows)
        own = [column for column in (*names, *columns) if has_prefetch or column[1] != "prefetched_bytes"]
        tables.append(_table(f"{title}, by trace and size", rows, shown, own, 3 + has_system))
    return tables


def _settings(result: Result) -> dict[str, list[tuple[str, str]]]:
    """A value that differs between traces or systems is given for each."""
    found = {}
    for title, field in (("Counting rules", "rules"), ("Assumptions", "assumptions")):
        holders: dict[str, dict[str, list[str]]] = {}
        for own in result["settings"]:
            for name, value in flatten(own[field]):
                place = " on ".join(filter(None, (own["trace"], own["system"])))
                holders.setdefault(name, {}).setdefault(value, []).append(place)
        found[title] = [
            (
                name,
                "; ".join(f"{value} ({', '.join(at)})" if len(values) > 1 else value for value, at in values.items()),
            )
            for name, values in holders.items()
        ]
    found["Assumptions"].append(("code version", result["code_version"]))
    return found
