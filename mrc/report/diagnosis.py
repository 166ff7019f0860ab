"""What the report of `mrc diagnose` says."""

from mrc.diagnosis.result import DiagnosisResult
from mrc.report.analysis import describe_node, describe_subject
from mrc.report.formats import count, percent, spoken, usd
from mrc.report.page import Headline, Note, Page, Section, listed
from mrc.report.tables import Column, PageTable
from mrc.results import Row
from mrc.units import format_duration, format_number

COLD = "cold misses"
_PAYS = {
    "policy": "a better policy can pay, and a better layout cannot",
    "layout": "keeping and fetching neighbours together can pay, and a better policy cannot",
    "hybrid": "both a better policy and keeping neighbours together can pay, as in extent-lru",
    "neither": "neither a better policy nor a better layout has much to gain",
}


def describe(result: DiagnosisResult) -> Page:
    unit = result.rules["counts"].split()[-1]
    rows = [row | {"verdict": _verdict(row)} for row in result["checked"]]
    if cold := result.cold_misses:
        rows.append({"kind": COLD, "verdict": "no remedy", "tokens_lost": cold["tokens"]})
    columns: list[Column] = [("Cause", "kind"), "verdict", (f"{unit.capitalize()} lost", "tokens_lost", spoken)]
    columns.append(("With an oracle", "oracle_tokens", spoken))
    node, locality = describe_node(result.assumptions), Section("Locality", _locality(result.locality))
    return Page(
        title="Why the cache misses",
        subject=describe_subject(result.trace, result.rules),
        answers=[*_lead(result, unit), *_observed(result.observed)],
        tables=[PageTable.of("Every cause", rows, columns, text_columns=2)],
        basis=(
            "A loss is what its remedy gains in a replay, so losses may overlap. An oracle removes the cause whole. "
            f"Dollars are modelled, elastic GPU time: {node}."
        ),
        headlines=_headlines(result),
        sections=[findings_section("Findings", result["findings"], unit)._replace(is_answer=True), locality],
    )


def findings_section(title: str, findings: list[Row], unit: str = "tokens", *, remedies: bool = True) -> Section:
    notes = []
    for rank, row in enumerate(findings, 1):
        paragraphs = [row["message"], *[f"Remedy: {row['remedy']}"] * remedies]
        if row.get("after"):
            paragraphs.append(f"It gains that only together with the remedy for {listed(row['after'])}.")
        if text := row.get("text"):
            values = ", ".join(map(repr, text["values"]))
            paragraphs.insert(1, f"After {text['before']!r} come such as {values}, then {text['after']!r}.")
        notes.append(Note(f"{rank}. {row['kind']}: {_loss(row, unit)}", paragraphs))
    return Section(title, notes)


def _loss(row: Row, unit: str) -> str:
    text = f"{'up to ' * row['is_upper_bound']}{spoken(row['tokens_lost'])} {unit} ({percent(row['share'] or 0)})"
    if row["usd"]:
        text += f", {usd(row['usd'])}" if row["usd_per_month"] is None else f", {usd(row['usd_per_month'])} a month"
    return text + (f", since {format_duration(row['since_s'])} in" if row.get("since_s") else "")


def _verdict(row: Row) -> str:
    verdicts = {None: "does not apply", 0: "not seen"}
    return "found" if row["raised"] else verdicts.get(row["oracle_tokens"] or row["tokens_lost"], "too small")


def _lead(result: DiagnosisResult, unit: str) -> list[str]:
    findings, cold = result["findings"], result.cold_misses
    if result.hit_ratio is None or cold is None:
        fell = [f"The reported hits fell: {_loss(row, unit)}." for row in findings]
        return [*fell, "The log has no usable prompts, so it cannot show why tokens miss. Log prompts or block hashes."]
    inputs = "prompts" if unit == "tokens" else "keys"
    state = (
        f"The system hits {percent(result.hit_ratio)} of {result.rules['counts']}; with these "
        f"{inputs}, an unbounded cache would hit {percent(result.ceiling_hit_ratio)}."
    )
    if result.mended_hit_ratio != result.hit_ratio:
        state += f" With the remedies, the system hits {percent(result.mended_hit_ratio)}."
    unavoidable = f"{spoken(cold['tokens'])} {unit} ({percent(cold['share'] or 0)}) that were never seen before"
    if not findings:
        return ["Nothing stands out: no remedy gains much.", state, f"Cold misses are {unavoidable}."]
    top = f"{findings[0]['kind']}: {_loss(findings[0], unit)}"
    if cold["tokens"] > findings[0]["tokens_lost"]:
        return [f"The largest avoidable cause of misses is {top}.", f"Cold misses are larger: {unavoidable}.", state]
    return [f"The largest cause of misses is {top}.", state, f"Cold misses are {unavoidable}."]


def _observed(observed: Row | None) -> list[str]:
    if observed is None:
        return []
    found = [] if observed["hit_ratio"] is None else [f"The engine reported hitting {percent(observed['hit_ratio'])}."]
    if observed["requests_per_s"] is not None:
        peak_per_s = observed["peak_requests_per_s"]
        peak = "" if peak_per_s is None else f" ({format_number(peak_per_s)} in the busiest minute)"
        tokens = f"{count(observed['input_tokens_per_s'])} input and {count(observed['output_tokens_per_s'])} output"
        found.append(f"Load: {format_number(observed['requests_per_s'])} requests/s{peak}, {tokens} tokens/s.")
    if observed["usd_per_mtok"] is not None:
        hits = "With no hits" if observed["hit_ratio"] is None else "At the reported hits"
        found.append(f"{hits}, the work costs {usd(observed['usd_per_mtok'])} per million tokens.")
    return [" ".join(found)]


def _headlines(result: DiagnosisResult) -> list[Headline]:
    shares = {
        "Hit ratio": result.hit_ratio,
        "Reported by the engine": (result.observed or {}).get("hit_ratio"),
        "With the remedies": result.mended_hit_ratio if result.mended_hit_ratio != result.hit_ratio else None,
        "Cold misses": result.cold_misses and result.cold_misses["share"],
    }
    found = [Headline(label, percent(share)) for label, share in shares.items() if share is not None]
    priced = [row for row in result["findings"] if row["usd_per_month"] and not row["is_upper_bound"]]
    for row in priced[:1]:
        found.append(Headline(f"Lost to {row['kind']}", f"{usd(row['usd_per_month'])} a month", "in elastic GPU time"))
    return found


def _locality(found: Row | None) -> list[Note]:
    if found is None or found["reuse_distance_p50"] is None:
        return []
    paragraphs = [
        f"In time: half of the reuses come within {found['reuse_distance_p50']} of other data, and 90% within "
        f"{found['reuse_distance_p90']}. Foresight would save {percent(found['policy_gain'] or 0)} of LRU's "
        "misses at this size."
    ]
    if found["mean_run"] is not None:
        paragraphs.append(
            f"In space: sequential runs are {format_number(found['mean_run'])} entries long on average, "
            f"{percent(found['extent_use'] or 0)} of a fetched extent of {found['extent_entries']} gets used, and "
            f"{percent(found['prefetch_accuracy'] or 0)} of sequential prefetches do."
        )
    return [Note(f"Here {_PAYS[found['pays']]}.", [*paragraphs, found["note"]])]
