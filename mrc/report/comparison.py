"""What the report of `mrc compare` says."""

from typing import Any

from mrc.comparison.result import CACHE, MIX, REPLAYED, REPORTED, SHARING, UNEXPLAINED, ComparisonResult
from mrc.report.analysis import describe_node
from mrc.report.page import UNKNOWN, Column, Format, Note, Page, PageTable, Section, count, percent, spoken, usd
from mrc.results import Row
from mrc.units import format_duration, format_number

PARTS = {"mix": "Traffic mix", "sharing": "Sharing in prompts", "cache": "The cache", "unexplained": "Prompts or cache"}
_TITLES = dict(zip((MIX, SHARING, CACHE, UNEXPLAINED), PARTS.values(), strict=True))
_RATIOS = {REPLAYED: "Hit ratio", REPORTED: "Reported hit ratio"}
_FIGURES: dict[str, tuple[str, Format]] = {
    REPLAYED: ("Hit ratio in a replay", percent),
    "ceiling_hit_ratio": ("In an unbounded cache", percent),
    REPORTED: (_RATIOS[REPORTED], percent),
    "requests": ("Requests", count),
    "duration_s": ("Duration", format_duration),
    "input_tokens": ("Input tokens", spoken),
    "mean_input_tokens": ("Prompt tokens, mean", count),
    "p99_input_tokens": ("Prompt tokens, p99", count),
    "mean_output_tokens": ("Reply tokens, mean", count),
    "requests_per_s": ("Requests/s", format_number),
    "input_tokens_per_s": ("Input tokens/s", count),
    "output_tokens_per_s": ("Output tokens/s", count),
    "usd_per_mtok": ("$/Mtok", usd),
    "usd_per_month": ("$/month", usd),
}
_OF_GROUPS = ("requests", "mean_input_tokens", "usd_per_mtok")


def points(change: float) -> str:
    return f"{rounded:+,.1f}" if (rounded := round(100 * change, 1)) else "0.0"


def describe(result: ComparisonResult) -> Page:
    before, after, basis = result.before, result.after, result.basis
    splits = [row | {"of": _RATIOS[row["of"]]} for row in result["split"]]
    columns: list[Column] = [("Of", "of"), ("Change", "change", points)]
    columns += [(title, field, points) for field, title in PARTS.items()]
    tables = [_side_by_side(result), PageTable.of("The change, in points", splits, columns)]
    cache = "a cache without a limit" if result.assumptions["cache"] == "unbounded" else "the given system"
    said = [f"Each log is replayed through {cache}."] * any(
        side["ceiling_hit_ratio"] is not None for side in (before, after)
    )
    if after["usd"] is not None:
        hits = "reported" if basis == REPORTED else "replayed"
        said.append(f"Dollars are modelled GPU time at the {hits} hits: {describe_node(result.assumptions)}.")
    return Page(
        title="Before and after",
        subject=f"{before['name']} against {after['name']}",
        answers=_answers(result),
        tables=[*tables, *_group_tables(result)],
        basis=" ".join(said),
        headlines=_headlines(result),
        sections=[Section("Findings", list(map(_note, result["findings"])))],
    )


def _answers(result: ComparisonResult) -> list[str]:
    if not (split := result["split"]):
        return ["A side has neither prompts nor cached tokens, so only lengths, load and cost are compared."]
    answers = [_moved(result, row) for row in split]
    if findings := result["findings"]:
        answers.insert(
            1, f"The largest part is {_TITLES[findings[0]['kind']].lower()}, {points(findings[0]['change'])} points."
        )
    if result.max_drop is not None:
        limit = f"{format_number(100 * result.max_drop)} points"
        answers.insert(
            0, f"Passed: no fall of more than {limit}." if result.passed else f"Failed: a fall of more than {limit}."
        )
    return answers


