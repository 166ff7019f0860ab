"""`mrc compare`."""

from collections import Counter

from mrc.analysis.comparison import GROUPED_BY, MOST_GROUPS
from mrc.comparison.findings import describe_parts
from mrc.comparison.result import REPLAYED, REPORTED, ComparisonResult, Finding, SideSummary, Split
from mrc.comparison.sides import CounterSide, LogSide, Side, is_replayed
from mrc.comparison.split import Parts, split_change
from mrc.errors import MrcError
from mrc.fleet.setup import FleetSetup
from mrc.ingest.counters import Counters, read_counters
from mrc.options.commands import CompareOptions
from mrc.pricing.node import Node
from mrc.results import Row
from mrc.version import __version__
from mrc.warnings import ResultWarning

#: Models are left out, or a new version of one would be a new mix whatever it did to the hits.
_MIXED_BY = ("tenant", "class")
_UNLIKE_LENGTH, _ROUNDING = 2, 1e-12


def compare_sides(options: CompareOptions) -> ComparisonResult:
    setup, given = FleetSetup(options), (options.before, options.after)
    counters, warnings = _in_turn(*map(read_counters, given))
    before, after = sides = [
        CounterSide(read, setup) if read else LogSide(inputs, setup)
        for read, inputs in zip(counters, given, strict=True)
    ]
    if before.kind != after.kind:
        raise MrcError(
            f"one of {before.name} and {after.name} holds keys and one LLM requests, so they cannot be compared."
        )
    columns = tuple(name for name in _MIXED_BY if all(set(side.totals_by(name)) != {None} for side in sides))
    parts = {basis: split_change(*(side.cells(columns, basis) for side in sides)) for basis in _bases(before, after)}
    if options.max_drop is not None and not parts:
        lacking = next(side.name for side in sides if not (side.has_prompts or side.has_reports))
        raise MrcError(f"--max-drop needs hits, and {lacking} has neither prompts nor cached tokens.")
    basis, has_prompts = next(iter(parts), None), before.has_prompts and after.has_prompts
    split = [_split(name, each, has_prompts=has_prompts, has_mix=bool(columns)) for name, each in parts.items()]
    summaries = [_summary(side, basis) for side in sides]
    findings = describe_parts(parts[basis], before, after, basis) if basis else []
    log = next((side for side in sides if isinstance(side, LogSide)), None)
    return ComparisonResult(
        before=summaries[0],
        after=summaries[1],
        basis=basis,
        split=split,
        findings=_priced(findings, after, summaries[1]),
        groups=[row for column in GROUPED_BY for row in _groups(column, sides, basis)],
        max_drop=options.max_drop,
        passed=options.max_drop is None or all(-row["change"] <= options.max_drop + _ROUNDING for row in split),
        rules=(setup.rules.describe(log.workload) if log else {"counts": "input tokens"})
        | {"ttl_s": setup.system.ttl_s},
        assumptions=_assumptions(setup),
        warnings=[*warnings, *_doubts(before, after, summaries, basis), *_of_each(before, after)],
    )


def _in_turn(before: Counters | None, after: Counters | None) -> tuple[list[Counters | None], list[ResultWarning]]:
    """A later scrape of the same run counts all that the earlier one did."""
    if (
        not (before and after)
        or after.first
        or after.last_after(before.last)
        or after.last.values == before.last.values
    ):
        return [before, after], []
    between = Counters(after.last, before.last)
    if before.last.starts.keys() & after.last.starts.keys():
        text = f"Both scrapes are of one run of the server, so the later side is what was counted from {between.name}."
        return [before, between], [ResultWarning("counters-of-one-run", text)]
    text = (
        "Each scrape is taken to count from a start-up of its own. If both are of one run, give the later side as "
        f"{before.last.name},{after.last.name}, to count only what came between."
    )
    return [before, after], [ResultWarning("counters-may-overlap", text)]


