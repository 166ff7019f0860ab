"""The result of an analysis past memory, with the fields of any other."""

from dataclasses import replace
from typing import Any

from mrc.analysis import caveats, summary
from mrc.analysis.comparison import against_baselines, find_winners
from mrc.analysis.large.breakdown import TOTAL, UNBOUNDED
from mrc.analysis.large.method import Findings, Job
from mrc.analysis.over_time import no_lifetimes, stability
from mrc.policies.spec import OPT, PolicySpec
from mrc.replay.capacities import Capacity
from mrc.results import Row


def describe(job: Job, choices: list[PolicySpec], capacities: list[Capacity], found: Findings) -> dict[str, Any]:
    timeline, tariff, no_cache = job.timeline, found.tariff, found.no_cache
    lru, opt = next(found.rows[choice.text] for choice in job.choices if choice.is_plain_lru), found.rows.get(OPT)
    rows = [
        [
            {"policy": choice.text} | row | against_baselines(row, lru[size], opt[size] if opt else None, no_cache)
            for size, row in enumerate(found.rows[choice.text])
        ]
        for choice in choices
    ]
    online = [own for own, choice in zip(rows, choices, strict=True) if not choice.is_offline]
    winners, changes = find_winners([list(at_size) for at_size in zip(*online, strict=True)])
    same_unit = [size for size in capacities if size.unit == capacities[0].unit]
    ceiling = summary.describe_ceiling(found.lru, tariff.scale, capacities[0].unit, tariff.total)
    for size in ceiling["sizes_reaching"]:
        size["exact"] = False
    over_time, groups, warming = _broken_down(choices, capacities, found)
    times = {"duration_s": timeline.duration_us / 1e6 if timeline.is_timed else None}
    times["scored_duration_s"] = timeline.scored_duration_s
    document = {
        "trace": summary.describe_trace(timeline.stand_in, tariff.scale)
        | {"steps": timeline.step_count}
        | found.counts
        | times,
        "rules": timeline.rules.describe(replace(timeline.stand_in, first_scored=timeline.first_scored))
        | caveats.policy_rules(choices),
        "assumptions": tariff.describe(),
        "warnings": [
            *timeline.warnings,
            *tariff.warnings(),
            *summary.few_steps_warnings(timeline.step_count - timeline.first_scored),
            *warming,
            *caveats.bound_warnings(choices, timeline.rules, tariff.scale, capacities),
            *found.warnings,
        ],
        "summary": ceiling
        | {
            "cheapest": summary.cheapest([row for own in online for row in own]),
            "no_cache": {"usd": no_cache["usd"], "usd_per_mtok": no_cache["usd_per_mtok"]},
            "engine_reported": None,
        },
        "curves": [row for own in rows for row in own],
        "winners": winners if len(online) > 1 else [],
        "winner_changes": changes,
        "groups": groups,
        "lru_curve": summary.sample_curve(found.lru, tariff.scale, same_unit, tariff.total),
        "over_time": no_lifetimes() | over_time,
    }
    return caveats.without_hits(document, timeline.warnings) if found.shows_no_sharing else document


def _broken_down(
    choices: list[PolicySpec], capacities: list[Capacity], found: Findings
) -> tuple[Row, list[Row], list[str]]:
    """The windows, the groups, and the warnings that the windows give."""
    if not found.breakdowns:
        empty: Row = {"window_starts_s": None, "window_first_steps": [], "window_totals": []}
        return empty | {"unbounded": None, "windows": []}, [], []
    first = found.breakdowns[0][0]
    unbounded, totals = first.windows[:, UNBOUNDED], first.windows[:, TOTAL]
    windows, groups = [], []
    for choice in choices:
        for size, (breakdown, column) in zip(capacities, found.breakdowns, strict=True):
            names = {"policy": choice.text, "size": size.label, "capacity": size.amount}
            windows.append(names | stability(breakdown.windows[:, column], totals))
            groups += [names | row for row in breakdown.group_rows(column)]
    over_time = {
        "window_starts_s": first.starts_s,
        "window_first_steps": first.first_steps.tolist(),
        "window_totals": totals.tolist(),
        "unbounded": stability(unbounded, totals),
        "windows": windows,
    }
    return over_time, groups, summary.warming_warnings(unbounded, totals)
