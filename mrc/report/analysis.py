"""What the report of `mrc analyze` says."""

from typing import Any

from mrc.analysis.result import AnalysisResult
from mrc.report import token_loop
from mrc.report.formats import format_ttl, percent, points, spoken, usd
from mrc.report.page import Headline, Page, counted, distinct, listed, name_of, say_labels
from mrc.report.tables import Column, PageTable, with_sizes_in_bytes
from mrc.results import Row
from mrc.units import format_bytes, format_duration

_GROUPS_SHOWN = 12
_FOR_THE_TAIL = ("tail-lru", "length-aware")
_UNLESS_ZERO: list[Column] = [
    ("Stranded", "stranded_tokens", spoken),
    ("Prefetched", "prefetched_bytes"),
    ("Unused", "prefetched_unused_bytes"),
    ("Prefetched", "prefetched"),
    ("Unused", "prefetched_unused"),
]


def describe(result: AnalysisResult) -> Page:
    first = [row for row in result["curves"] if row["policy"] == result["curves"][0]["policy"]]
    return Page(
        title="Cache analysis",
        subject=describe_subject(result.trace, result.rules),
        answers=_answers(result),
        tables=[_winner_table(result), _curve_table(result), *token_loop.tables(result), *_group_tables(result)],
        basis=" ".join([_basis(result.assumptions), *_glossary(result)]),
        headlines=_headlines(result),
        bars=[(row["size"], row["miss_ratio"]) for row in first if row["miss_ratio"] is not None],
        bars_title=f"Miss ratio under {first[0]['policy']}",
    )


def describe_subject(trace: dict[str, Any], rules: dict[str, Any]) -> str:
    if trace["kind"] == "prefix":
        about = "about " if trace["estimated"] else ""
        facts = [counted(trace["requests"], "request"), f"{about}{spoken(trace['input_tokens'])} input tokens"]
        facts.append(f"blocks of {rules['block_size']}")
    else:
        facts = [counted(trace["requests"], "access", "accesses"), counted(trace["working_set"], "key")]
    if token_loop.has_tokens(trace):
        facts.append(f"{trace['input_tokens']:,} prefill and {trace['output_tokens']:,} decode tokens")
    if rules.get("phase", "all") != "all":
        facts.append(f"only {rules['phase']} scored")
    if trace["duration_s"]:
        facts.insert(1, format_duration(trace["duration_s"]))
    if trace["working_set_bytes"] is not None:
        facts.append(f"working set {format_bytes(trace['working_set_bytes'])}")
    if rules.get("nodes", 1) > 1:
        facts.append(f"sizes per node of {rules['nodes']:,}, routed {rules['router']}")
    if rules["warmup_steps"]:
        facts.append(f"first {rules['warmup_steps']:,} unscored")
    if rules["ttl_s"]:
        facts.append(f"TTL {format_duration(rules['ttl_s'])}")
    return f"{trace['name']}: {', '.join(facts)}"


def baselines(result: AnalysisResult) -> tuple[str, str]:
    """The names of LRU and of opt."""
    labels = result.rules.get("labels", {})
    return name_of("lru", labels), name_of("opt", labels)


def describe_node(assumptions: dict[str, Any]) -> str:
    price = usd(assumptions.get("usd_per_gpu_hour", assumptions["gpu_details"]["usd_per_hour"]))
    owned = ", owned," * bool(assumptions.get("ownership"))
    gpus = f"{assumptions['gpus']} x {assumptions['gpu']}{owned} at {price}"
    if assumptions["model"] is None:
        return f"{gpus} an hour"
    name = assumptions["model"] + (" (the default; set --model)" if assumptions.get("model_is_default") else "")
    bits = assumptions["weight_bits"], assumptions["kv_bits"]
    precision = "in bf16" if bits == (16, 16) else f"with {bits[0]:g}-bit weights and {bits[1]:g}-bit KV"
    return f"{name} {precision} on {gpus} a GPU-hour" + " in depreciation and power" * bool(owned)


