"""What the report of `mrc simulate` says."""

from mrc.analysis.simulation.result import SimulationResult
from mrc.analysis.simulation.what_if import FULL_USE, RAISED_BY
from mrc.report.analysis import describe_node, describe_subject
from mrc.report.fleets import model_error
from mrc.report.formats import count, gigabytes, nanoseconds, percent, points, small_percent, spoken, usd
from mrc.report.page import TWO_COSTS, Headline, Page, counted, labelled, listed
from mrc.report.prices import bill_tables, price_table, provisioned_cost, say_prices
from mrc.report.tables import Cell, Column, PageTable, with_sizes_in_bytes
from mrc.results import Row
from mrc.units import format_duration, format_number

_AXES = {"what": "absent", "path": "path", "why": "cause"}
_CLASSES_SHOWN = 12
_MEASURES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "end to end"}
_HEADLINES: list[Column] = ["hit_ratio", ("TTFT p99", "ttft_p99_s"), ("TPOT p99", "tpot_p99_s")]
_HEADLINES += [("Step p99", "step_p99_s")]
_LIMITS = {"max-batch": "the limit of --max-batch", "kv-room": "the room for KV"}
_LIMITS["max-batch-and-kv-room"] = " together with ".join(_LIMITS.values())
_NOTICED_SHARE = 0.01
#: By the role of their nodes.
GPUS = {None: "GPUs", "prefill": "prefill GPUs", "decode": "decode GPUs"}


def describe(result: SimulationResult) -> Page:
    tables = [tier_table(result), link_table(result), _group_table(result), _miss_table(result), _cost_table(result)]
    tables += [price_table(result.prices, result["tokens"], result.usd_per_month)]
    tables += bill_tables(result["by_tenant"], result["by_class"])
    tables += [_account_table(result), _class_table(result), _budget_table(result["budgets"]), _observed_table(result)]
    tables += [_calibration_table(result)]
    sayings = _calibration, _bottleneck, _hits, _latency, _sending, _load, _money, _work, _budgets, _observed, _accuracy
    node, kind = describe_node(result.assumptions), "node that decodes" if result.assumptions["prefill"] else "node"
    return Page(
        title="Fleet simulation",
        subject=describe_subject(result.trace, result.rules),
        answers=[text for say in sayings for text in say(result)],
        tables=tables,
        basis=f"Times and costs are modelled: {_describe_fleet(result)}; each {kind} runs {node}. {TWO_COSTS}",
        headlines=_headlines(result),
    )


def _headlines(result: SimulationResult) -> list[Headline]:
    figures = result.to_dict() | {"hit_ratio": None} if "lengths-only" in result["warning_codes"] else result.to_dict()
    found = provisioned_cost(figures) + labelled(figures, _HEADLINES)
    work = result["throughput"]
    if lost := result.refused_requests + (work["failed_requests"] or 0):
        asked = count(lost + work["completed_requests"])
        found.insert(0, Headline("Refused or timed out", f"{count(lost)} of {asked} requests"))
    if budgets := result["budgets"]:
        found.append(Headline("Budgets met", f"{sum(row['met'] for row in budgets)} of {len(budgets)}"))
    if result.ttft_p99_s is not None and not result.calibration:
        found.append(Headline("How sure", "modelled", model_error(result.expected_error)))
    return found


def _bottleneck(result: SimulationResult) -> list[str]:
    if not (found := result.bottleneck):
        return ["Overloaded."] * result.overloaded
    work = f"computing takes {percent(found['gpu_use'])} of the {GPUS[found['gpu_role']]}' time in full batches"
    link = next((row for row in result["links"] if row["name"] == found["busiest_link"]), None)
    use = link and f"in use {percent(link['mean_use'])} of the time and {percent(link['peak_use'])} at its peak"
    links = f"The busiest link is {link['name']}, {use}." if link else "No link carries anything."
    if found["kind"] == "link":
        text = f"The bottleneck is the {found['busiest_link']} link, {use}."
        if (stalled := result["throughput"].get("stalled_share") or 0) >= _NOTICED_SHARE:
            text += f" GPUs wait for fetches {percent(stalled)} of the time."
    elif found["raised_ttft_p99_s"] is not None:
        raised = f"{RAISED_BY} times as much gives a p99 TTFT of {format_duration(found['raised_ttft_p99_s'])}"
        text = f"The bottleneck is {_LIMITS[found['kind']]}: {raised}. {links}"
    elif result.overloaded and found["use"] < FULL_USE:
        text = f"No part is full on average. The nearest to a bottleneck is {found['kind']}: {work}. {links}"
    else:
        text = f"The bottleneck is {found['kind']}: {work}. {links}"
    return ["Overloaded. " * result.overloaded + text]


