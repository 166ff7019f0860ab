"""What the report of `mrc compare` says."""

from typing import Any

from mrc.comparison.result import CACHE, MIX, REPLAYED, REPORTED, SHARING, UNEXPLAINED, ComparisonResult
from mrc.report.analysis import describe_node
from mrc.report.formats import Format, count, percent, percent_change, points, points_change, spoken, usd
from mrc.report.page import Headline, Note, Page, Section, distinct
from mrc.report.tables import MISSING, Cell, Column, PageTable
from mrc.results import Row
from mrc.units import format_duration, format_number

PARTS = {"mix": "Traffic mix", "sharing": "Sharing in prompts", "cache": "The cache", "unexplained": "Prompts or cache"}
_TITLES = dict(zip((MIX, SHARING, CACHE, UNEXPLAINED), PARTS.values(), strict=True))
_FIGURES: dict[str, tuple[str, Format]] = {
    REPLAYED: ("Hit ratio in a replay", percent),
    "ceiling_hit_ratio": ("In an unbounded cache", percent),
    REPORTED: ("Reported hit ratio", percent),
    "requests": ("Requests", count),
    "duration_s": ("Duration", format_duration),
    "input_tokens": ("Input tokens", spoken),
    "mean_input_tokens": ("Prompt tokens, mean", count),
    "p99_input_tokens": ("Prompt tokens, p99", count),
    "mean_output_tokens": ("Reply tokens, mean", count),
    "requests_per_s": ("Requests/s", format_number),
    "input_tokens_per_s": ("Input tokens/s", format_number),
    "output_tokens_per_s": ("Output tokens/s", format_number),
    "usd_per_mtok": ("$/Mtok", usd),
    "usd_per_month": ("$/month", usd),
}
_OF_GROUPS = ("requests", "mean_input_tokens", "usd_per_mtok")


def describe(result: ComparisonResult) -> Page:
    before, after, basis = result.before, result.after, result.basis
    splits = [row | {"of": _ratio_name(result, row["of"])} for row in result["split"]]
    columns: list[Column] = [("Of", "of"), ("Change", "change", points_change)]
    columns += [(title, field, points_change) for field, title in PARTS.items()]
    tables = [_side_by_side(result), PageTable.of("The parts of the change", splits, columns)]
    cache = "a cache without a limit" if result.assumptions["cache"] == "unbounded" else "the given system"
    said = [f"Each log is replayed through {cache}."] * any(
        side["ceiling_hit_ratio"] is not None for side in (before, after)
    )
    if after["usd"] is not None:
        hits = "reported" if basis == REPORTED else "replayed"
        said.append(f"Dollars are modelled, elastic GPU time at the {hits} hits: {describe_node(result.assumptions)}.")
    return Page(
        title="Before and after",
        subject=f"{before['name']} against {after['name']}",
        answers=_answers(result),
        tables=[*tables, *_group_tables(result)],
        basis=" ".join(said),
        headlines=_headlines(result),
        sections=[Section("Findings", list(map(_note, result["findings"])), is_answer=True)],
    )


def _are_replayed(result: ComparisonResult) -> bool:
    return all(result[side]["ceiling_hit_ratio"] is not None for side in ("before", "after"))


def _ratio_name(result: ComparisonResult, field: str) -> str:
    return _FIGURES[field][0] if field == REPORTED or _are_replayed(result) else "Hit ratio"


def _answers(result: ComparisonResult) -> list[str]:
    if not (split := result["split"]):
        return ["A side has neither prompts nor cached tokens, so only lengths, load and cost are compared."]
    answers = [_moved(result, row) for row in split]
    if findings := result["findings"]:
        answers.insert(
            1, f"The largest part is {_TITLES[findings[0]['kind']].lower()}, {points_change(findings[0]['change'])}."
        )
    if result.max_drop is not None:
        limit = f"{(number := format_number(100 * result.max_drop))} point{'s' * (number != '1')}"
        answers.insert(
            0, f"Passed: no fall of more than {limit}." if result.passed else f"Failed: a fall of more than {limit}."
        )
    return answers


