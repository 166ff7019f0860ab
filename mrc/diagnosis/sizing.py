"""The tier to grow for more hits, and the smallest round size of it that gives them."""

from bisect import bisect_left
from contextlib import suppress

from mrc.diagnosis.variant import Change, Variant
from mrc.errors import MrcError
from mrc.units import format_bytes

_OFFLOAD_TIER = "dram"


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
