"""A planned fleet in words."""

from collections.abc import Mapping
from typing import Any

from mrc.planning.result import FleetRow
from mrc.report.page import counted, listed
from mrc.units import format_duration

_USUAL = {"policy": "lru", "write": "write-through"}


def storage_of(fleet: FleetRow) -> str:
    def named(tier: Mapping[str, Any]) -> str:
        unusual = [tier[field] for field, usual in _USUAL.items() if tier[field] not in (None, usual)]
        unusual += [f"TTL {format_duration(tier['ttl_s'])}"] if tier["ttl_s"] else []
        each = " each" if tier["instances"] > 1 else ""
        return f"{tier['size']} of {tier['name']}{each}" + (f" ({', '.join(unusual)})" if unusual else "")

    return listed([named(tier) for tier in fleet["tiers"] if tier["name"] != "hbm"] or ["HBM only"])


def _layout_words(fleet: FleetRow) -> list[str]:
    words = [f"DP attention {fleet['attention_dp']}"] * (fleet["attention_dp"] > 1)
    words += [f"EP {fleet['expert_parallel']}"] * (fleet["expert_parallel"] > 1)
    return words + [f"{fleet['kv_bits']:g}-bit KV"] * (fleet["kv_bits"] < 16)


def replica_of(fleet: FleetRow) -> str:
    words = _layout_words(fleet)
    return f"{fleet['gpus']} x {fleet['gpu']}" + f" ({', '.join(words)})" * bool(words)


def fleet_of(fleet: FleetRow) -> str:
    nodes, prefill_nodes, ranks = fleet["nodes"], fleet["prefill_nodes"], fleet["prefill_attention_dp"] or 1
    text = f"{counted(nodes, 'node')} of {replica_of(fleet)}"
    if prefill_nodes:
        parallel = (
            f" (DP attention {ranks})" if ranks > 1 else " (tensor-parallel attention)" * (fleet["attention_dp"] > 1)
        )
        text += f" to decode and {prefill_nodes:,} of {fleet['prefill_gpus']}{parallel} to prefill"
    is_routed = max(nodes, prefill_nodes, fleet["attention_dp"]) > 1
    return f"{text}, {storage_of(fleet)}" + f", {fleet['router']} routing" * is_routed


def model_error(expected: Mapping[str, Any]) -> str:
    if not expected["is_measured"]:
        return "Nothing like it was measured on real GPUs."
    ttft, tpot = (f"{expected[f'{measure}_median_error']:.0%}" for measure in ("ttft", "tpot"))
    return f"Median error on real GPUs: {ttft} in TTFT, {tpot} in TPOT."


def latency_of(row: Mapping[str, Any], prefix: str = "") -> str:
    """Its two p99s."""
    ttft, tpot_s = format_duration(row[f"{prefix}ttft_p99_s"]), row[f"{prefix}tpot_p99_s"]
    return f"a p99 TTFT of {ttft}" + (f" and a p99 TPOT of {format_duration(tpot_s)}" if tpot_s else "")
