"""What the report of `mrc plan` says."""

import shlex
from dataclasses import replace

from mrc.files import PathLike
from mrc.report.analysis import describe_node, describe_subject
from mrc.report.diagnosis import findings_section
from mrc.report.page import Column, Note, Page, Row, Section, Table, count, listed, percent, usd
from mrc.report.simulation import link_table, tier_table
from mrc.results import Result
from mrc.units import format_duration, format_number

_USUAL = {"policy": "lru", "write": "write-through"}


def describe(result: Result) -> Page:
    tables = [
        _comparison(result),
        _frontier(result),
        _next_tib(result),
        _stress(result),
        _prices(result),
        _other_gpus(result),
    ]
    reproduce = Note(
        "To see this fleet in detail",
        commands=[shlex.join(["mrc", "simulate", "TRACE", *result["best"]["simulate_args"]])],
    )
    return Page(
        title="Capacity plan",
        subject=describe_subject(result["trace"], result["rules"]),
        answers=[text for say in (_recommendation, _saving, _confidence, _opportunity) for text in say(result)],
        tables=[table for table in tables if table.cells],
        basis=(
            "Times and costs are modelled, with whole nodes paid for, busy or idle: "
            f"{describe_node(result['assumptions'])}."
        ),
        warnings=result["warnings"],
        headlines=_headlines(result),
        sections=[Section("Settings to paste", [*map(_settings, result["settings"]), reproduce])],
    )


def write_html(result: Result, output: PathLike, command: str) -> None:
    from mrc.report.html import write_result
    from mrc.report.plan_figures import draw_all

    page, simulation = describe(result), Result(**result["simulation"])
    tables = [*page.tables, *(table for table in (tier_table(simulation), link_table(simulation)) if table.cells)]
    sections = [findings_section("Why the baseline misses", result["findings"]), *page.sections]
    write_result(result, replace(page, tables=tables, sections=sections), draw_all(result), output, command)


def storage_of(fleet: Row) -> str:
    def named(tier: Row) -> str:
        unusual = [tier[field] for field, usual in _USUAL.items() if tier[field] not in (None, usual)]
        unusual += [f"TTL {format_duration(tier['ttl_s'])}"] if tier["ttl_s"] else []
        each = " each" if tier["instances"] > 1 else ""
        return f"{tier['size']} of {tier['name']}{each}" + (f" ({', '.join(unusual)})" if unusual else "")

    return listed([named(tier) for tier in fleet["tiers"] if tier["name"] != "hbm"] or ["HBM only"])


def fleet_of(fleet: Row) -> str:
    nodes = fleet["nodes"]
    routed = f", {fleet['router']} routing" if nodes > 1 else ""
    return f"{nodes:,} node{'s' * (nodes > 1)} of {fleet['gpus']} x {fleet['gpu']}, {storage_of(fleet)}{routed}"


def _recommendation(result: Result) -> list[str]:
    best, target = result["best"], result["target"]
    figures = (
        f"{usd(best['usd_per_mtok'])} per million tokens, with the first token in "
        f"{format_duration(best['ttft_p99_s'])} at p99"
    )
    if not result["meets_target"]:
        goal = (
            "keeps up within its limits"
            if target["ttft_p99_s"] is None
            else f"meets a p99 of {format_duration(target['ttft_p99_s'])}"
        )
        return [f"No fleet {goal}. The nearest is {fleet_of(best)}: {figures}.", result["binds"]["message"]]
    found = [f"Run {fleet_of(best)}: {figures}."]
    if all(tier["name"] == "hbm" for tier in best["tiers"]):
        found.append("Buy no cache: no tier behind HBM lets a node go for less than it costs.")
    if target["is_knee"]:
        found.append(
            "No target was given, so this is the knee of the frontier: beyond it, 1% more money buys less "
            "than 1% of p99."
        )
    if best["busiest_hour_ttft_p99_s"] is not None:
        found.append(f"In the busiest hour, p99 is {format_duration(best['busiest_hour_ttft_p99_s'])}.")
    return found


def _saving(result: Result) -> list[str]:
    if not (saving := result["saving"]):
        return []
    monthly, baseline = saving["usd_per_month"], fleet_of(result["baseline"])
    if abs(saving["share"]) < 1e-9:
        text = f"That costs the same as the baseline of {baseline}."
    else:
        change = f"saves {usd(monthly)} a month" if monthly > 0 else f"costs {usd(-monthly)} a month more"
        parts = [
            f"{usd(amount)} from {part}"
            for part in ("routing", "hardware", "policy")
            if abs(amount := saving[f"{part}_usd_per_month"]) >= 0.5
        ]
        split = f": {listed(parts)}" if monthly > 0 and parts else ""
        text = f"That {change} ({percent(abs(saving['share']))}) against {baseline}{split}."
    if saving["share_over_hbm_kv_router"] is not None and saving["share_over_hbm_kv_router"] > 0:
        text += (
            " Against the cheapest HBM-only fleet with a KV router it saves "
            f"{percent(saving['share_over_hbm_kv_router'])}."
        )
    if result["hbm_kv_router"] is None:
        text += " No HBM-only fleet with a KV router was found that meets the target."
    if saving["purchase_usd"]:
        months = saving["payback_months"]
        text += f" The purchase of {usd(saving['purchase_usd'])} " + (
            "never pays back." if months is None else f"pays back in {format_number(months)} months."
        )
    return [text]


