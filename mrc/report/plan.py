"""What the report of `mrc plan` says."""

import shlex
from collections.abc import Mapping
from typing import Any

from mrc.planning.result import FleetRow, PlannedFleet, PlanResult
from mrc.report.analysis import describe_node, describe_subject
from mrc.report.page import UNKNOWN, Column, Note, Page, PageTable, Section, counted, labelled, listed, percent, usd
from mrc.results import Row
from mrc.units import format_duration, format_number

_USUAL = {"policy": "lru", "write": "write-through"}
_FLEET: list[Column] = ["nodes", "hit_ratio", ("p99", "ttft_p99_s"), "usd_per_mtok", "usd_per_month"]
_FLEET += [("Meets", "meets_target")]


def describe(result: PlanResult) -> Page:
    command = shlex.join(["mrc", "simulate", "TRACE", *result.best["simulate_args"]])
    reproduce, node = Note("To see this fleet in detail", commands=[command]), describe_node(result.assumptions)
    return Page(
        title="Capacity plan",
        subject=describe_subject(result.trace, result.rules),
        answers=[
            text for say in (_recommendation, _saving, _confidence, _opportunity, _accuracy) for text in say(result)
        ],
        tables=[table(result) for table in (_comparison, _frontier, _next_tib, _stress, _prices, _other_gpus)],
        basis=f"Times and costs are modelled, with whole nodes paid for, busy or idle: {node}.",
        headlines=_headlines(result),
        sections=[
            Section(
                "Settings to paste",
                [*(_settings(row) for row in result["settings"] if row["engine"] != "Router"), reproduce],
            )
        ],
    )


def _storage_of(fleet: FleetRow) -> str:
    def named(tier: Mapping[str, Any]) -> str:
        unusual = [tier[field] for field, usual in _USUAL.items() if tier[field] not in (None, usual)]
        unusual += [f"TTL {format_duration(tier['ttl_s'])}"] if tier["ttl_s"] else []
        each = " each" if tier["instances"] > 1 else ""
        return f"{tier['size']} of {tier['name']}{each}" + (f" ({', '.join(unusual)})" if unusual else "")

    return listed([named(tier) for tier in fleet["tiers"] if tier["name"] != "hbm"] or ["HBM only"])


def _fleet_of(fleet: FleetRow) -> str:
    nodes = fleet["nodes"]
    routed = f", {fleet['router']} routing" if max(nodes, fleet["prefill_nodes"]) > 1 else ""
    prefill = f" and {fleet['prefill_nodes']:,} of {fleet['prefill_gpus']} to prefill" * bool(fleet["prefill_nodes"])
    return f"{counted(nodes, 'node')} of {fleet['gpus']} x {fleet['gpu']}{prefill}, {_storage_of(fleet)}{routed}"


def _recommendation(result: PlanResult) -> list[str]:
    best, target = result.best, result.target
    p99 = format_duration(best["ttft_p99_s"])
    figures = f"{usd(best['usd_per_mtok'])} per million tokens, with the first token in {p99} at p99"
    if not result.meets_target:
        target_s = target["ttft_p99_s"]
        goal = "keeps up within its limits" if target_s is None else f"meets a p99 of {format_duration(target_s)}"
        return [f"No fleet {goal}. The nearest is {_fleet_of(best)}: {figures}.", result["binds"]["message"]]
    found = [f"Run {_fleet_of(best)}: {figures}."]
    if all(tier["name"] == "hbm" for tier in best["tiers"]):
        found.append("Buy no cache: no tier behind HBM lets a node go for less than it costs.")
    if target["is_knee"]:
        found.append(
            "No target was given, so this is the knee of the frontier: beyond it, 1% more money buys less "
            "than 1% of p99."
        )
    if best["busiest_hour_ttft_p99_s"] is not None:
        found.append(f"In the busiest hour, p99 is {format_duration(best['busiest_hour_ttft_p99_s'])}.")
    if best["conversation_mean_s"] and result.rules["arrivals"] != "logged":
        took, before = (format_duration(fleet["conversation_mean_s"] or 0) for fleet in (best, result.baseline))
        found.append(f"Turns wait for replies, and a conversation takes {took} on average (baseline: {before}).")
    return found


def _accuracy(result: PlanResult) -> list[str]:
    return [result.expected_error["summary"]]


