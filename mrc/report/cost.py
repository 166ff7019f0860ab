"""What `mrc cost` says."""

from mrc.analysis.calculator import CostResult
from mrc.report.analysis import describe_node
from mrc.report.formats import gibibytes, nanoseconds, percent, spoken, usd
from mrc.report.page import Page, labelled
from mrc.report.tables import Column, PageTable
from mrc.results import Row
from mrc.units import format_bytes, format_duration

_HEADLINES: list[Column] = [("Tokens of KV in GPU memory", "hbm_kv_tokens")]
_HEADLINES += [(f"{phase.capitalize()} per million tokens", f"{phase}_usd_per_mtok") for phase in ("prefill", "decode")]


def describe(result: CostResult) -> Page:
    state = f"KV: {result.kv_bytes_per_token:,} bytes a token"
    if result.fixed_bytes_per_sequence:
        state += f", plus {format_bytes(result.fixed_bytes_per_sequence)} a sequence"
    if result.kv_copies > 1:
        state += f". Tensor parallelism stores it {result.kv_copies:g} times in GPU memory"
    columns: list[Column] = [("Tier", "name"), ("Fetch time", "fetch_s"), ("$/GB-month", "usd_per_gb_month")]
    columns += [("$/Mtok-hour", "usd_per_mtok_hour")]
    columns += [("Worth keeping for", "break_even_s", lambda time_s: format_duration(time_s) if time_s else "never")]
    keeping = PageTable.of("Keeping that prompt for one more use", result["tiers"], columns)
    return Page(
        title="Cost of a token",
        subject=f"{result.model}: {spoken(result.parameters)} parameters, {spoken(result.active_parameters)} active",
        answers=[
            *_latency(result),
            f"{state}.",
            _room(result),
            f"At {result.context_tokens:,} tokens of context, prefill takes {format_duration(result.prefill_s)} and "
            f"costs {usd(result.prefill_usd_per_mtok)} per million tokens; decode costs "
            f"{usd(result.decode_usd_per_mtok)}.",
        ],
        tables=[_latency_table(result), _room_table(result), *_fit_tables(result["calibration"]), keeping],
        basis=f"Times and costs are modelled: {describe_node(result.assumptions)}.",
        headlines=labelled(result.to_dict(), _HEADLINES),
    )


def _room(result: CostResult) -> str:
    weights, tokens = f"Weights: {format_bytes(result.weight_bytes)}", f"{result.hbm_kv_tokens:,} tokens"
    if not result.assumptions["kv_tokens_given"]:
        room = f"room for about {tokens}" if result.hbm_kv_tokens else "no room for KV"
        return f"{weights}. Under {result.assumptions['engine']}, GPU memory has {room}."
    estimate = max(0, result.room["kv_bytes"]) // result.resident_kv_bytes_per_token
    return f"{weights}. GPU memory holds {tokens}, as given; the estimate is {estimate:,}."


def _room_table(result: CostResult) -> PageTable:
    room, gpus = result.room, result.assumptions["gpus"]
    parts = {
        "GPU memory": room["memory_bytes"],
        f"Left out by a memory share of {room['memory_share']:g}": -room["reserved_bytes"],
        **{f"Weights: {part.replace('_', ' ')}": -size for part, size in result.weight_parts.items()},
        "Weights repeated in each attention rank": result.weight_bytes - room["weight_bytes"],
        "Activations": -room["activation_bytes"],
        "Driver and communication": -room["runtime_bytes"],
        f"For KV, at {result.resident_kv_bytes_per_token:,} bytes a token": room["kv_bytes"],
    }
    rows = [{"part": part, "each": size / gpus, "all": size} for part, size in parts.items() if size]
    columns: list[Column] = [("Part", "part"), ("GiB a GPU", "each", gibibytes), ("GiB in all", "all", gibibytes)]
    return PageTable.of(f"Estimated room under {result.assumptions['engine']}", rows, columns)


def _latency(result: CostResult) -> list[str]:
    if result.effective_latency_ns is None or result.loaded_latency_ns is None:
        return []
    low_ns, high_ns = result.loaded_latency_ns.values()
    is_slower = high_ns > result.effective_latency_ns
    loaded = f", and {nanoseconds(low_ns)} to {nanoseconds(high_ns)} under load" if is_slower else ""
    return [f"Effective latency: {nanoseconds(result.effective_latency_ns)}{loaded}."]


def _latency_table(result: CostResult) -> PageTable:
    columns: list[Column] = [("Tier", "name"), "share"]
    columns += [("One access", "latency_ns"), ("Part", "part_ns")]
    return PageTable.of("Effective latency by tier", result["latency_parts"], columns)


def _fit_tables(rows: list[Row]) -> list[PageTable]:
    fitted = [(name.capitalize(), f"{name}_efficiency", percent) for name in ("compute", "attention", "memory", "link")]
    errors = [
        (f"{phase.capitalize()}, {label}", f"{name}_{phase}_error", percent)
        for label, name in (("before", "default"), ("held out", "held_out"))
        for phase in ("prefill", "decode")
    ]
    columns: list[Column] = ["gpu", "rows", *fitted, ("Per layer", "layer_overhead_s")]
    return [
        PageTable.of("Fitted shares of peak speed, and overhead", rows, columns),
        PageTable.of("Median error", rows, ["gpu", *errors]),
    ]