def _confidence(result: Result) -> list[str]:
    if not (drawn := result["resampled"]):
        return []
    p99_s, cost = drawn["ttft_p99_s"], drawn["usd_per_mtok"]
    text = (
        f"Over {drawn['samples']} resamplings of the conversations, p99 ranges from {format_duration(p99_s['low'])} to "
        f"{format_duration(p99_s['high'])} and the cost from {usd(cost['low'])} to {usd(cost['high'])}"
    )
    return [text + ("." if result["target"]["is_knee"] else f"; {drawn['meeting_target']} of them meet the target.")]


def _opportunity(result: Result) -> list[str]:
    found, best = [], result["best"]
    if (chance := result["opportunity"]) and chance["meets_target"] and chance["hit_ratio"] > best["hit_ratio"] + 0.005:
        gain = (
            f"save {usd(chance['saving_usd_per_month'])} a month more"
            if chance["nodes"] < best["nodes"]
            else "free no node"
        )
        found.append(
            f"Not in the plan, since no engine ships it: the {chance['policy']} policy would hit "
            f"{percent(chance['hit_ratio'])} in place of {percent(best['hit_ratio'])}, and {gain}."
        )
    if cheaper := [row for row in result["other_gpus"] if row["usd_per_mtok"] < best["usd_per_mtok"]]:
        other = min(cheaper, key=lambda row: row["usd_per_mtok"])
        found.append(
            f"At catalog prices, {other['gpu']} would cost {usd(other['usd_per_mtok'])}. Give --gpu all to "
            "let the plan choose."
        )
    return found


def _headlines(result: Result) -> list[tuple[str, str]]:
    figures: list[Column] = [("Per million tokens", "usd_per_mtok", usd), ("Per month", "usd_per_month", usd)]
    figures.append(("First token, p99", "ttft_p99_s", format_duration))
    found = [
        (f"{label}\nbaseline: {show(result['baseline'][field])}", show(result["best"][field]))
        for label, field, show in figures
    ]
    return found + ([("Saving on the baseline", percent(result["saving"]["share"]))] if result["saving"] else [])


def _settings(row: Row) -> Note:
    return Note(row["engine"], [f"It does not offer {listed(row['lacks'])}."] if row["lacks"] else [], row["commands"])


def _yes(flag: bool) -> str:
    return "yes" if flag else "no"


_FLEET_COLUMNS: list[Column] = [
    ("Nodes", "nodes", count),
    ("Hit ratio", "hit_ratio", percent),
    ("p99", "ttft_p99_s", format_duration),
    ("$/Mtok", "usd_per_mtok", usd),
    ("$/month", "usd_per_month", usd),
    ("Meets", "meets_target", _yes),
]


def _flat(fleet: Row) -> Row:
    plain = {field: value for field, value in fleet.items() if not isinstance(value, list | dict)}
    return plain | {"storage": storage_of(fleet), "simulate_args": shlex.join(fleet["simulate_args"])}


def _comparison(result: Result) -> Table:
    names = {"best": "Plan", "baseline": "Baseline", "hbm_kv_router": "KV router alone"}
    rows = [{"fleet": label} | _flat(result[name]) for name, label in names.items() if result[name]]
    columns: list[Column] = [
        ("Fleet", "fleet", str),
        ("Storage", "storage", str),
        ("Router", "router", str),
        *_FLEET_COLUMNS,
    ]
    return Table.of("The plan and its rivals", rows, columns, text_columns=3)


def _frontier(result: Result) -> Table:
    columns: list[Column] = [("Storage", "storage", str), ("GPU", "gpu", str), *_FLEET_COLUMNS]
    return Table.of("The frontier of cost against p99", list(map(_flat, result["frontier"])), columns, text_columns=2)


def _next_tib(result: Result) -> Table:
    columns: list[Column] = [
        ("Tier", "tier", str),
        ("More hits", "hit_ratio_gain", percent),
        ("GPU time saved a month", "worth_usd_per_month", usd),
        ("Break-even $/GB-month", "break_even_usd_per_gb_month", usd),
        ("Price", "usd_per_gb_month", usd),
    ]
    return Table.of("What the next TiB is worth", result["next_tib"], columns)


def _stress(result: Result) -> Table:
    return Table.of("Under growth and faults", result["stress"], [("Case", "case", str), *_FLEET_COLUMNS])


def _prices(result: Result) -> Table:
    rows = [
        {field: value for field, value in row.items() if field != "best_then"}
        | {"then": fleet_of(row["best_then"]) if row["regret"] else "the same"}
        for row in result["prices"]
    ]
    columns: list[Column] = [
        ("Case", "case", str),
        ("Best plan then", "then", str),
        ("This plan, $/Mtok", "usd_per_mtok", usd),
    ]
    return Table.of("At other prices", rows, [*columns, ("Above the best", "regret", percent)], text_columns=2)


def _other_gpus(result: Result) -> Table:
    rows = [
        {field: value for field, value in row.items() if field != "plan"} | {"storage": storage_of(row["plan"])}
        for row in result["other_gpus"]
    ]
    return Table.of(
        "On other GPUs", rows, [("GPU", "gpu", str), ("Storage", "storage", str), *_FLEET_COLUMNS], text_columns=2
    )
