"""What `mrc cost` says."""

from mrc.report.analysis import describe_node
from mrc.report.page import Column, Page, Table, spoken, usd
from mrc.studies.result import Result
from mrc.units import format_bytes, format_duration


def describe(result: Result) -> Page:
    state = f"KV: {result.kv_bytes_per_token:,} bytes a token"
    if result.fixed_bytes_per_sequence:
        state += f", plus {format_bytes(result.fixed_bytes_per_sequence)} a sequence"
    if result.kv_copies > 1:
        state += f". Tensor parallelism stores it {result.kv_copies:g} times in GPU memory"
    columns: list[Column] = [
        ("Tier", "name", str),
        ("Fetch time", "fetch_s", format_duration),
        ("$/GB-month", "usd_per_gb_month", usd),
        ("$/Mtok-hour", "usd_per_mtok_hour", usd),
        (
            "Worth keeping for",
            "break_even_s",
            lambda duration_s: format_duration(duration_s) if duration_s else "never",
        ),
    ]
    return Page(
        title="Cost of a token",
        subject=f"{result.model}: {spoken(result.parameters)} parameters, {spoken(result.active_parameters)} active",
        answers=[
            f"{state}.",
            f"Weights: {format_bytes(result.weight_bytes)}, leaving GPU memory for {result.hbm_kv_tokens:,} tokens.",
            f"At {result.context_tokens:,} tokens of context, prefill takes {format_duration(result.prefill_s)} and "
            f"costs {usd(result.prefill_usd_per_mtok)} per million tokens; decode costs "
            f"{usd(result.decode_usd_per_mtok)}.",
        ],
        tables=[Table.of("Keeping that prompt for one more use", result["tiers"], columns)],
        basis=f"Times and costs are modelled: {describe_node(result['assumptions'])}.",
        warnings=result["warnings"],
    )
