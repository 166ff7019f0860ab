"""What an analysis must say of its policies, and of a trace that shows no sharing."""

from collections.abc import Iterable
from typing import Any

from mrc.policies.spec import OPT, PolicySpec
from mrc.replay.capacities import Capacity, Scale
from mrc.replay.scoring import Rules

_NO_HIT_RATE = "no hit rate can be known"
_KNOWN_WITHOUT_SHARING = ("policy", "size", "capacity", "capacity_unit", "capacity_bytes", "total")


def policy_rules(choices: list[PolicySpec]) -> dict[str, str]:
    described = {}
    for choice in choices:
        if not choice.layers:
            described[OPT] = "offline; may bypass the newcomer; bounds the hits, not the dollars"
        elif choice.layers[0].name == "belady":
            described["belady"] = "offline; always admits"
        elif choice.is_engine:
            described["engines"] = "their own rules: the last prompt token is always computed"
    return described


def bound_warnings(choices: list[PolicySpec], rules: Rules, scale: Scale, capacities: list[Capacity]) -> list[str]:
    if all(choice.layers for choice in choices):
        return []
    if rules.partial_block:
        return ["With --partial-block, opt is approximate: it counts a short block like a full one when choosing."]
    if scale.entry_bytes is None and any(capacity.in_bytes for capacity in capacities):
        return ["Sizes differ, so opt in bytes is a proven bound on hits (PFOO-L or tighter), not a schedule."]
    return []


def without_hits(document: dict[str, Any], inherited: Iterable[str]) -> dict[str, Any]:
    """A log of lengths alone hits nothing in the model, which says nothing about the real traffic."""
    if not any(_NO_HIT_RATE in warning for warning in inherited):
        document["warnings"].append(
            f"The log has lengths but shows no sharing, so {_NO_HIT_RATE}. Log prompts or block hashes, or model the "
            "sharing with `mrc synth --like`."
        )
    document["summary"] |= {"ceiling_hits": None, "ceiling_hit_ratio": None, "cheapest": None}
    document["over_time"] |= {"unbounded": None, "windows": []}
    curves = [
        {field: value if field in _KNOWN_WITHOUT_SHARING else None for field, value in row.items()}
        for row in document["curves"]
    ]
    return document | {"curves": curves, "winners": [], "winner_changes": [], "groups": [], "lru_curve": []}