def _answers(result: AnalysisResult) -> list[str]:
    summary, unit = result.summary, result.rules["counts"]
    if summary["ceiling_hit_ratio"] is None:
        return ["No hit rate can be known from this trace."]
    under_ttl = " under this TTL" if result.rules["ttl_s"] else ""
    answers = [f"Ceiling: an unbounded cache hits {percent(summary['ceiling_hit_ratio'])} of {unit}{under_ttl}."]
    if any(row["hits"] > (summary["ceiling_hits"] or 0) and "engine_block_tokens" in row for row in result["curves"]):
        answers[0] += " An engine that keeps checkpoints of its own hits more here."
    if reaching := summary["sizes_reaching"]:
        steps = [f"{size['share']:.0%} at {'' if size['exact'] else 'about '}{size['size']}" for size in reaching]
        answers.append(f"Of that ceiling, LRU reaches {listed(steps)}.")
    answers += token_loop.answers(result)
    if (best := summary["cheapest"]) and not token_loop.has_tokens(result.trace):
        answers.append(_cheapest(best, summary["no_cache"], result.assumptions["tier"]))
    if winners := result["winners"]:
        changes = [f"{row['to']} from {row['up_to']}" for row in result["winner_changes"]]
        if changes:
            answers.append(f"Most hits: {winners[0]['policy']} at {winners[0]['size']}, then {listed(changes)}.")
        elif len({row["policy"] for row in winners}) == 1:
            answers.append(f"Most hits: no online policy shown beats {winners[0]['policy']} at any of these sizes.")
    over_time = result.over_time
    if over_time["ttl_for_95_s"] is not None and not result.rules.get("step_times"):
        ttl_95, ttl_99 = (format_ttl(over_time[f"ttl_for_{share}_s"]) for share in (95, 99))
        answers.append(f"A TTL of {ttl_95} keeps 95% of the possible hits, and one of {ttl_99} keeps 99%.")
    if len(over_time["window_totals"]) > 1:
        size, policy = focus_size(result), (summary["cheapest"] or result["curves"][0])["policy"]
        spread = next(row for row in over_time["windows"] if (row["size"], row["policy"]) == (size, policy))
        answers.append(
            f"Over time, {policy} at {size} hits {percent(spread['lowest'])} to {percent(spread['highest'])} in the "
            f"trace's {len(over_time['window_totals'])} windows."
        )
    if (engine := summary["engine_reported"]) and engine["total"]:
        answers.append(
            f"The engine reported {engine['cached_tokens']:,} cached tokens ({percent(engine['hit_ratio'])}) on "
            f"{engine['requests']:,} requests; an unbounded cache hits {engine['unbounded_hits']:,} on those."
        )
    return answers


def _cheapest(best: Row, no_cache: Row, tier: str) -> str:
    field, per = ("usd_per_mtok", "per million tokens") if best["usd_per_mtok"] is not None else ("usd", "in all")
    cache = f"{best['size']} of {tier} under {best['policy']}, at {usd(best[field])} {per}"
    if best["usd_saved"] <= 0:
        return f"Cheapest: no cache, at {usd(no_cache[field])} {per}. Next is {cache}."
    against = f"against {usd(no_cache[field])} with no cache"
    return f"Cheapest size shown: {cache}, {against}. That saves {_saving(best, no_cache)}."


def _saving(best: Row, no_cache: Row) -> str:
    return percent(best["usd_saved"] / no_cache["usd"])


def _headlines(result: AnalysisResult) -> list[Headline]:
    summary = result.summary
    if summary["ceiling_hit_ratio"] is None:
        return []
    if (best := summary["cheapest"]) and not token_loop.has_tokens(result.trace):
        no_cache, pays = summary["no_cache"], best["usd_saved"] > 0
        field, per = ("usd", "of the trace") if best["usd_per_mtok"] is None else ("usd_per_mtok", "per million tokens")
        where = f"of {result.assumptions['tier']} under {best['policy']}, which hits {percent(best['hit_ratio'])}"
        found = [
            Headline("Cheapest size", best["size"], where) if pays else Headline("Cheapest size", "no cache"),
            Headline(f"Elastic cost {per}", usd((best if pays else no_cache)[field]), "modelled, with idle GPUs free"),
        ]
        if pays:
            found.append(Headline("Saving", _saving(best, no_cache), f"against {usd(no_cache[field])} with no cache"))
    else:
        found = [Headline("Hit ratio at best", percent(summary["ceiling_hit_ratio"]))]
    reaching = (size for size in summary["sizes_reaching"] if size["share"] == 0.9)
    return found + [
        Headline("90% of the ceiling takes", "about " * (not size["exact"]) + size["size"], "under LRU")
        for size in reaching
    ]


def _basis(assumptions: dict[str, Any]) -> str:
    price = usd(assumptions["tier_details"]["usd_per_gb_month"])
    misses = "recomputed" if assumptions["backing"] == "recompute" else f"fetched from {assumptions['backing']}"
    caches = "one cache" if assumptions["nodes"] == 1 else f"{assumptions['nodes']:,} caches"
    is_paid_for = "context_tokens" in assumptions and assumptions["tier_details"]["rides_on"] == "memory"
    cache = f"{caches} in {assumptions['tier']}{'' if is_paid_for else f' at {price} a GB-month'}, with misses {misses}"
    node = f"{describe_node(assumptions)}; " if "model" in assumptions else ""
    return f"Costs are modelled and elastic, so idle GPUs are free: {node}{cache}."