def _saving(result: PlanResult) -> list[str]:
    if not (saving := result["saving"]):
        return []
    monthly, baseline = saving["usd_per_month"], _fleet_of(result.baseline)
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
    if (share := saving["share_over_hbm_kv_router"] or 0) > 0:
        text += f" Against the cheapest HBM-only fleet with a KV router it saves {percent(share)}."
    if result.hbm_kv_router is None:
        text += " No HBM-only fleet with a KV router was found that meets the target."
    if saving["purchase_usd"]:
        months = saving["payback_months"]
        payback = "never pays back" if months is None else f"pays back in {format_number(months)} months"
        text += f" The purchase of {usd(saving['purchase_usd'])} {payback}."
    return [text]


def _confidence(result: PlanResult) -> list[str]:
    if not (drawn := result.resampled):
        return []
    p99_s, cost = drawn["ttft_p99_s"], drawn["usd_per_mtok"]
    text = (
        f"Over {drawn['samples']} resamplings of the conversations, p99 ranges from {format_duration(p99_s['low'])} to "
        f"{format_duration(p99_s['high'])} and the cost from {usd(cost['low'])} to {usd(cost['high'])}"
    )
    return [text + ("." if result.target["is_knee"] else f"; {drawn['meeting_target']} of them meet the target.")]


def _opportunity(result: PlanResult) -> list[str]:
    found, best = [], result["best"]
    if (chance := result["opportunity"]) and chance["meets_target"] and chance["hit_ratio"] > best["hit_ratio"] + 0.005:
        frees_a_node = chance["nodes"] < best["nodes"]
        gain = f"save {usd(chance['saving_usd_per_month'])} a month more" if frees_a_node else "free no node"
        found.append(
            f"Not in the plan, since no engine ships it: the {chance['policy']} policy would hit "
            f"{percent(chance['hit_ratio'])} in place of {percent(best['hit_ratio'])}, and {gain}."
        )
    if cheaper := [row for row in result["other_gpus"] if row["usd_per_mtok"] < best["usd_per_mtok"]]:
        other = min(cheaper, key=lambda row: row["usd_per_mtok"])
        price = usd(other["usd_per_mtok"])
        found.append(f"At catalog prices, {other['gpu']} would cost {price}. Give --gpu all to let the plan choose.")
    return found


def _headlines(result: PlanResult) -> list[tuple[str, str]]:
    columns = ("Per million tokens", "usd_per_mtok"), ("Per month", "usd_per_month"), ("First token, p99", "ttft_p99_s")
    baseline = dict(labelled(result.baseline, columns))
    best = labelled(result.best, columns)
    found = [(f"{label}\nbaseline: {baseline.get(label, UNKNOWN)}", value) for label, value in best]
    return found + ([("Saving on the baseline", percent(result.saving["share"]))] if result.saving else [])


def _settings(row: Row) -> Note:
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
    return _scalars(fleet) | {"storage": _storage_of(fleet), "simulate_args": shlex.join(fleet["simulate_args"])}


def _comparison(result: PlanResult) -> PageTable:
    names = {"best": "Plan", "baseline": "Baseline", "hbm_kv_router": "KV router alone"}
    rows = [{"fleet": label} | _flat(result[name]) for name, label in names.items() if result[name]]
    return PageTable.of("The plan and its rivals", rows, ["fleet", "storage", "router", *_FLEET], text_columns=3)


def _frontier(result: PlanResult) -> PageTable:
    rows = list(map(_flat, result["frontier"]))
    return PageTable.of("The frontier of cost against p99", rows, ["storage", "gpu", *_FLEET], text_columns=2)


def _next_tib(result: PlanResult) -> PageTable:
    columns: list[Column] = ["tier", ("More hits", "hit_ratio_gain"), ("GPU time saved a month", "worth_usd_per_month")]
    columns += [("Break-even $/GB-month", "break_even_usd_per_gb_month"), ("Price", "usd_per_gb_month")]
    return PageTable.of("What the next TiB is worth", result["next_tib"], columns)


def _stress(result: PlanResult) -> PageTable:
    return PageTable.of("Under growth and faults", result["stress"], ["case", *_FLEET])


def _prices(result: PlanResult) -> PageTable:
    rows = [
        _scalars(row) | {"then": _fleet_of(row["best_then"]) if row["regret"] else "the same"}
        for row in result["prices"]
    ]
    columns: list[Column] = ["case", ("Best plan then", "then"), ("This plan, $/Mtok", "usd_per_mtok")]
    return PageTable.of("At other prices", rows, [*columns, ("Above the best", "regret", percent)], text_columns=2)


def _other_gpus(result: PlanResult) -> PageTable:
    rows = [_scalars(row) | {"storage": _storage_of(row["plan"])} for row in result["other_gpus"]]
    return PageTable.of("On other GPUs", rows, ["gpu", "storage", *_FLEET], text_columns=2)
