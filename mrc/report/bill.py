"""What the report of `mrc bill` says."""

from collections.abc import Iterator
from statistics import median

from mrc.billing.findings import OF_PROMPTS
from mrc.billing.result import BillResult, SelfHosting
from mrc.diagnosis.result import REPORTED_GAP
from mrc.report.formats import percent, spoken, usd
from mrc.report.page import Headline, Note, Page, Section, counted
from mrc.report.tables import Column, PageTable
from mrc.results import Row
from mrc.units import format_duration, format_number

_GROUPS_SHOWN, _DAYS_SHOWN = 10, 31
#: A day stands out at this many times the median one, among so many days.
_JUMP, _LEAST_DAYS = 2, 3
#: By field of a bill: what it pays for.
PARTS = {
    "read_usd": "Cache reads",
    "short_write_usd": "Short writes",
    "long_write_usd": "Long writes",
    "plain_usd": "Plain input",
    "output_usd": "Output",
}
_COST: Column = ("Cost", "usd")
_READ: Column = ("Read", "hit_ratio")
_OF_GROUPS: list[Column] = ["requests", ("Input", "input_tokens", spoken), _READ, "usd_per_mtok", _COST]


def describe(result: BillResult) -> Page:
    return Page(
        title="Prompt-cache bill",
        subject=_subject(result.trace),
        answers=[
            *_lead(result),
            *_check(result),
            *_elsewhere(result),
            *_jump(result["by_day"]),
            *_fleet(result.self_host),
        ],
        tables=[_parts(result), *_scenario_tables(result), *_group_tables(result)],
        basis=_basis(result),
        headlines=_headlines(result),
        sections=[Section("Findings", list(map(_finding, result["findings"])), is_answer=True), _chosen(result)],
        leads_with_answer=True,
    )


def _subject(trace: Row) -> str:
    facts = [counted(trace["requests"], "request"), f"{spoken(trace['input_tokens'])} input tokens"]
    facts += [format_duration(trace["duration_s"])] if trace["duration_s"] else []
    return f"{trace['name']}: {', '.join(facts)}"


def _lead(result: BillResult) -> list[str]:
    """What was paid and the change that saves most, and the scenarios' advice apart if that is not the one."""
    if result.paid is None:
        return ["What was paid is unknown, since no model of the log has a price."]
    opening, advice = _paid(result, result.paid["usd"]), result.advice
    if result.not_replayed:
        return [f"{opening} {result.not_replayed}"]
    sure_usd = advice["saving_usd"] if advice and advice["least_saving_usd"] > 0 else 0
    faults = (row for row in result["findings"] if row["kind"] in (*OF_PROMPTS, REPORTED_GAP))
    fault = next((row for row in faults if row["usd"] > sure_usd), None)
    if fault is None or result.moved_to:
        return [f"{opening} {_advice(result)}"]
    remedy = fault["remedy"][0].lower() + fault["remedy"][1:]
    cause = "misses that the log does not explain" if fault["kind"] == REPORTED_GAP else fault["kind"]
    return [f"{opening} To save up to {usd(fault['usd'])}, lost to {cause}: {remedy}", _advice(result)]


def _paid(result: BillResult, paid_usd: float) -> str:
    left_out = sum(row["requests"] for row in result["unpriced"])
    amount = usd(paid_usd) + f", without {counted(left_out, 'request')} of no known price" * bool(left_out)
    is_plain = result["paid"]["plain_tokens"] == result["paid"]["input_tokens"]
    setting = "with no cache" if is_plain else "at the default lifetime"
    if "assumed-model" in result["warning_codes"]:
        model = result["by_model"][0]["priced_as"]
        if result.logged_usd is not None:
            return f"Paid {amount}, if the model was {model}."
        return f"What was paid is unknown. As {model} {setting}, the log costs {amount}."
    if result.logged_usd is not None:
        return f"Paid {amount}."
    return f"The log has no cache counts; {setting} it costs {amount}."


def _advice(result: BillResult) -> str:
    if (advice := result.advice) is None:
        if result.moved_to:
            return f"No setting at {result.moved_to} costs less."
        return "In a replay, no other setting costs less."
    saving, least_usd = usd(advice["saving_usd"]), advice["least_saving_usd"]
    if least_usd <= 0:
        is_gap = result.check and result.check["error_usd"] >= advice["saving_usd"]
        doubt = "less than the replay's error" if is_gap else "but not surely on held-out conversations"
        return f"No setting is sure to save. The best saves {saving} in a replay, {doubt}: {advice['change']}."
    if usd(least_usd) != saving:
        saving = f"about {saving}, and at least {usd(least_usd)}"
    return f"To save {saving}: {advice['change']}."