def _fewest(group: Row) -> str:
    """What stands before the most nodes that a schedule has."""
    by_hour: list[int] = group.get("nodes_by_hour") or [0]
    return f"by the hour, {min(by_hour):,} to " * (min(by_hour) < max(by_hour))


def _describe_fleet(result: SimulationResult) -> str:
    nodes, tiers = result.nodes, [" ".join(filter(None, (tier["size"], tier["name"]))) for tier in result["tiers"]]
    prefill, ranks = result.assumptions["prefill"], result.assumptions["attention_dp"]
    text = _fewest(result.assumptions) + counted(nodes, "node") + f" of {ranks} attention ranks" * (ranks > 1)
    text += f" behind a {result.assumptions['router']} router" * (nodes * ranks > 1)
    if prefill:
        text += (
            f" to decode, and {_fewest(prefill)}{prefill['nodes']:,} of {counted(prefill['gpus'], 'GPU')} to prefill"
        )
    return f"{text}, with {listed(tiers)}"


def _calibration(result: SimulationResult) -> list[str]:
    if not (fit := result.calibration):
        return []
    errors = [
        f"{_MEASURES[row['measure']]} {row['held_out_median_error']:.0%} (before, {row['default_median_error']:.0%})"
        for row in fit["errors"]
    ]
    kept = f"Wrote {fit['output']} for --catalog." if fit["output"] else "Give -o FILE.toml to keep the constants."
    return [
        f"Calibrated {fit['engine']} on the first {count(fit['fitted_requests'])} requests. Median errors on the other "
        f"{count(fit['held_out_requests'])}: {listed(errors)}. {kept}"
    ]


def _hits(result: SimulationResult) -> list[str]:
    if result.hit_ratio is None:
        return []
    parts = [f"{percent(tier['hit_ratio'])} in {tier['name']}" for tier in result["tiers"]]
    split = f": {listed(parts)}" if len(parts) > 1 else ""
    text = f"Hits: {percent(result.hit_ratio)} of {result.rules['counts']}{split}."
    if len(parts) > 1 and result.effective_latency_ns is not None:
        text += f" The effective latency of a hit is {nanoseconds(result.effective_latency_ns)}."
    return [text]


def _latency(result: SimulationResult) -> list[str]:
    names = {"ttft": "First token", "tpot": "Each further token", "step": "A step"}
    found = [
        f"{label}: p50 {format_duration(result[f'{name}_p50_s'])}, p99 {format_duration(result[f'{name}_p99_s'])}."
        for name, label in names.items()
        if result[f"{name}_p50_s"] is not None
    ]
    return [" ".join(found)] if found else []


def _sending(result: SimulationResult) -> list[str]:
    """A slow fleet slows a closed loop down, and TTFT does not show that."""
    if result.conversation_p50_s is None or (result.rules["arrivals"] == "logged" and not result.rules["clients"]):
        return []
    sent = {
        "logged": "Turns are sent at their logged times",
        "think": "Turns with a think time wait for the reply before them",
        "closed": "Turns wait for the reply before them",
    }[result.rules["arrivals"]]
    clients = f", from {counted(result.rules['clients'], 'client')}" if result.rules["clients"] else ""
    p50, p99 = format_duration(result.conversation_p50_s), format_duration(result["conversation_p99_s"])
    return [f"{sent}{clients}. A whole conversation: p50 {p50}, p99 {p99}."]


def _accuracy(result: SimulationResult) -> list[str]:
    """A calibration has errors of its own."""
    return [] if result.calibration else [result.expected_error["summary"]]


def _load(result: SimulationResult) -> list[str]:
    found = []
    if result.tipping_load is not None:
        found.append(f"It tips over at about {result.tipping_load:.2g} times the trace's rate.")
    if result.refused_requests:
        found.append(f"Refused: {counted(result.refused_requests, 'request')}.")
    if failed := result["throughput"]["failed_requests"]:
        found.append(f"Timed out: {counted(failed, 'request')}.")
    if result.preempted_requests:
        found.append(
            f"Preempted: {counted(result.preempted_requests, 'request')}, {counted(result.preemptions, 'time')}."
        )
    if (added := result.misses_added_by_queueing) and added["recomputed"] > 0:
        found.append(f"Queueing and running requests added {spoken(added['recomputed'])} recomputed tokens.")
    return [" ".join(found)] if found else []


