"""What the report of `mrc analyze` says."""

from typing import Any

from mrc.files import PathLike
from mrc.report.page import Column, Page, Row, Table, count, flatten, listed, percent, spoken, usd
from mrc.studies.result import Result
from mrc.units import format_bytes, format_duration

_GROUPS_SHOWN = 12


def describe(result: Result) -> Page:
    tables = [_curve_table(result), _winner_table(result), *_group_tables(result)]
    return Page(
        title="Cache analysis",
        subject=describe_subject(result["trace"], result["rules"]),
        answers=_answers(result),
        tables=[table for table in tables if table.cells],
        basis=_basis(result["assumptions"]),
        warnings=result["warnings"],
        headlines=_headlines(result["summary"]),
    )


def chart(result: Result) -> tuple[str, list[tuple[str, float]]]:
    first = result["curves"][0]["policy"]
    rows = [row for row in result["curves"] if row["policy"] == first and row["miss_ratio"] is not None]
    return f"Miss ratio under {first}", [(row["size"], row["miss_ratio"]) for row in rows]


def write_html(result: Result, output: PathLike) -> None:
    from mrc.report.analysis_figures import draw_all
    from mrc.report.html import write_page

    settings = {"Counting rules": flatten(result["rules"]), "Assumptions": flatten(result["assumptions"])}
    write_page(describe(result), draw_all(result), settings, output)


def describe_subject(trace: dict[str, Any], rules: dict[str, Any]) -> str:
    if trace["kind"] == "prefix":
        about = "about " if trace["estimated"] else ""
        facts = [f"{trace['requests']:,} requests", f"{about}{spoken(trace['input_tokens'])} input tokens"]
        facts.append(f"blocks of {rules['block_size']}")
    else:
        facts = [f"{trace['requests']:,} accesses", f"{trace['working_set']:,} keys"]
    if trace["duration_s"]:
        facts.insert(1, format_duration(trace["duration_s"]))
    if trace["working_set_bytes"] is not None:
        facts.append(f"working set {format_bytes(trace['working_set_bytes'])}")
    if rules["warmup_steps"]:
        facts.append(f"first {rules['warmup_steps']:,} unscored")
    if rules["ttl_s"]:
        facts.append(f"TTL {format_duration(rules['ttl_s'])}")
    return f"{trace['name']}: {', '.join(facts)}"


def describe_node(assumptions: dict[str, Any]) -> str:
    name = assumptions["model"] + (" (the default; set --model)" if assumptions.get("model_is_default") else "")
    bits = assumptions["weight_bits"], assumptions["kv_bits"]
    precision = "in bf16" if bits == (16, 16) else f"with {bits[0]:g}-bit weights and {bits[1]:g}-bit KV"
    price = usd(assumptions["gpu_details"]["usd_per_hour"])
    return f"{name} {precision} on {assumptions['gpus']} x {assumptions['gpu']} at {price} a GPU-hour"


def _answers(result: Result) -> list[str]:
    summary, counted = result["summary"], result["rules"]["counts"]
    if summary["ceiling_hit_ratio"] is None:
        return ["No hit rate can be known from this trace."]
    answers = [f"Ceiling: an unbounded cache hits {percent(summary['ceiling_hit_ratio'])} of {counted}."]
    if reaching := summary["sizes_reaching"]:
        steps = [f"{size['share']:.0%} at {'' if size['exact'] else 'about '}{size['size']}" for size in reaching]
        answers.append(f"Of that ceiling, LRU reaches {listed(steps)}.")
    if best := summary["cheapest"]:
        answers.append(_cheapest(best, summary["no_cache"], result["assumptions"]["tier"]))
    answers += [
        f"The best policy changes from {change['from']} to {change['to']} between {change['above']} and "
        f"{change['up_to']}."
        for change in result["winner_changes"]
    ]
    over_time = result["over_time"]
    if over_time["ttl_for_95_s"] is not None:
        ttl_95, ttl_99 = (format_duration(over_time[f"ttl_for_{share}_s"]) for share in (95, 99))
        answers.append(f"A TTL of {ttl_95} keeps 95% of the possible hits, and one of {ttl_99} keeps 99%.")
    if (engine := summary["engine_reported"]) and engine["total"]:
        answers.append(
            f"The engine reported {engine['cached_tokens']:,} cached tokens ({percent(engine['hit_ratio'])}) on "
            f"{engine['requests']:,} requests; an unbounded cache hits {engine['unbounded_hits']:,} on those."
        )
    return answers


