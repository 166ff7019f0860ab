"""What the report of `mrc plan` says."""

import shlex
from collections.abc import Mapping
from typing import Any

from mrc.planning.result import PlannedFleet, PlanResult
from mrc.planning.targets import Percentile
from mrc.report import plan_day
from mrc.report.analysis import describe_node, describe_subject
from mrc.report.fleets import fleet_of, replica_of, storage_of
from mrc.report.page import Column, Note, Page, PageTable, Section, labelled, listed, percent
from mrc.report.plan_answers import answers, chosen_fleet
from mrc.report.prices import bill_tables, price_table
from mrc.results import Row

_LATENCY: list[Column] = [("TTFT p99", "ttft_p99_s"), ("TPOT p99", "tpot_p99_s")]
_FIGURES: list[Column] = ["hit_ratio", *_LATENCY, "usd_per_mtok", "usd_per_month", ("Meets", "meets_target")]
_FLEET: list[Column] = ["storage", ("Nodes", "replicas"), *_FIGURES]


def describe(result: PlanResult) -> Page:
    fleet = chosen_fleet(result)
    command = shlex.join(["mrc", "simulate", "TRACE", *fleet["simulate_args"]])
    reproduce, node = Note("To see this fleet in detail", commands=[command]), describe_node(result.assumptions)
    bills = [price_table(fleet["prices"], fleet["tokens"], fleet["usd_per_month"])]
    bills += bill_tables(result["by_tenant"], result["by_class"])
    checks = (table(result) for table in (_stress, _frontier, _next_tib, _prices, _other_gpus))
    return Page(
        title="Capacity plan",
        subject=describe_subject(result.trace, result.rules),
        answers=answers(result),
        tables=[_comparison(result), _limits(result), *bills, plan_day.table(result.autoscaling), *checks],
        basis=f"Times and costs are modelled, with whole nodes paid for, busy or idle: {node}.",
        headlines=_headlines(result),
        sections=[Section("Settings to paste", [settings_note(result["settings"][0]), reproduce])],
    )


def _headlines(result: PlanResult) -> list[tuple[str, str]]:
    columns: list[Column] = [("Per month", "usd_per_month"), ("Per million tokens", "usd_per_mtok"), *_LATENCY]
    found = labelled(chosen_fleet(result), columns)
    if (comparison := result.comparison) and comparison["usd_per_month"] > 0:
        other = "your fleet" if comparison["against"] == "baseline" else "HBM only"
        found.append((f"Saving on {other}", percent(comparison["share"])))
    return found


def settings_note(row: Row) -> Note:
    lacks = [f"It does not offer {listed(row['lacks'])}."] if row["lacks"] else []
    lines, last = [], "1" if set(row["servers"]) == {"1"} else None
    for command, servers in zip(row["commands"], row["servers"], strict=True):
        lines += [f"# On server{'s' * (not servers.isdecimal())} {servers}"] * (servers != last) + [command]
        last = servers
    return Note(row["engine"], [*lacks, *row["notes"]], lines)


def _scalars(row: Mapping[str, Any]) -> Row:
    """What a CSV file can hold."""
    return {field: value for field, value in row.items() if not isinstance(value, list | dict)}


def _flat(fleet: PlannedFleet) -> Row:
    replicas = f"{fleet['nodes']}" + f" + {fleet['prefill_nodes']}" * bool(fleet["prefill_nodes"])
    replicas += f" of {replica_of(fleet)}"
    words = {"storage": storage_of(fleet), "replicas": replicas, "simulate_args": shlex.join(fleet["simulate_args"])}
    return _scalars(fleet) | words


def _comparison(result: PlanResult) -> PageTable:
    names = {"recommended": "Recommended", "best": "Cheapest" if result.meets_target else "Nearest"}
    names |= {"hbm_recommended": "No offload, with margin", "hbm_kv_router": "No offload"}
    names |= {"baseline": "Current" if result.search["has_current"] else "Baseline"}
    rows = [{"fleet": label} | _flat(result[name]) for name, label in names.items() if result[name]]
    return PageTable.of("The plan and its rivals", rows, ["fleet", "router", *_FLEET], text_columns=4)


def _limits(result: PlanResult) -> PageTable:
    """Those of the whole fleet are in its own row."""
    rows = [
        row | {"target": str(Percentile(row["measure"], row["percent"], row["class_name"]))} for row in result["limits"]
    ]
    is_shown = any(row["class_name"] != "*" or row["percent"] != 99 for row in rows)
    return PageTable.of("Targets", rows * is_shown, ["target", ("Limit", "limit_s"), ("This fleet", "value_s")])


def _frontier(result: PlanResult) -> PageTable:
    rows = list(map(_flat, result["frontier"]))
    return PageTable.of("The frontier of cost against p99 TTFT", rows, _FLEET, text_columns=2)


def _next_tib(result: PlanResult) -> PageTable:
    columns: list[Column] = ["tier", ("More hits", "hit_ratio_gain"), ("GPU time saved a month", "worth_usd_per_month")]
    columns += [("Break-even $/GB-month", "break_even_usd_per_gb_month"), ("Price", "usd_per_gb_month")]
    return PageTable.of("What the next TiB is worth to the cheapest fleet", result["next_tib"], columns)


def _stress(result: PlanResult) -> PageTable:
    return PageTable.of(
        "Under growth and faults", result["stress"], ["case", "nodes", ("Prefill", "prefill_nodes"), *_FIGURES]
    )


def _prices(result: PlanResult) -> PageTable:
    rows = [
        _scalars(row) | {"then": fleet_of(row["best_then"]) if row["regret"] else "the same"}
        for row in result["prices"]
    ]
    columns: list[Column] = ["case", ("The cheapest then", "then"), ("The cheapest now, $/Mtok", "usd_per_mtok")]
    return PageTable.of("At other prices", rows, [*columns, ("Dearer by", "regret", percent)], text_columns=2)


def _other_gpus(result: PlanResult) -> PageTable:
    rows = [_scalars(row) | {"storage": storage_of(row["plan"])} for row in result["other_gpus"]]
    return PageTable.of("On other GPUs", rows, ["gpu", "storage", "nodes", *_FIGURES], text_columns=2)