def _money(result: SimulationResult) -> list[str]:
    if result.usd_per_mtok is None:
        monthly = f", or {usd(result.usd_per_month)} a month" * (result.usd_per_month is not None)
        return [] if result.usd is None else [f"Provisioned cost: {usd(result.usd)} for the trace{monthly}."]
    per_output = result.usd_per_output_mtok
    output = "" if per_output is None else f" ({usd(per_output)} per million output)"
    return [
        f"Provisioned cost: {usd(result.usd_per_mtok)} per million tokens{output}, or {usd(result.usd_per_month)} a "
        f"month. Elastic cost, with idle GPUs free: {usd(result.elastic_usd_per_mtok)} per million tokens.",
        *say_prices(result.prices, result["tokens"]),
    ]


def _work(result: SimulationResult) -> list[str]:
    work = result["throughput"]
    if result.trace["kind"] == "object" and work.get("decode_tokens_per_s") and result.miss_bytes_per_token:
        moved = f"{gigabytes(result.miss_bytes_per_token)} GB"
        return [f"Decode: {format_number(work['decode_tokens_per_s'])} tokens/s, with {moved} fetched for each."]
    if work.get("prefill_tokens_per_s") is None:
        return []
    return [
        f"Work: {count(work['prefill_tokens_per_s'])} prefill and {count(work['decode_tokens_per_s'])} decode "
        f"tokens/s; {count(work['completed_requests'])} requests completed, with "
        f"{spoken(work['effective_output_tokens'])} effective output tokens; "
        f"{percent(work['effective_compute_utilisation'])} of peak compute put to use."
    ]


def _budgets(result: SimulationResult) -> list[str]:
    broken = [f"{_class_name(row)} {_measure(row)}" for row in result["budgets"] if not row["met"]]
    return [f"Broken budgets: {listed(broken)}." if broken else "Every budget is met."] if result["budgets"] else []


def _observed(result: SimulationResult) -> list[str]:
    if not (observed := result.observed):
        return []
    side = "below" if observed["gap"] < 0 else "above"
    text = f"Production hits {percent(observed['hit_ratio'])}, {points(abs(observed['gap']))} {side} this."
    if observed["hit_ratio"] > (observed["ceiling_hit_ratio"] or 0):
        text += (
            f" That is more than the {percent(observed['ceiling_hit_ratio'] or 0)} that this trace allows: its log is "
            "short, sampled, or without replies, or production counts requests and not tokens."
        )
    elif observed["causes"]:
        text += f" Most likely: {observed['causes'][0]['message']}"
    return [text]


def tier_table(result: SimulationResult | Row) -> PageTable:
    parts, tiers = {part["name"]: part["part_ns"] for part in result["latency_parts"]}, result["tiers"]
    rows = with_sizes_in_bytes(tiers, [tier["capacity_bytes"] if tier["size"] else None for tier in tiers])
    rows = [row | {"part_ns": parts.get(row["name"])} for row in rows]
    columns: list[Column] = [("Tier", "name"), "size", ("Hits", "hit_ratio"), ("Matched", "mean_matched_tokens")]
    note = "Size is of one node's tier, or of one that they share. The other figures are of the whole fleet."
    if any(tier["kv_copies"] > 1 for tier in tiers):
        # Each GPU finds its own copy in place, so nothing moves.
        rows[0] |= {"read_bytes": None, "written_bytes": None}
        columns += [("KV hit", "hit_bytes"), ("Copies", "kv_copies", format_number)]
        note += " KV hit counts each token once; Size, Read and Written hold the copies of tensor parallelism."
    columns += ["read_bytes", "written_bytes", ("Evictions", "evictions", spoken), ("Latency part", "part_ns")]
    columns += [("Drive writes/day", "drive_writes_per_day", format_number)]
    return PageTable.of("Tiers", rows, columns, note=note)


def link_table(result: SimulationResult | Row) -> PageTable:
    columns: list[Column] = [("Link", "name"), "read_bytes", "written_bytes"]
    columns += [("Per output token", "bytes_per_output_token"), "mean_use", "peak_use"]
    columns += [("Joules", "joules", format_number)]
    return PageTable.of("Links", result["links"], columns)


