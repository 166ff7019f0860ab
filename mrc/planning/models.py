"""A fleet for each model of a log, and their total."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from mrc.catalog import Catalog
from mrc.errors import MrcError
from mrc.fleet.models import NO_MODEL, MixedLog, logged_models, matching, served_as_one, some_of
from mrc.fleet.setup import FleetSetup, check_classes
from mrc.ingest.footprint import load_if_it_fits
from mrc.ingest.loading import reshape
from mrc.options.commands import PlanOptions
from mrc.options.serving import DEFAULT_MODEL, FleetOptions
from mrc.planning.plan import plan_fleet
from mrc.planning.planner import Planner
from mrc.planning.preparation import set_up
from mrc.planning.result import PlannedFleet, PlanReport, PlanResult
from mrc.pricing.bill import per_month
from mrc.progress import task
from mrc.results import Row, Table, ratio
from mrc.trace import PrefixTrace, Trace
from mrc.warnings import ResultWarning

#: So many of the costliest fleets have their plans shown, and their warnings repeated.
FLEETS_SHOWN = 8
#: Each takes a search. Beyond these, the rarest names that the catalog lacks share one.
_MOST_FLEETS = 50
#: Of the requests.
_RARE_SHARE = 0.01
_RESHAPING = ("concurrency", "isolate", "public_prefix")


class ModelRow(TypedDict):
    name: str
    logged_models: list[str]
    #: What they are served as.
    model: str
    #: Those that are scored.
    requests: int
    meets_target: bool
    #: Why there is no plan.
    error: str | None
    plan: Row | None


class FleetsTotal(TypedDict):
    gpus: int
    usd_per_month: float
    usd_per_mtok: float | None


class Total(TypedDict):
    fleets: int
    requests: int
    #: Of the models without a plan, which the sums lack.
    unplanned_requests: int
    best: FleetsTotal
    recommended: FleetsTotal | None


class ModelsResult(PlanResult):
    """The other fields are those of the costliest plan, but `meets_target`, `binds` and `warnings` are for all."""

    models: Table[ModelRow]
    total: Total

    @property
    def plans(self) -> dict[str, PlanResult]:
        """By name, the costliest first."""
        return {row["name"]: PlanResult.from_dict(row["plan"]) for row in self["models"] if row["plan"]}


class ModelsReport(ModelsResult, PlanReport):
    pass


class Planned(NamedTuple):
    result: PlanResult
    planner: Planner


@dataclass
class _Fleet:
    names: list[str]
    #: As --model takes it. None for the default.
    model: str | None

    @property
    def name(self) -> str:
        return self.names[0] + (f" and {len(self.names) - 1:,} more" if self.names[1:] else "")


def plan_models(options: PlanOptions) -> tuple[PlanResult, list[Planned]]:
    """The result, which is a `ModelsResult` if there are several fleets, and each plan in the order of its `models`."""
    # Options that make no sense are refused before a long read.
    setup = set_up(options).setup
    mapped = [_serve_flag(text, setup.catalog) for text in options.serve]
    trace = load_if_it_fits(options.trace, setup.read.changed(**dict.fromkeys(_RESHAPING)))
    logged = list(logged_models(trace))
    names = matching(options.only_model, logged, "--only-model") if options.only_model else logged
    is_split = bool(mapped or options.only_model) or len(set(names) - {NO_MODEL}) > 1
    fleets = _fleets(names, logged, mapped, setup) if is_split else [_Fleet(names, setup.system.model)]
    options = options.changed(serve=None, only_model=None)
    if not isinstance(trace, PrefixTrace) or fleets[0].names == logged:
        result, planner = plan_fleet(_as_model(options, fleets[0], setup).changed(trace=trace))
        result = result.changed(warnings=[*result.warnings, *_hints(fleets[0], setup, is_mapped=bool(mapped))])
        return result, [Planned(result, planner)]
    if setup.system.kv_tokens and len({fleet.model or DEFAULT_MODEL for fleet in fleets}) > 1:
        raise MrcError("kv_tokens holds for one model, and the log has several. Leave it out, or give --only-model.")
    check_classes(setup.system, trace)
    log = MixedLog(reshape(trace, setup.read), setup.rules)
    if len(fleets) > 1:
        return _plan_each(fleets, log, options, setup)
    result, planner = _plan_part(fleets[0], log, options, setup)
    result = result.changed(warnings=[*result.warnings, *_unknown_models(fleets)])
    return result, [Planned(result, planner)]


def _serve_flag(text: str, catalog: Catalog) -> tuple[str, str]:
    pattern, _, model = (part.strip() for part in text.partition("="))
    if not (pattern and model):
        raise MrcError(f"--serve {text!r} is not of the form LOGGED=MODEL, such as 'claude-*=deepseek-v3'.")
    catalog.model(model)
    return pattern, model


def _fleets(names: list[str], logged: list[str], mapped: list[tuple[str, str]], setup: FleetSetup) -> list[_Fleet]:
    """A name is served as the first --serve for it says, else as --model, else as the catalog's of that name."""
    catalog, served = setup.catalog, dict[str, str]()
    for pattern, model in mapped:
        served = dict.fromkeys(matching([pattern], logged, "--serve"), model) | served
    by_model: dict[str, _Fleet] = {}
    unknown = []
    for name in names:
        listed = catalog.listed_model(name)
        if chosen := served.get(name) or setup.system.model or (listed and listed.name):
            by_model.setdefault(catalog.model(chosen).name, _Fleet([], chosen)).names.append(name)
        else:
            unknown.append(name)
    apart = max(0, _MOST_FLEETS - len(by_model) - 1)
    groups = [*([name] for name in unknown[:apart]), unknown[apart:]]
    return [*by_model.values(), *(_Fleet(group, None) for group in groups if group)]


