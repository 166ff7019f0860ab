"""The result of `mrc analyze`, from what any of its methods finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from mrc.analysis import caveats, summary
from mrc.analysis.comparison import against_baselines, find_winners
from mrc.analysis.costs import ObjectTariff, PrefixTariff
from mrc.analysis.over_time import WindowSums, describe_windows, no_lifetimes, stability
from mrc.analysis.setup import AnalysisSetup
from mrc.curves.lru import KnownCurve
from mrc.jit.arrays import Array
from mrc.replay.capacities import Capacity
from mrc.results import Result, Row, Table, ratio
from mrc.warnings import ResultWarning

_KNOWN_WITHOUT_SHARING = ("policy", "size", "capacity", "capacity_unit", "capacity_bytes", "total")


class Summary(TypedDict):
    #: Of a cache that never forgets.
    ceiling_hits: int | None
    ceiling_hit_ratio: float | None
    sizes_reaching: list[Row]
    cheapest: Row | None
    no_cache: dict[str, float | None]
    engine_reported: Row | None


class AnalysisResult(Result):
    trace: Row
    rules: Row
    assumptions: Row
    warnings: list[ResultWarning]
    summary: Summary
    #: One row for each policy and size.
    curves: Table[Row]
    winners: Table[Row]
    winner_changes: Table[Row]
    groups: Table[Row]
    lru_curve: Table[Row]
    over_time: Row
    method: Row
    #: These two are for traces of expert weights.
    offload: Row | None
    batching: Table[Row]
    #: What the sliders of a report need.
    explorer: Row | None


class Measured(NamedTuple):
    """One policy at one size."""

    row: Row
    window_hits: Array | None = None
    groups: Sequence[Row] = ()


@dataclass
class Findings:
    tariff: PrefixTariff | ObjectTariff
    no_cache: Row
    #: By policy, baselines included, and then by size.
    measured: dict[str, list[Measured]]
    #: In the unit of the first size.
    lru: KnownCurve
    #: Fields of the result's sections of the same names.
    trace: Row
    rules: Row = field(default_factory=dict)
    method: Row = field(default_factory=dict)
    windows: WindowSums | None = None
    lifetimes: Row = field(default_factory=no_lifetimes)
    engine_reported: Row | None = None
    shows_no_sharing: bool = False
    is_token_loop: bool = False
    trace_warnings: list[ResultWarning] = field(default_factory=list)
    method_warnings: list[ResultWarning] = field(default_factory=list)


def make_result(setup: AnalysisSetup, capacities: list[Capacity], found: Findings) -> AnalysisResult:
    tariff, policies, windows = found.tariff, setup.policies, found.windows
    lru = next(found.measured[policy.text] for policy in setup.with_baselines if policy.is_plain_lru)
    opt = next((found.measured[policy.text] for policy in setup.with_baselines if policy.is_bound), None)
    curves, online, by_window, groups = [], [], [], []
    for policy in policies:
        for index, (row, window_hits, group_rows) in enumerate(found.measured[policy.text]):
            gains = against_baselines(row, lru[index].row, opt[index].row if opt else None, found.no_cache)
            curves.append({"policy": policy.text} | row | gains)
            names = {name: curves[-1][name] for name in ("policy", "size", "capacity")}
            groups += [names | group for group in group_rows]
            if windows is not None and window_hits is not None:
                by_window.append(names | stability(window_hits, windows.totals))
        if not policy.is_offline:
            online.append(curves[-len(capacities) :])
    winners, changes = find_winners([list(at_size) for at_size in zip(*online, strict=True)])
    # What one pass says of sizes holds only for a cache that sees all the traffic.
    is_one_cache, ceiling = found.rules.get("nodes", 1) == 1, found.lru.curve.ceiling
    unit, scored_steps = capacities[0].unit, found.trace["steps"] - found.rules["warmup_steps"]
    uses_model = found.trace["kind"] == "prefix" or found.is_token_loop
    result = AnalysisResult(
        trace=found.trace,
        rules=found.rules | caveats.policy_rules(policies),
        assumptions=tariff.describe() | setup.describe(is_token_loop=found.is_token_loop),
        warnings=[
            *found.trace_warnings,
            *caveats.model_warnings(setup.options.model, is_used=uses_model),
            *tariff.warnings(),
            *caveats.length_warnings(scored_steps, windows, found.trace["duration_s"], found.lifetimes["ttl_for_95_s"]),
            *caveats.bound_warnings(policies, setup.rules, tariff.scale, capacities),
            *caveats.checkpoint_warnings(policies, found.rules, capacities),
            *caveats.ceiling_warnings(curves, ceiling, found.rules),
            *found.method_warnings,
        ],
        summary=Summary(
            ceiling_hits=ceiling,
            ceiling_hit_ratio=ratio(ceiling, tariff.total),
            sizes_reaching=summary.sizes_reaching(found.lru, tariff.scale, unit) if is_one_cache else [],
            cheapest=summary.cheapest([row for rows in online for row in rows]),
            no_cache={name: found.no_cache[name] for name in ("usd", "usd_per_mtok")},
            engine_reported=found.engine_reported,
        ),
        curves=curves,
        winners=winners if len(online) > 1 else [],
        winner_changes=changes,
        groups=groups,
        lru_curve=summary.sample_curve(found.lru, tariff.scale, capacities, tariff.total) if is_one_cache else [],
        over_time=found.lifetimes
        | ({} if is_one_cache else {"ttl_surface": [], "ttl_by_size": []})
        | describe_windows(windows)
        | {"windows": by_window},
        method=found.method,
        offload=None,
        batching=[],
        explorer=None,
    )
    return _without_hits(result) if found.shows_no_sharing else result


def without_hits(row: Row) -> Row:
    """A log of lengths alone hits nothing in the model, which says nothing about the real traffic."""
    return {name: value if name in _KNOWN_WITHOUT_SHARING else None for name, value in row.items()}


def _without_hits(result: AnalysisResult) -> AnalysisResult:
    return result.changed(
        warnings=caveats.with_no_sharing(result.warnings),
        summary=result["summary"] | dict.fromkeys(("ceiling_hits", "ceiling_hit_ratio", "cheapest")),
        over_time=result.over_time | {"unbounded": None, "windows": []},
        curves=list(map(without_hits, result["curves"])),
        **{table: [] for table in ("winners", "winner_changes", "groups", "lru_curve")},
    )