def _check(result: BillResult) -> Iterator[str]:
    if check := result.check:
        side = "above" if check["gap_usd"] > 0 else "below"
        text = (
            f"A replay of the log's own setting costs {usd(check['replayed_usd'])}, "
            f"{percent(abs(check['gap_share'] or 0))} {side} the log. Summed over conversations, its error is "
            f"{usd(check['error_usd'])}. It gets the reads of {percent(check['near_share'])} of requests "
            "nearly right."
        )
        text += " Its lifetime was fitted to the log." * check["is_fitted"]
        if check["unseen_read_tokens"]:
            text += f" It cannot see where {spoken(check['unseen_read_tokens'])} logged reads came from."
        yield text
    if result.advice and result.advice["held_out_saving_usd"] is None:
        yield "The log shows one conversation, so the change was chosen on the traffic that it is scored on."


def _elsewhere(result: BillResult) -> Iterator[str]:
    if result.moved_to and (moved := [row for row in result["scenarios"] if row["kind"] in ("lifetime", "chosen")]):
        best = min(moved, key=lambda row: row["usd"])
        yield f"At {result.moved_to} it costs {usd(best['usd'])}, in {best['name']}. {_caveats_of_move(best)}"
    others = [row for row in result["scenarios"] if row["kind"] == "model"]
    if others and (best := min(others, key=lambda row: row["usd"]))["saving_usd"] > 0:
        yield f"Of the other models tried, {best['name']} costs least: {usd(best['usd'])}. {_caveats_of_move(best)}"


def _caveats_of_move(row: Row) -> str:
    count = row["too_long_requests"]
    return "That is cost, not quality." + f" {counted(count, 'prompt')} would not fit its context window." * bool(count)


def _jump(days: list[Row]) -> Iterator[str]:
    if len(days) < _LEAST_DAYS or not all(day["usd"] and day["name"][0].isdigit() for day in days):
        return
    top, usual_usd = max(days, key=lambda day: day["usd"]), median(day["usd"] for day in days)
    if top["usd"] >= _JUMP * usual_usd:
        fields = "input_tokens", "hit_ratio", "usd_per_mtok"
        tokens, hits, rate = (median(day[field] or 0 for day in days) for field in fields)
        yield (
            f"{top['name']} cost {usd(top['usd'])}, {format_number(top['usd'] / usual_usd)} times the median day. It "
            f"had {spoken(top['input_tokens'])} input tokens against {spoken(tokens)}, read "
            f"{percent(top['hit_ratio'])} of them against {percent(hits)}, and paid {usd(top['usd_per_mtok'])} "
            f"per million against {usd(rate)}."
        )


def _fleet(hosted: SelfHosting | None) -> Iterator[str]:
    if hosted is None:
        return
    from mrc.report.fleets import fleet_of, latency_of

    fleet, busy_then = hosted["fleet"], hosted["break_even_busy_share"]
    against = f", against {usd(monthly)} at the provider" if (monthly := hosted["api_usd_per_month"]) else ""
    yield (
        f"Self-hosting {hosted['model']} takes {fleet_of(fleet)}, with {latency_of(fleet)}: "
        f"{usd(hosted['usd_per_month'])} a month{against}."
    )
    if hosted["target"]["is_knee"]:
        yield "No latency target was given. A loose --ttft-p99 may allow a cheaper fleet."
    if not hosted["meets_target"]:
        yield "No fleet meets the target, and that is the nearest. `mrc plan` says why."
    elif (factor := hosted["break_even_factor"]) and (mtok := hosted["break_even_mtok_per_month"]):
        untested = " That takes traffic which fills its idle time; higher peaks would need more nodes." * (factor > 1)
        yield (
            f"They break even at {spoken(mtok * 1e6)} tokens a month, {format_number(factor)} times this traffic, "
            f"where the fleet would work {percent(busy_then)} of the time.{untested}"
        )
    elif busy_then:
        yield f"It never breaks even: that would take {format_number(busy_then)} times the work that it can do."
    yield hosted["note"]


def part_rows(result: BillResult) -> list[Row]:
    paid: Row = dict(result.paid or {})
    rows = []
    if paid.get("usd"):
        paid["short_write_tokens"] = paid["written_tokens"] - paid["long_write_tokens"]
        for field, name in PARTS.items():
            if tokens := paid[field.replace("_usd", "_tokens")]:
                rows.append({"part": name, "tokens": tokens, "usd": paid[field], "share": paid[field] / paid["usd"]})
    return rows


def _parts(result: BillResult) -> PageTable:
    columns: list[Column] = ["part", ("Tokens", "tokens", spoken), _COST, "share"]
    return PageTable.of(_titled("The bill", result), part_rows(result), columns)


def _titled(title: str, result: BillResult) -> str:
    return title if result.basis == "logged" else f"{title}, in the scenario {result.basis}"


def about_replays(result: BillResult) -> str:
    if not (check := result.check) or result.logged_usd is None:
        return "Each is a replay of the same traffic."
    return (
        f"Each is a replay, so compare them with each other: that of the log's own setting comes to "
        f"{usd(check['replayed_usd'])}, where {usd(result.logged_usd)} was paid."
    )