def _as_model(options: PlanOptions, fleet: _Fleet, setup: FleetSetup) -> PlanOptions:
    return options if fleet.model == setup.system.model else options.changed(model=fleet.model)


def _hints(fleet: _Fleet, setup: FleetSetup, *, is_mapped: bool) -> list[ResultWarning]:
    """For one fleet that serves the whole log."""
    if is_mapped:
        return []
    if setup.system.model:
        return served_as_one(fleet.names, setup.system.model, "Name no model, or give --serve, for a fleet each.")
    listed = next(filter(None, map(setup.catalog.listed_model, fleet.names)), None)
    if listed is None or listed.name == (fleet.model or DEFAULT_MODEL):
        return []
    text = f"The log names {listed.name}, and this plan is for {DEFAULT_MODEL}. Give --model {listed.name}."
    return [ResultWarning("logged-model-not-used", text)]


def _plan_part(fleet: _Fleet, log: MixedLog, options: PlanOptions, setup: FleetSetup) -> Planned:
    trace, changes = log.only(fleet.names)
    changes |= dict.fromkeys(_RESHAPING)
    # What `simulate` needs to cut the same requests from the whole input.
    whole = {keyword: options.given[keyword] for keyword in changes if keyword in options.given}
    flags = [*FleetOptions(**whole).to_arguments(), *(word for name in fleet.names for word in ("--only-model", name))]
    if log.scored_duration_s and not setup.system.scheduler.clients and _is_one_instant(trace, changes["warmup"] or 0):
        # They have no rate, and so are planned as sent together.
        changes["clients"] = log.scored_requests(fleet.names)
    result, planner = plan_fleet(_as_model(options, fleet, setup).changed(trace=trace, **changes))
    fields = {name: value for name, value in result.to_dict().items() if not name.startswith("warning")}
    return Planned(result.changed(**_for_whole_input(fields, flags)), planner)


def _is_one_instant(trace: Trace, first_scored: int) -> bool:
    time_us = np.rint(trace.numbers("time_s", np.float64) * 1e6)
    return bool(time_us[first_scored] == time_us[-1])


