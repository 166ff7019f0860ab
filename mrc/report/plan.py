"""What the report of `mrc plan` says."""

import shlex

from mrc.planning.result import PlannedFleet, PlanResult
from mrc.planning.targets import Percentile
from mrc.report import plan_day, plan_headlines
from mrc.report.analysis import describe_node, describe_subject
from mrc.report.fleets import fleet_of, replica_of, storage_of
from mrc.report.formats import percent, points
from mrc.report.page import Note, Page, Section, listed
from mrc.report.plan_answers import answers, chosen_fleet
from mrc.report.prices import bill_tables, price_table
from mrc.report.tables import Column, PageTable
from mrc.results import Row

_LATENCY: list[Column] = [("TTFT p99", "ttft_p99_s"), ("TPOT p99", "tpot_p99_s")]
_FIGURES: list[Column] = ["hit_ratio", *_LATENCY, "usd_per_mtok", "usd_per_month", ("Meets", "meets_target")]
_FLEET: list[Column] = ["storage", ("Nodes", "replicas"), *_FIGURES]


def describe(result: PlanResult) -> Page:
    fleet, node = chosen_fleet(result), describe_node(result.assumptions)
    sections = [_to_paste("Settings to paste", result["settings"][0], fleet)]
    if plugin := result["plugin"]:
        sections.append(_to_paste("Settings to paste with the plug-in", plugin["settings"], plugin["fleet"]))
    bills = [price_table(fleet["prices"], fleet["tokens"], fleet["usd_per_month"])]
    bills += bill_tables(result["by_tenant"], result["by_class"])
    checks = (table(result) for table in (_stress, _frontier, _next_tib, _prices, _other_gpus))
    return Page(
        title="Capacity plan",
        subject=describe_subject(result.trace, result.rules),
        answers=answers(result),
        tables=[_comparison(result), _limits(result), *bills, plan_day.table(result.autoscaling), *checks],
        basis=f"Times and costs are modelled: {node}. Provisioned cost pays for whole nodes, busy or idle.",
        headlines=plan_headlines.headlines(result),
        lead=plan_headlines.lead(result),
        sections=sections,
    )


def _to_paste(title: str, settings: Row, fleet: PlannedFleet) -> Section:
    command = shlex.join(["mrc", "simulate", "TRACE", *fleet["simulate_args"]])
    return Section(title, [settings_note(settings), Note("To see this fleet in detail", commands=[command])])


def settings_note(row: Row) -> Note:
    lacks = [f"It does not offer {listed(row['lacks'])}."] if row["lacks"] else []
    lines, last = [], "1" if set(row["servers"]) == {"1"} else None
    for command, servers in zip(row["commands"], row["servers"], strict=True):
        lines += [f"# On server{'s' * (not servers.isdecimal())} {servers}"] * (servers != last) + [command]
        last = servers
    return Note(row["engine"], [*lacks, *row["notes"]], lines)


def _flat(fleet: PlannedFleet) -> Row:
    replicas = f"{fleet['nodes']}" + f" + {fleet['prefill_nodes']}" * bool(fleet["prefill_nodes"])
    replicas += f" of {replica_of(fleet)}"
    return {**fleet, "storage": storage_of(fleet), "replicas": replicas}


def _comparison(result: PlanResult) -> PageTable:
    names = {"recommended": "Recommended", "best": "Cheapest" if result.meets_target else "Nearest"}
    names |= {"hbm_recommended": "No offload with margin", "hbm_kv_router": "No offload"}
    names |= {"baseline": "Current" if result.search["has_current"] else "Baseline"}
    by_fleet: dict[tuple[object, ...], list[str]] = {}
    for name in filter(result.__getitem__, names):
        by_fleet.setdefault((fleet_of(result[name]), result[name]["usd"], result[name]["ttft_p99_s"]), []).append(name)
    rows = [{"fleet": "; ".join(map(names.__getitem__, same))} | _flat(result[same[0]]) for same in by_fleet.values()]
    rows += [{"fleet": "With the plug-in"} | _flat(result.plugin["fleet"])] if result.plugin else []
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
    columns: list[Column] = [
        "tier",
        ("More hits", "hit_ratio_gain", points),
        ("GPU time saved, $/month", "worth_usd_per_month"),
    ]
    columns += [(f"{part.capitalize()}, $/month", f"{part}_usd_per_month") for part in ("rent", "wear", "net")]
    columns += [("Break-even $/GB-month", "break_even_usd_per_gb_month"), ("Price, $/GB-month", "usd_per_gb_month")]
    note = (
        "For one more TiB in a node or a pool. Net is the GPU time saved, less rent and wear. That time is "
        "elastic: it lowers the provisioned cost only once a node can go. Break-even counts the wear."
    )
    return PageTable.of("What the next TiB is worth to the cheapest fleet", result["next_tib"], columns, note=note)


def _stress(result: PlanResult) -> PageTable:
    return PageTable.of(
        "Under growth and faults", result["stress"], ["case", "nodes", ("Prefill", "prefill_nodes"), *_FIGURES]
    )


def _prices(result: PlanResult) -> PageTable:
    rows = [row | {"then": fleet_of(row["best_then"]) if row["regret"] else "the same"} for row in result["prices"]]
    columns: list[Column] = ["case", ("The cheapest then", "then"), ("The cheapest now, $/Mtok", "usd_per_mtok")]
    return PageTable.of("At other prices", rows, [*columns, ("Dearer by", "regret", percent)], text_columns=2)


def _other_gpus(result: PlanResult) -> PageTable:
    rows = [row | {"storage": storage_of(row["plan"])} for row in result["other_gpus"]]
    return PageTable.of(
        "The cheapest fleet on other GPUs", rows, ["gpu", "storage", "nodes", *_FIGURES], text_columns=2
    )