def _group_table(result: SimulationResult) -> PageTable:
    columns: list[Column] = [
        "role",
        "nodes",
        ("GPUs each", "gpus"),
        ("Busy", "busy_share"),
        ("Stalled", "stalled_share"),
    ]
    note = "Busy is the time in iterations, however small their batch."
    return PageTable.of("Nodes", result["node_groups"] * (len(result["node_groups"]) > 1), columns, note=note)


def _miss_table(result: SimulationResult) -> PageTable:
    misses = result["misses"]
    weight = "bytes" if misses["bytes"] else "count"
    rows = [
        {"axis": label} | row | {"share": row[weight] / misses[weight]}
        for axis, label in _AXES.items()
        for row in misses[axis]
        if row[weight]
    ]
    unit = result.rules["counts"].split()[-1].capitalize()
    columns: list[Column] = [("By", "axis"), ("Kind", "name"), (unit, "count", spoken), "bytes", "share"]
    return PageTable.of(f"Misses of {result['tiers'][0]['name']}", rows, columns, text_columns=2)


def part_name(part: str) -> str:
    return part.replace("gpu_", "GPU ")


def _cost_table(result: SimulationResult) -> PageTable:
    columns: list[Column] = [
        ("Part", "part", part_name),
        ("Provisioned", "provisioned_usd"),
        ("Elastic", "elastic_usd"),
    ]
    rows = [row for row in result["cost_parts"] if row["provisioned_usd"]]
    return PageTable.of("Cost of the trace", rows, columns, note="Provisioned pays for idle GPUs; elastic does not.")


def _account_table(result: SimulationResult) -> PageTable:
    def time_counted(row: Row) -> str:
        extras = ("idle", "warmup", "failed_retries", "wasted_speculation")
        return ", ".join(["work", *(name.split("_")[-1] for name in extras if row[name])])

    rows = [row | {"counted": time_counted(row)} for row in result["accounts"] if row["usd"] is not None]
    columns: list[Column] = ["rule", ("Counts", "counted"), "billable"]
    columns += [("GPU hours", "gpu_hours", format_number), "usd_per_mtok"]
    return PageTable.of("Accounting rules", rows, columns, text_columns=3)


def _class_table(result: SimulationResult) -> PageTable:
    rows = sorted(result["classes"], key=lambda row: -row["total"]) if len(result["classes"]) > 1 else []
    rows = [row | {"name": "(no class)"} if row["name"] is None else row for row in rows]
    columns: list[Column] = [("Class", "name"), "steps", "hit_ratio", ("p50", "p50_s"), ("p99", "p99_s")]
    columns += [("TPOT p99", "tpot_p99_s")]
    return PageTable.of("Classes", rows[:_CLASSES_SHOWN], columns, whole=rows)


def _class_name(row: Row) -> str:
    return "all traffic" if row["class"] == "*" else str(row["class"])


def _measure(row: Row) -> str:
    return f"from {row['measure']}" if row["unit"] == "share" else str(row["measure"]).replace("tpot_", "TPOT ")


def _budget_table(rows: list[Row]) -> PageTable:
    cells = []
    for row in rows:
        show = small_percent if row["unit"] == "share" else format_duration
        figures = [Cell.of(row[field], show) for field in ("limit", "value")]
        cells.append([Cell(_class_name(row)), Cell(_measure(row)), *figures, Cell("met" if row["met"] else "BROKEN")])
    return PageTable("Budgets", ["Class", "Measure", "Limit", "Value", "Verdict"], cells, text_columns=2)


def _calibration_table(result: SimulationResult) -> PageTable:
    columns: list[Column] = [("Time", "measure", _MEASURES.__getitem__), ("Logged mean", "logged_mean_s")]
    for figure in ("mean", "median"):
        columns += [(f"{figure.capitalize()} before", f"default_{figure}_error", percent)]
        columns += [(f"{figure.capitalize()} after", f"held_out_{figure}_error", percent)]
    return PageTable.of("Errors on the held-out requests", (result["calibration"] or {}).get("errors", []), columns)


def _observed_table(result: SimulationResult) -> PageTable:
    columns: list[Column] = [("If", "message"), "hit_ratio", ("Of the gap", "share_of_gap")]
    return PageTable.of("Likely causes of the gap to production", (result["observed"] or {}).get("causes", []), columns)