def _scenario_tables(result: BillResult) -> Iterator[PageTable]:
    def note(row: Row) -> str | None:
        notes = ["held out"] * bool(row["is_held_out"]) + ["best effort"] * row["best_effort"]
        notes += [f"{row['too_long_requests']:,} prompts too long"] * (
            row["too_long_requests"] > 0 and row["kind"] == "model"
        )
        return ", ".join(notes) or None

    titles = {
        "Scenarios": ("baseline", "lifetime", "chosen"),
        "Keep-alive pings": ("pings",),
        "Other models": ("model",),
    }
    notes = dict.fromkeys(titles, "") | {"Scenarios": about_replays(result)}
    notes["Keep-alive pings"] = "Scored on the whole log, so the best here can seem to beat the held-out scenario."
    figures: list[Column] = [_READ, ("Written", "written_tokens", spoken), "pings", _COST, ("Saving", "saving_usd")]
    for title, kinds in titles.items():
        rows = [row | {"note": note(row)} for row in result["scenarios"] if row["kind"] in kinds]
        shown = [column for column in figures if column != "pings" or any(row["pings"] for row in rows)]
        yield PageTable.of(title, rows, [("Scenario", "name"), "note", *shown], text_columns=2, note=notes[title])


def _group_tables(result: BillResult) -> Iterator[PageTable]:
    groups: dict[str, tuple[list[Column], int]] = {
        "model": (["priced_as"], _GROUPS_SHOWN),
        "day": ([], _DAYS_SHOWN),
        "tenant": ([], _GROUPS_SHOWN),
        "conversation": (["start", "model"], _GROUPS_SHOWN),
    }
    for name, (labels, most) in groups.items():
        rows = result[f"by_{name}"]
        shown = rows[-most:] if name == "day" else rows[:most]
        cut = f", the {'last' if name == 'day' else 'costliest'} {most}" * (len(rows) > most)
        of_group: list[Column] = [(name.capitalize(), "name"), *labels, *_OF_GROUPS]
        yield PageTable.of(_titled(f"By {name}{cut}", result), shown, of_group, 1 + len(labels), whole=rows)
    columns: list[Column] = [
        "model",
        "requests",
        ("Input", "input_tokens", spoken),
        ("Output", "output_tokens", spoken),
    ]
    yield PageTable.of("Without a price", result["unpriced"], columns)


def _finding(row: Row) -> Note:
    size = f"{spoken(row['tokens_lost'])} tokens in {counted(row['requests'], 'request')}"
    return Note(
        f"{row['kind']}: {usd(row['usd'])} ({percent(row['share'])}), {size}",
        [row["message"], f"Remedy: {row['remedy']}"],
    )


def _chosen(result: BillResult) -> Section:
    rows = [row for row in result["scenarios"] if row["kind"] == "chosen"]
    return Section(
        "Rules chosen on the whole log",
        [Note(row["name"], [f"{row['change'][0].upper()}{row['change'][1:]}."]) for row in rows],
    )


def _headlines(result: BillResult) -> list[Headline]:
    if not (paid := result.paid):
        return _self_hosted(result.self_host)
    found = [Headline("Paid" if result.basis == "logged" else "Modelled bill", usd(paid["usd"]), "at list prices")]
    found.append(Headline("Input read from the cache", percent(paid["hit_ratio"])))
    if (advice := result.advice) and advice["least_saving_usd"] > 0:
        found.append(Headline("The best setting saves", usd(advice["saving_usd"]), "in a replay"))
        checks = ["on held-out conversations"] * (advice["held_out_saving_usd"] is not None)
        checks += ["less the replay's error"] * bool(result.check)
        found.append(Headline("It saves at least", usd(advice["least_saving_usd"]), ", ".join(checks)))
    elif advice:
        found.append(
            Headline("Sure saving from a setting", "none", f"The best saves {usd(advice['saving_usd'])} in a replay.")
        )
    return found + _self_hosted(result.self_host)


def _self_hosted(hosted: SelfHosting | None) -> list[Headline]:
    if hosted is None:
        return []
    against = f"against {usd(monthly)} at the provider" if (monthly := hosted["api_usd_per_month"]) else ""
    return [Headline("Self-hosted, provisioned cost", f"{usd(hosted['usd_per_month'])} a month", against)]


def _basis(result: BillResult) -> str:
    own = any(model["own_prices"] for model in result.assumptions["models"].values())
    text = f"Token list prices from {result.assumptions['prices']}{' and your catalog' * own}"
    text += ", without long-context surcharges" * (not result.rules["long_context"])
    text += "; a subscription, a batch or a discount pays otherwise."
    if len(result["scenarios"]) > 1:
        text += " Scenarios are modelled, and savings are against the first, or for a move against the bill if less."
        text += f" The others are at {result.moved_to}, at today's prices." * bool(result.moved_to)
        is_split = any(row["name"].endswith("-over-minimum") for row in result["scenarios"])
        text += " Over-minimum bills short prompts as plain input, as the provider does, not as writes." * is_split
        text += " Best effort means that the provider promises no hit." * any(
            row["best_effort"] for row in result["scenarios"]
        )
    return text
