"""Effective latency: the sum over tiers of each one's share of the hits times its latency."""

from collections.abc import Sequence
from typing import Any

from mrc.catalog import Tier


def effective_latency(tiers: Sequence[Tier], shares: Sequence[float]) -> dict[str, Any]:
    """The total with each tier's part, and the range that it takes on loaded links."""
    parts: list[dict[str, Any]] = []
    for tier, share in zip(tiers, shares, strict=True):
        low_s, high_s = (tier.latency_s + sum(added) for added in zip(*tier.loaded_ranges_s, strict=True))
        times = {"latency_ns": tier.latency_s, "part_ns": share * tier.latency_s}
        times |= {"loaded_low_ns": low_s, "loaded_high_ns": high_s}
        parts.append({"name": tier.name, "share": share} | {key: _ns(time_s) for key, time_s in times.items()})
    low_ns, high_ns = (sum(part["share"] * part[f"loaded_{end}_ns"] for part in parts) for end in ("low", "high"))
    return {
        "effective_latency_ns": round(sum(part["part_ns"] for part in parts), 6),
        "loaded_latency_ns": {"low": round(low_ns, 6), "high": round(high_ns, 6)},
        "latency_parts": parts,
    }


def _ns(time_s: float) -> float:
    return round(time_s * 1e9, 6)