def _bases(before: Side, after: Side) -> list[str]:
    """What the engine reported comes first, unless that is nothing on both sides, as from a mock."""
    sides = before, after
    has_reports = all(side.has_reports for side in sides)
    has_hits = has_reports and any(cell.hits for side in sides for cell in side.cells((), REPORTED).values())
    if all(side.has_prompts for side in sides):
        return [REPORTED, REPLAYED] if has_hits else [REPLAYED]
    return [REPORTED] if has_reports else [REPLAYED] * all(side.has_prompts or side.has_reports for side in sides)


def _split(basis: str, parts: Parts, *, has_prompts: bool, has_mix: bool) -> Split:
    mix, sharing, cache = (float(part.sum()) + 0.0 for part in (parts.mix, parts.sharing, parts.cache))
    return Split(
        of=basis,
        change=mix + sharing + cache,
        mix=mix if has_mix else None,
        sharing=sharing if has_prompts else None,
        cache=cache if has_prompts else None,
        unexplained=None if has_prompts else cache,
    )


def _summary(side: Side, basis: str | None) -> SideSummary:
    figures = side.figures(basis)
    return {
        "name": side.name,
        "source": side.source,
        "duration_s": side.duration_s,
        **figures,
        "hits_by_tier": side.hits_by_tier,
    }


def _priced(findings: list[Finding], after: Side, summary: SideSummary) -> list[Finding]:
    """In the later side's traffic, at the mean price of a prompt token. Below zero, they are a gain."""
    tokens = summary["input_tokens"] if after.kind == "prefix" else summary["requests"]
    usd = after.prefill_usd()
    return [
        finding
        | {
            "tokens_lost": None if tokens is None else round(-finding["change"] * tokens),
            "usd": None if usd is None else -finding["change"] * usd,
        }
        for finding in findings
    ]


def _groups(column: str, sides: list[Side], basis: str | None) -> list[Row]:
    """Beyond the busiest few, labels are added up as one. A side that knows no labels of this kind has none."""
    totals = [side.totals_by(column) for side in sides]
    busiest = [name for name, _ in (Counter(totals[0]) + Counter(totals[1])).most_common()]
    if len(busiest) < 2 or any(set(each) == {None} for each in totals):
        return []
    members: dict[str | None, set[str | None]] = {name: {name} for name in busiest[:MOST_GROUPS]}
    if rest := busiest[MOST_GROUPS:]:
        members[f"({len(rest):,} others)"] = set(rest)
    return [
        {"by": column, "name": name}
        | {
            f"{when}_{field}": value
            for when, side in zip(("before", "after"), sides, strict=True)
            for field, value in side.figures(basis, column, names).items()
        }
        for name, names in members.items()
    ]


def _assumptions(setup: FleetSetup) -> Row:
    return Node.choose(setup.catalog, setup.system).describe() | {
        "model_is_default": setup.system.model is None,
        "cache": "as given" if is_replayed(setup) else "unbounded",
        "mrc_version": __version__,
    }


def _doubts(before: Side, after: Side, summaries: list[SideSummary], basis: str | None) -> list[ResultWarning]:
    found = []
    counts = sorted(side["requests"] or 0 for side in summaries)
    spans_s = sorted(side["duration_s"] or 0 for side in summaries)
    if (
        before.has_prompts
        and after.has_prompts
        and counts[1] > _UNLIKE_LENGTH * counts[0]
        and spans_s[1] >= _UNLIKE_LENGTH * spans_s[0]
    ):
        text = "One log is much shorter than the other. Each replay starts cold, so the shorter seems to share less."
        found.append(ResultWarning("unlike-lengths", text))
    if basis == REPLAYED and before.has_prompts != after.has_prompts:
        text = "One side has only reported hits and the other none, so a measurement is set against a replay."
        found.append(ResultWarning("unlike-sources", text))
    return found


def _of_each(before: Side, after: Side) -> list[ResultWarning]:
    both = [warning for warning in before.warnings if warning in after.warnings]
    sides = {"Before": before, "After": after}.items()
    return both + [
        ResultWarning(own.code, f"{when}: {own}") for when, side in sides for own in side.warnings if own not in both
    ]
