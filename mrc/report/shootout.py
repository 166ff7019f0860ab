"""What the report of `mrc shootout` says."""

from collections import Counter

from mrc.batch.result import ShootoutResult, describe_cell
from mrc.report.formats import percent, percent_change, points, rank
from mrc.report.page import Headline, Page, counted, distinct, labelled, listed, say_labels
from mrc.report.tables import Column, PageTable
from mrc.results import Row

#: Longer tables are cut. results.parquet holds every row.
_ROWS_ON_A_TERMINAL = 25


def describe(result: ShootoutResult, most_rows: int = _ROWS_ON_A_TERMINAL) -> Page:
    tables = [_regression_table(result), _failure_table(result), _standings_table(result), _rank_table(result)]
    return Page(
        title="Policy shootout",
        subject=_subject(result),
        answers=_answers(result),
        tables=[cut(table, most_rows) for table in tables],
        basis=_basis(result),
        headlines=_headlines(result),
    )


def cut(table: PageTable, most_rows: int) -> PageTable:
    if len(table.rows) <= most_rows:
        return table
    title = f"{table.title} (first {most_rows} of {len(table.rows):,})"
    return table._replace(title=title, rows=table.rows[:most_rows], note="results.parquet has every cell.")


def _subject(result: ShootoutResult) -> str:
    rows, cells = result["curves"], result.cells
    axes = [("trace", "trace", ""), ("policy", "policy", "policies"), ("size_given", "size", "")]
    axes += [(field, field, "") for field in ("system", "seed") if len(distinct(rows, field)) > 1]
    shape = " x ".join(counted(len(distinct(rows, field)), *words) for field, *words in axes)
    done = f"{cells['ran']:,} cells run, {cells['reused']:,} reused, {cells['failed']:,} failed"
    return f"{result.summary.rstrip('.') + '. ' if result.summary else ''}{shape}: {done}."


def online_standings(result: ShootoutResult) -> list[Row]:
    return [row for row in result["standings"] if row["rank"] is not None]


def with_margin(heading: str, field: str, rows: list[Row]) -> list[Column]:
    column: Column = heading, field, percent if field == "miss_ratio" else percent_change
    margin: Column = f"{heading} ±", f"{field}_margin", points
    return [column, margin] if any(row[f"{field}_margin"] for row in rows) else [column]


def _worst_cell(row: Row) -> str:
    system = f" on {row['worst_system']}" if row["worst_system"] else ""
    return f"{row['worst_size_given']} of {row['worst_trace']}{system}"


def _answers(result: ShootoutResult) -> list[str]:
    found, ranked = [], online_standings(result)
    if failed := result.cells["failed"]:
        found.append(f"{counted(failed, 'cell')} failed, and the figures below are of the rest.")
    if against := result.against:
        worse = len({describe_cell(row) for row in result["regressions"]})
        found.append(f"Against {against['table']}, {worse:,} of {counted(against['compared'], 'cell')} got worse.")
        if against["only_old"]:
            found[-1] += f" {against['only_old']:,} of its cells are not here."
    if len(ranked) < 2 and not found:
        found.append("There are too few online policies to rank, so the tables and charts are the answer.")
    if not ranked:
        return found
    best = ranked[0]
    if len(ranked) > 1:
        tied = [row["policy"] for row in ranked if row["rank"] == best["rank"]]
        lead = f"{listed(tied)} {'tie for' if tied[1:] else 'ranks'} first"
        found.append(f"{lead}, with a mean rank of {rank(best['rank'])} among {len(ranked)} online policies.")
    if best["miss_reduction"]:
        change = "fewer" if best["miss_reduction"] > 0 else "more"
        found.append(
            f"{best['policy']} has {percent(abs(best['miss_reduction']))} {change} misses than LRU on average. Its "
            f"worst miss reduction is {percent_change(best['worst_miss_reduction'])}, at {_worst_cell(best)}."
        )
    if len({row["cells"] for row in ranked}) > 1:
        found.append("The policies finished different cells, so their means are not strictly comparable.")
    return found


def _headlines(result: ShootoutResult) -> list[Headline]:
    if len(ranked := online_standings(result)) < 2:
        return []
    columns: list[Column] = [("First by mean rank", "policy"), ("Its miss reduction", "miss_reduction", percent_change)]
    columns += [("Its worst case", "worst_miss_reduction", percent_change), ("Its gap to opt", "gap_to_opt", points)]
    return labelled({field: value for field, value in ranked[0].items() if value}, columns)


def _basis(result: ShootoutResult) -> str:
    notes = [
        "Miss reduction is the share of LRU's misses avoided, and the gap to opt is in points of miss ratio. Means "
        "weigh every trace, system and size alike. Dollars are modelled, per replay of a trace."
    ]
    if any(row["seeds"] > 1 for row in result["standings"]):
        notes.append("± is the 95% interval over seeds.")
    if any(row["system"] for row in result["curves"]):
        notes.append("With a system, sizes, policies and misses are the top tier's, and savings are in elastic cost.")
    return " ".join(notes + say_labels(result.labels))


def _standings_table(result: ShootoutResult) -> PageTable:
    rows = result["standings"]
    shown = [row | {"worst_at": _worst_cell(row)} if row["worst_miss_reduction"] else row for row in rows]
    columns: list[Column] = [
        "policy",
        ("Mean rank", "rank", rank),
        ("First in", "first_share"),
        *with_margin("Miss reduction", "miss_reduction", rows),
        ("Gap to opt", "gap_to_opt", points),
        ("Saved over LRU", "usd_saved_over_lru"),
        ("Worst case", "worst_miss_reduction", percent_change),
        "worst_at",
    ]
    return PageTable.of("Standings", shown, columns)


def _rank_table(result: ShootoutResult) -> PageTable:
    rows, ranked = result["by_size"], online_standings(result)
    ranks = {(row["policy"], row["size_given"]): row["rank"] for row in rows}
    sizes = [str(size) for size in distinct(rows, "size_given")]
    shown = [row | {size: ranks.get((row["policy"], size)) for size in sizes} for row in ranked if ranked[1:]]
    columns: list[Column] = ["policy", *((size, size, rank) for size in sizes)]
    return PageTable.of("Mean rank by size", shown, columns)


def _failure_table(result: ShootoutResult) -> PageTable:
    """One line for each cause."""
    rows = result["failures"]
    first = {row["cause"]: describe_cell(row) for row in reversed(rows)}
    counts = Counter(row["cause"] for row in rows)
    shown = [{"first": first[cause], "cells": cells, "cause": cause} for cause, cells in counts.items()]
    columns: list[Column] = ["cells", ("The first", "first"), "cause"]
    return PageTable.of("Failed cells", shown, columns, text_columns=3)


def _regression_table(result: ShootoutResult) -> PageTable:
    rows = result["regressions"]
    shown = [row | {"cell": describe_cell(row)} for row in rows]
    # With the digits that a tolerance can turn on.
    columns: list[Column] = ["cell", "measure", ("Before", "old", "{:.6g}".format), ("Now", "new", "{:.6g}".format)]
    return PageTable.of("Regressions", shown, columns, text_columns=2)