def _for_whole_input(value: Any, flags: list[str], key: str = "") -> Any:
    """With `flags` in every `simulate_args`, in place of the warm-up that counted one fleet's requests."""
    if isinstance(value, dict):
        return {name: _for_whole_input(item, flags, str(name)) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    if not key.endswith("simulate_args"):
        return [_for_whole_input(item, flags) for item in value]
    at = value.index("--warmup") if "--warmup" in value else len(value)
    return [*value[:at], *value[at + 2 :], *flags]


def _plan_each(
    fleets: list[_Fleet], log: MixedLog, options: PlanOptions, setup: FleetSetup
) -> tuple[ModelsResult, list[Planned]]:
    found: list[tuple[ModelRow, Planned | None]] = []
    with task("Planning models", len(fleets)) as advance:
        for fleet in fleets:
            planned, error, requests = None, None, log.scored_requests(fleet.names)
            try:
                planned = _plan_part(fleet, log, options, setup)
            except MrcError as refusal:
                error = str(refusal)
            row = ModelRow(
                name=fleet.name,
                logged_models=fleet.names,
                model=setup.catalog.model(fleet.model or DEFAULT_MODEL).name,
                requests=requests,
                meets_target=planned.result.meets_target if planned else not requests,
                error=error,
                plan=planned.result.to_dict() if planned else None,
            )
            found.append((row, planned))
            advance(len(found))
    found.sort(key=lambda pair: (-_monthly_usd(pair[0]), -pair[0]["requests"]))
    rows, plans = [row for row, _ in found], [planned for _, planned in found if planned]
    if not plans:
        raise MrcError(rows[0]["error"])
    missed = (row for row in rows if row["plan"] and row["plan"]["binds"])
    binds = next((_binds_of(row) for row in missed), None)
    warnings = [*_fleet_warnings(rows, options), *_unknown_models(fleets), *_plan_warnings(found)]
    total = _total(rows, 0 if setup.system.scheduler.clients else log.scored_duration_s)
    for_all = {"meets_target": all(row["meets_target"] for row in rows), "binds": binds, "warnings": warnings}
    return ModelsResult.of(plans[0].result, **for_all, models=rows, total=total), plans


def _headline_of(plan: Mapping[str, Any]) -> PlannedFleet:
    fleet: PlannedFleet = plan["recommended"] or plan["best"]
    return fleet


def _monthly_usd(row: ModelRow) -> float:
    """To the cent, so that equal fleets tie."""
    return round(_headline_of(row["plan"])["usd_per_month"] or 0, 2) if row["plan"] else -1


def _binds_of(row: ModelRow) -> Row:
    binds: Row = (row["plan"] or {})["binds"]
    return binds | {"message": f"{row['name']}: {binds['message']}"}


def _total(rows: list[ModelRow], duration_s: float) -> Total:
    plans = [row["plan"] for row in rows if row["plan"]]
    recommended = [fleet for plan in plans if (fleet := plan["recommended"])]
    return Total(
        fleets=len(plans),
        requests=sum(row["requests"] for row in rows),
        unplanned_requests=sum(row["requests"] for row in rows if not row["plan"]),
        best=_sum([plan["best"] for plan in plans], duration_s),
        recommended=_sum(recommended, duration_s) if len(recommended) == len(plans) else None,
    )


def _sum(fleets: Sequence[PlannedFleet], duration_s: float) -> FleetsTotal:
    """A fleet is paid for the log's whole `duration_s`, even if its own requests take only a part of that."""
    usd_per_month = mtok_per_month = 0.0
    for fleet in fleets:
        usd_per_month += (monthly_usd := fleet["usd_per_month"] or 0)
        busy_usd = min(monthly_usd, per_month(fleet["usd"], duration_s) or monthly_usd)
        mtok_per_month += ratio(busy_usd, fleet["usd_per_mtok"]) or 0
    gpus = sum(fleet["total_gpus"] for fleet in fleets)
    return FleetsTotal(gpus=gpus, usd_per_month=usd_per_month, usd_per_mtok=ratio(usd_per_month, mtok_per_month))


def _fleet_warnings(rows: list[ModelRow], options: PlanOptions) -> Iterator[ResultWarning]:
    text = (
        "The log has several models, and each gets a fleet. In JSON and Python, `best` and the other fields of a plan "
        f"are those of the costliest, {rows[0]['name']}; `models` has every plan, and `total` their sum."
    )
    yield ResultWarning("fleet-for-each-model", text)
    unplanned = [row for row in rows if row["error"]]
    for row in unplanned[:FLEETS_SHOWN]:
        yield ResultWarning("model-not-planned", f"{row['name']} has no fleet, so the total lacks it: {row['error']}")
    least = _RARE_SHARE * sum(row["requests"] for row in rows)
    if rare := [row["name"] for row in rows if row["plan"] and row["requests"] < least]:
        text = f"Whole nodes are paid for models with under {_RARE_SHARE:.0%} of the requests each: {some_of(rare)}."
        yield ResultWarning("rare-models", f"{text} --serve can put them on another model's fleet.")
    if options.current is not None or options.clients:
        flags = " and ".join(flag for flag in ("--current", "--clients") if flag[2:] in options.given)
        yield ResultWarning("given-for-each-model", f"Each model's fleet is planned with the whole of {flags}.")


def _unknown_models(fleets: list[_Fleet]) -> Iterator[ResultWarning]:
    if not (unknown := [fleet for fleet in fleets if fleet.model is None]):
        return
    names = [name for fleet in unknown for name in fleet.names]
    text = f"These are no models of the catalog, and are planned as {DEFAULT_MODEL}: {some_of(names)}."
    text += f" {NO_MODEL} stands for the requests that name none." * (NO_MODEL in names)
    text += f" The {len(unknown[-1].names):,} rarest share a fleet." * (len(unknown[-1].names) > 1)
    yield ResultWarning("unknown-models", f"{text} Say what serves them with --serve LOGGED=MODEL.")


def _plan_warnings(found: list[tuple[ModelRow, Planned | None]]) -> Iterator[ResultWarning]:
    """Each once, with the fleets that it is about unless it is about all."""
    about: dict[ResultWarning, list[str]] = {}
    plans = {row["name"]: planned.result for row, planned in found if planned}
    for place, (name, result) in enumerate(plans.items()):
        for warning in dict.fromkeys(result.warnings):
            if place < FLEETS_SHOWN or warning in about:
                about.setdefault(warning, []).append(name)
    for warning, names in about.items():
        yield warning if len(names) == len(plans) else ResultWarning(warning.code, f"{some_of(names)}: {warning}")