def _moved(result: ComparisonResult, split: Row) -> str:
    was, now = (percent(result[side][split["of"]]) for side in ("before", "after"))
    replayed = " of a replay" * all(result[side]["ceiling_hit_ratio"] is not None for side in ("before", "after"))
    name = "The reported hit ratio" if split["of"] == REPORTED else f"The hit ratio{replayed}"
    way = "fell" if split["change"] < 0 else "rose"
    moved = f"{way} from {was} to {now}, by {abs(100 * split['change']):.1f} points"
    return f"{name} {f'stayed at {now}' if was == now else moved}."


def _headlines(result: ComparisonResult) -> list[tuple[str, str]]:
    shown: list[tuple[str, str, Format]] = [(_RATIOS[row["of"]], row["of"], percent) for row in result["split"]]
    shown.append(("Per million tokens", "usd_per_mtok", usd))
    sides = result["before"], result["after"]
    return [
        (label, " to ".join(show(side[field]) for side in sides))
        for label, field, show in shown
        if all(side[field] is not None for side in sides)
    ]


def _side_by_side(result: ComparisonResult) -> PageTable:
    sides = [_distinct(result, dict(result[name])) for name in ("before", "after")]
    figures = dict(_FIGURES)
    for side in sides:
        for tier, tokens in (side["hits_by_tier"] or {}).items():
            side[f"hits in {tier}"], figures[f"hits in {tier}"] = tokens, (f"Hit tokens from {tier}", spoken)
    rows, cells = [], []
    for field, (title, show) in figures.items():
        was, now = values = [side.get(field) for side in sides]
        if values != [None, None]:
            rows.append({"figure": field, "before": was, "after": now})
            cells.append(
                [title, *(UNKNOWN if value is None else show(value) for value in values), _change(field, was, now)]
            )
    return PageTable("Side by side", ["", "Before", "After", "Change"], cells, rows)


def _distinct(result: ComparisonResult, side: Row) -> Row:
    """Without the figures that only repeat another."""
    if side["ceiling_hit_ratio"] is None:
        return side | {REPLAYED: None}
    is_ceiling = result.assumptions["cache"] == "unbounded" and not result.rules["ttl_s"]
    return side | {"ceiling_hit_ratio": None} if is_ceiling else side


def _change(field: str, was: Any, now: Any) -> str:
    if was is None or now is None:
        return UNKNOWN
    return f"{points(now - was)} points" if field.endswith("ratio") else f"{points(now / was - 1)}%" if was else UNKNOWN


def _group_tables(result: ComparisonResult) -> list[PageTable]:
    titles = {REPLAYED: "Hits", REPORTED: "Reported", "requests": "Requests", "mean_input_tokens": "Prompt"}
    fields = [*(row["of"] for row in result["split"]), *_OF_GROUPS]
    tables = []
    for by in dict.fromkeys(row["by"] for row in result["groups"]):
        rows = [row for row in result["groups"] if row["by"] == by]
        shown = [field for field in fields if any(row[f"after_{field}"] is not None for row in rows)]
        cells = [[row["name"] or "(none)", *(_pair(row, field) for field in shown)] for row in rows]
        headings = [by.capitalize(), *(titles.get(field, _FIGURES[field][0]) for field in shown)]
        tables.append(PageTable(f"By {by}, before and after", headings, cells, rows))
    return tables


def _pair(row: Row, field: str) -> str:
    values = (row[f"{side}_{field}"] for side in ("before", "after"))
    return " to ".join(UNKNOWN if value is None else _FIGURES[field][1](value) for value in values)


def _note(finding: Row) -> Note:
    title = f"{_TITLES[finding['kind']]}: {points(finding['change'])} points"
    if finding["usd"]:
        title += f", {usd(abs(finding['usd']))} {'more' if finding['usd'] > 0 else 'less'} GPU time"
    if finding["since_s"]:
        title += f", since {format_duration(finding['since_s'])} in"
    return Note(title, [finding["message"], *([f"Remedy: {finding['remedy']}"] if finding["remedy"] else [])])