def _moved(result: ComparisonResult, split: Row) -> str:
    was, now = (percent(result[side][split["of"]]) for side in ("before", "after"))
    replayed = " of a replay" * _are_replayed(result)
    name = "The reported hit ratio" if split["of"] == REPORTED else f"The hit ratio{replayed}"
    way = "fell" if split["change"] < 0 else "rose"
    moved = f"{way} from {was} to {now}, by {points(abs(split['change']))}"
    return f"{name} {f'stayed at {now}' if was == now else moved}."


def _headlines(result: ComparisonResult) -> list[Headline]:
    shown: list[tuple[str, str, Format]] = [
        (_ratio_name(result, row["of"]), row["of"], percent) for row in result["split"]
    ]
    shown.append(("Elastic cost per million tokens", "usd_per_mtok", usd))
    sides = result["before"], result["after"]
    return [
        Headline(label, " to ".join(show(side[field]) for side in sides))
        for label, field, show in shown
        if all(side[field] is not None for side in sides)
    ]


def _side_by_side(result: ComparisonResult) -> PageTable:
    sides = [_distinct(result, dict(result[name])) for name in ("before", "after")]
    figures = dict(_FIGURES)
    for side in sides:
        for tier, tokens in (side["hits_by_tier"] or {}).items():
            side[f"hits in {tier}"], figures[f"hits in {tier}"] = tokens, (f"Hit tokens from {tier}", spoken)
    cells = []
    for field, (title, show) in figures.items():
        was, now = values = [side.get(field) for side in sides]
        if values != [None, None]:
            cells.append([Cell(title), *(Cell.of(value, show) for value in values), _change(field, was, now)])
    return PageTable("Side by side", ["Figure", "Before", "After", "Change"], cells)


def _distinct(result: ComparisonResult, side: Row) -> Row:
    """Without the figures that only repeat another."""
    if side["ceiling_hit_ratio"] is None:
        return side | {REPLAYED: None}
    is_ceiling = result.assumptions["cache"] == "unbounded" and not result.rules["ttl_s"]
    return side | {"ceiling_hit_ratio": None} if is_ceiling else side


def _change(field: str, was: Any, now: Any) -> Cell:
    if was is None or now is None or not (was or field.endswith("ratio")):
        return MISSING
    cell = Cell.of(now - was, points_change) if field.endswith("ratio") else Cell.of(now / was - 1, percent_change)
    return cell._replace(unit="points for a ratio, else %")


def _group_tables(result: ComparisonResult) -> list[PageTable]:
    titles = {REPLAYED: "Hits", REPORTED: "Reported", "requests": "Requests", "mean_input_tokens": "Prompt"}
    figures: list[Column] = [
        (f"{titles.get(field, _FIGURES[field][0])} {side}", f"{side}_{field}", _FIGURES[field][1])
        for field in (*(row["of"] for row in result["split"]), *_OF_GROUPS)
        for side in ("before", "after")
    ]
    tables = []
    for by in distinct(result["groups"], "by"):
        rows = [row | {"name": row["name"] or "(none)"} for row in result["groups"] if row["by"] == by]
        tables.append(PageTable.of(f"By {by}, before and after", rows, [(by.capitalize(), "name"), *figures]))
    return tables


def _note(finding: Row) -> Note:
    title = f"{_TITLES[finding['kind']]}: {points_change(finding['change'])}"
    if finding["usd"]:
        title += f", {usd(abs(finding['usd']))} {'more' if finding['usd'] > 0 else 'less'} GPU time"
    if finding["since_s"]:
        title += f", since {format_duration(finding['since_s'])} in"
    return Note(title, [finding["message"], *([f"Remedy: {finding['remedy']}"] if finding["remedy"] else [])])
