"""The round size of a tier, and the round TTL, that give more hits."""

from bisect import bisect_left
from contextlib import suppress
from math import ceil

from mrc.curves.lifetimes import ttl_keeping_s
from mrc.diagnosis.variant import Change, Variant
from mrc.errors import MrcError
from mrc.units import format_bytes, format_duration

_OFFLOAD_TIER = "dram"
#: Of the reuses that came too late, those that the advised TTL outlasts.
_OUTLASTED_SHARE = 0.95


class Growth:
    """The last cache grows. Where that is the GPU's own memory, which cannot, KV gets DRAM behind it."""

    def __init__(self, variant: Variant) -> None:
        layout = variant.run.layout
        last = [tier for tier in layout.tiers if tier.capacity][-1]
        assert last.capacity is not None
        self._variant, scale = variant, layout.scale
        self.is_new = bool(layout.work) and last.hardware.is_in_gpu
        self.is_new &= all(tier.name != _OFFLOAD_TIER for tier in layout.tiers)
        self.tier = _OFFLOAD_TIER if self.is_new else last.name
        in_bytes = bool(layout.work) or layout.params.in_bytes
        held = (last.capacity.size_bytes if in_bytes else last.capacity.amount) or 1
        # Ranks may split a tier or each keep a copy, and a tier may repeat what the one above it holds.
        most = (
            2
            * layout.node.gpu_count
            * max(held, (scale.working_set_bytes or 0) if in_bytes else scale.distinct_entries)
        )
        amounts = sorted(step << power for step in (2, 3) for power in range(most.bit_length()))
        amounts = [amount for amount in amounts if amount > held // (1 + 3 * self.is_new)]
        self._sizes = [format_bytes(amount).replace(" ", "") if in_bytes else str(amount) for amount in amounts]

    def to(self, size: str) -> Change:
        return Change({"tier": (f"{self.tier}={size}",)})

    @property
    def unbounded(self) -> Change:
        return self.to(self._sizes[-1])

    def size_for(self, hits: float) -> str:
        def is_enough(size: str) -> bool:
            with suppress(MrcError):
                return self._variant.changed(self.to(size)).hits >= hits
            return False

        return self._sizes[bisect_left(self._sizes, True, hi=len(self._sizes) - 1, key=is_enough)]


class LongerTtl:
    def __init__(self, variant: Variant, ttls_s: dict[str, float]) -> None:
        self._ttls_s, self._is_by_tier = ttls_s, any(tier.ttl_s for tier in variant.system.tiers)
        reuses = variant.simulator.runner.reuse().reuses()
        is_late = reuses.age_us >= min(ttls_s.values()) * 1e6
        worth = None if reuses.worth is None else reuses.worth[is_late]
        needed_s = ttl_keeping_s(reuses._replace(age_us=reuses.age_us[is_late], worth=worth), _OUTLASTED_SHARE)
        unit_s = next((unit_s for unit_s in (86400, 3600, 60) if needed_s > 2 * unit_s), 1)
        needed_s = ceil(needed_s / unit_s) * unit_s
        self.has_late_reuses, self.enough = bool(is_late.any()), self.to(needed_s)
        self.message = f"Entries expire after {format_duration(max(ttls_s.values()))}, before their next use."
        self.advice = f"Raise the TTL to {format_duration(needed_s)}"

    @classmethod
    def of(cls, variant: Variant) -> "LongerTtl | None":
        """None if nothing expires."""
        system = variant.system
        ttls_s = {tier.name: ttl_s for tier in system.tiers if (ttl_s := tier.ttl_s or system.ttl_s)}
        return cls(variant, ttls_s) if ttls_s else None

    def to(self, needed_s: int) -> Change:
        if not self._is_by_tier:
            return Change({"ttl": needed_s})
        return Change(
            {"tier": [f"{name},ttl_s={needed_s}" for name, ttl_s in self._ttls_s.items() if ttl_s < needed_s]}
        )