def _glossary(result: AnalysisResult) -> list[str]:
    rows, (lru, opt) = result["curves"], baselines(result)
    found = ["Saved is over the scored trace, against no cache."] if rows[0]["usd"] is not None else []
    if "tokens_per_s" in rows[0]:
        found = [token_loop.GLOSSARY]
    if any(row["policy"] == opt or row["gap_closed"] is not None for row in rows):
        found.append(f"{opt} knows the future: it is a bound, not a policy that can be run.")
    if _compares_policies(result):
        found.append(f"The gap is from {lru} up to {opt}.")
    if any(row.get("stranded_tokens") for row in rows):
        found.append("Stranded tokens were cached behind a missing block, and so did not hit.")
    if _aims_at_the_tail(result):
        found.append("P90 and P99 are of the tokens that one request misses.")
    return found + say_labels(result.rules.get("labels", {}))


def _aims_at_the_tail(result: AnalysisResult) -> bool:
    labels = result.rules.get("labels", {})
    return any(labels.get(name, name).startswith(_FOR_THE_TAIL) for name in distinct(result["curves"], "policy"))


def _compares_policies(result: AnalysisResult) -> bool:
    return any(row["policy"] not in baselines(result) and row["gap_closed"] is not None for row in result["curves"])


def _curve_table(result: AnalysisResult) -> PageTable:
    rows, saved = result["curves"], ("Saved", "usd_saved")
    columns: list[Column] = ["policy", "size", "hit_ratio", ("Error", "hit_ratio_error", points)]
    if result.trace["kind"] == "prefix":
        columns.insert(2, ("Blocks", "capacity"))
        columns += [("Missed/output token", "miss_bytes_per_token"), "usd_per_mtok", saved]
    elif token_loop.has_tokens(result.trace):
        columns += token_loop.PER_TOKEN_COLUMNS
    else:
        columns += [("Bytes missed", "miss_bytes"), "miss_time_s", ("Cost", "usd"), saved]
    if _compares_policies(result):
        columns.append("gap_closed")
    if _aims_at_the_tail(result):
        columns += [("P90 missed", "missed_tokens_p90"), ("P99", "missed_tokens_p99")]
    columns += [column for column in _UNLESS_ZERO if any(row.get(column[1]) for row in rows)]
    rows = with_sizes_in_bytes(rows, [row["capacity_bytes"] for row in rows])
    return PageTable.of("Each policy and size", rows, columns)


def _winner_table(result: AnalysisResult) -> PageTable:
    columns: list[Column] = ["size", ("Winner", "policy"), "hit_ratio"]
    columns += [("Gap to opt closed", "gap_closed"), ("Saved over lru", "usd_saved_over_lru")]
    rows, sizes = result["winners"], {(row["policy"], row["size"]): row["capacity_bytes"] for row in result["curves"]}
    rows = with_sizes_in_bytes(rows, [sizes[row["policy"], row["size"]] for row in rows])
    return PageTable.of("The best online policy at each size", rows, columns, text_columns=2)


def focus_size(result: AnalysisResult) -> str:
    """The size at which details are shown: the cheapest, or else the middle one."""
    sizes = distinct(result["curves"], "size")
    return str(best["size"] if (best := result.summary["cheapest"]) else sizes[len(sizes) // 2])


def _group_tables(result: AnalysisResult) -> list[PageTable]:
    size, tables = focus_size(result), []
    for by in distinct(result["groups"], "by"):
        at_size = [row for row in result["groups"] if (row["by"], row["size"]) == (by, size)]
        policies, by_name = distinct(at_size, "policy"), dict[str | None, Row]()
        for row in at_size:
            names = {"name": "(none)" if row["name"] is None else row["name"], "total": row["total"]}
            by_name.setdefault(row["name"], names)[f"under {row['policy']}"] = row["hit_ratio"]
        columns: list[Column] = [(by.capitalize(), "name"), (result.rules["counts"].capitalize(), "total", spoken)]
        columns += [(policy, f"under {policy}", percent) for policy in policies]
        rows = list(by_name.values())
        title = f"Hit ratio by {by} at {size}" + f", the busiest {_GROUPS_SHOWN}" * (len(rows) > _GROUPS_SHOWN)
        tables.append(PageTable.of(title, rows[:_GROUPS_SHOWN], columns, whole=rows))
    return tables