def _cheapest(best: Row, no_cache: Row, tier: str) -> str:
    field, per = ("usd_per_mtok", "per million tokens") if best["usd_per_mtok"] is not None else ("usd", "in all")
    choice = f"{best['size']} of {tier} under {best['policy']}, at {usd(best[field])} {per}"
    if best["usd_saved"] <= 0:
        return f"Cheapest: no cache, at {usd(no_cache[field])} {per}. Next is {choice}."
    return f"Cheapest size shown: {choice}, against {usd(no_cache[field])} with no cache."


def _headlines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    if summary["ceiling_hit_ratio"] is None:
        return []
    found = [("Hit ratio at best", percent(summary["ceiling_hit_ratio"]))]
    found += [("LRU size for 90% of that", size["size"]) for size in summary["sizes_reaching"] if size["share"] == 0.9]
    if (best := summary["cheapest"]) and best["usd_saved"] > 0:
        found += [
            ("Cheapest size", best["size"]),
            ("Saving over no cache", percent(best["usd_saved"] / summary["no_cache"]["usd"])),
        ]
    return found


def _basis(assumptions: dict[str, Any]) -> str:
    price = usd(assumptions["tier_details"]["usd_per_gb_month"])
    misses = "recomputed" if assumptions["backing"] == "recompute" else f"fetched from {assumptions['backing']}"
    cache = f"one cache in {assumptions['tier']} at {price} a GB-month, with misses {misses}"
    return (
        f"Costs are modelled: {describe_node(assumptions)}; {cache}."
        if "model" in assumptions
        else f"Costs are modelled: {cache}."
    )


def _curve_table(result: Result) -> Table:
    rows = result["curves"]
    columns: list[Column] = [("Policy", "policy", str), ("Size", "size", str), ("Hit ratio", "hit_ratio", percent)]
    if result["trace"]["kind"] == "prefix":
        columns.insert(2, ("Blocks", "capacity", count))
        columns += [("Missed/output token", "miss_bytes_per_token", format_bytes), ("$/Mtok", "usd_per_mtok", usd)]
    else:
        columns += [("Bytes missed", "miss_bytes", format_bytes), ("Miss time", "miss_time_s", format_duration)]
        columns.append(("Cost", "usd", usd))
    columns.append(("Saved", "usd_saved", usd))
    optional: list[Column] = [
        ("Stranded tokens", "stranded_tokens", spoken),
        ("Prefetched", "prefetched_bytes", format_bytes),
        ("Unused", "prefetched_unused_bytes", format_bytes),
        ("Prefetched", "prefetched", count),
        ("Unused", "prefetched_unused", count),
    ]
    if any(row["policy"] not in ("lru", "opt") for row in rows):
        columns.append(("Gap closed", "gap_closed", percent))
    columns += [column for column in optional if any(row.get(column[1]) for row in rows)]
    return Table.of("Each policy and size", rows, columns)


def _winner_table(result: Result) -> Table:
    columns: list[Column] = [
        ("Size", "size", str),
        ("Winner", "policy", str),
        ("Hit ratio", "hit_ratio", percent),
        ("Gap to opt closed", "gap_closed", percent),
        ("Saved over lru", "usd_saved_over_lru", usd),
    ]
    return Table.of("The best online policy at each size", result["winners"], columns, text_columns=2)


def focus_size(result: Result) -> str:
    """The size at which details are shown: the cheapest, or else the middle one."""
    sizes = list(dict.fromkeys(row["size"] for row in result["curves"]))
    return str(best["size"] if (best := result["summary"]["cheapest"]) else sizes[len(sizes) // 2])


def _group_tables(result: Result) -> list[Table]:
    size, tables = focus_size(result), []
    for by in dict.fromkeys(row["by"] for row in result["groups"]):
        rows = [row for row in result["groups"] if row["by"] == by]
        at_size = [row for row in rows if row["size"] == size]
        policies = list(dict.fromkeys(row["policy"] for row in at_size))
        totals = {row["name"]: row["total"] for row in at_size}
        ratios = {(row["name"], row["policy"]): percent(row["hit_ratio"] or 0) for row in at_size}
        cells = [
            ["(none)" if name is None else name, spoken(total), *(ratios[name, policy] for policy in policies)]
            for name, total in list(totals.items())[:_GROUPS_SHOWN]
        ]
        busiest = f", the busiest {_GROUPS_SHOWN}" if len(totals) > _GROUPS_SHOWN else ""
        headings = [by.capitalize(), result["rules"]["counts"].capitalize(), *policies]
        tables.append(Table(f"Hit ratio by {by} at {size}{busiest}", headings, cells, rows))
    return tables
