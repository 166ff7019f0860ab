"""From what a fleet used to dollars. Only this file multiplies by a price of hardware.

A new cost is one more entry in `_gpu_hour_prices` if it goes by GPU time, and otherwise in `_other_parts`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from mrc.catalog import Gpu, Link, Tier
from mrc.catalog.system import Accounting, Ownership
from mrc.pricing.node import GB, HOURS_PER_MONTH, Node
from mrc.pricing.tiers import Traffic
from mrc.results import Row, ratio

PROVISIONED, ELASTIC = Accounting(), Accounting(idle=False)
RULES = {
    "provisioned": PROVISIONED,
    "elastic": ELASTIC,
    "useful-work": Accounting(idle=False, failed_retries=False, wasted_speculation=False, billable="output"),
    "all-in": Accounting(warmup=True, billable="on-time"),
}
#: The parts that follow the price of a GPU, and those that follow the prices of tiers.
_GPU_PARTS, _TIER_PARTS = ("gpu_rental", "gpu_depreciation", "power"), ("memory", "storage", "wear")
_HOURS_PER_YEAR = 8760
# More than a sum of floats can gain, so that its parts never add up to over the whole.
_ROUNDING = 1e-12

#: Dollars by what they pay for. None where that is unknown.
Parts = dict[str, float | None]


class NodeTime(NamedTuple):
    """Seconds of one node, summed over the fleet. Work is counted as if iterations were always full."""

    prefill_s: float = 0.0
    decode_s: float = 0.0
    waiting_s: float = 0.0
    failed_retries_s: float = 0.0
    wasted_speculation_s: float = 0.0
    #: All nodes for the scored part of the trace. None where its duration is unknown.
    provisioned_s: float | None = None
    warmup_s: float = 0.0

    @property
    def useful_s(self) -> float:
        return self.prefill_s + self.decode_s + self.waiting_s

    def within(self, spent_s: float) -> "NodeTime":
        """The same work in no more time. Fetches overlap with computing first, and then batches are larger."""
        parts, room_s = {}, spent_s * (1 - _ROUNDING)
        for name in ("prefill_s", "failed_retries_s", "wasted_speculation_s", "decode_s", "waiting_s"):
            parts[name] = min(getattr(self, name), room_s)
            room_s -= parts[name]
        return self._replace(**parts)

    def counted_s(self, rule: Accounting) -> float | None:
        losses = (self.failed_retries_s, rule.failed_retries), (self.wasted_speculation_s, rule.wasted_speculation)
        extra_s = self.warmup_s * rule.warmup
        if not rule.idle:
            return extra_s + self.useful_s + sum(time_s for time_s, counts in losses if counts)
        if self.provisioned_s is None:
            return None
        return extra_s + max(0.0, self.provisioned_s - sum(time_s for time_s, counts in losses if not counts))


class TierUsage(NamedTuple):
    tier: Tier
    #: What is paid for, over all its instances.
    capacity_bytes: float
    traffic: Traffic = Traffic()


class LinkUsage(NamedTuple):
    link: Link
    traffic: Traffic
    #: How many of them are rented by the hour, on average. One cache, priced apart from any fleet, rents none.
    rented: float = 0


@dataclass(frozen=True)
class Bill:
    """What the scored part of a trace used, and what that costs."""

    node: Node
    time: NodeTime
    tiers: Sequence[TierUsage] = ()
    links: Sequence[LinkUsage] = ()
    #: How long tiers and links are rented. None where their rent cannot be known.
    duration_s: float | None = 0.0
    input_tokens: float = 0
    output_tokens: float = 0
    #: Which of the GPU time is paid for.
    rule: Accounting = ELASTIC
    #: None for rented GPUs.
    ownership: Ownership | None = None

    @property
    def gpu_hours(self) -> float | None:
        return ratio(self.time.counted_s(self.rule), 3600 / self.node.gpu_count)

    @cached_property
    def parts(self) -> Parts:
        node_s, prices = self.time.counted_s(self.rule), _gpu_hour_prices(self.node.gpu, self.ownership).items()
        gpus = {part: None if node_s is None else price * self.node.gpu_count * node_s / 3600 for part, price in prices}
        return gpus | _other_parts(self)

    @property
    def usd(self) -> float | None:
        return None if None in self.parts.values() else self.usd_at()

    def usd_at(self, gpu_factor: float = 1, tier_factor: float = 1) -> float:
        """The known parts, were GPUs and tiers so many times as dear."""
        factors = dict.fromkeys(_GPU_PARTS, gpu_factor) | dict.fromkeys(_TIER_PARTS, tier_factor)
        return sum((usd or 0.0) * factors.get(part, 1) for part, usd in self.parts.items())

    def per_mtok(self, tokens: float) -> float | None:
        return ratio(self.usd, tokens / 1e6)

    @property
    def usd_per_mtok(self) -> float | None:
        return self.per_mtok(self.input_tokens + self.output_tokens)

    @property
    def usd_per_output_mtok(self) -> float | None:
        return self.per_mtok(self.output_tokens)

    @property
    def usd_per_month(self) -> float | None:
        return per_month(self.usd, self.duration_s)

    def totals(self) -> Row:
        return {"usd": self.usd, "usd_per_mtok": self.usd_per_mtok, "usd_per_output_mtok": self.usd_per_output_mtok}

    def by_activity(self) -> Parts:
        """An elastic bill as `analyze` splits it. What is neither GPU time, rent nor wear counts as a fee."""
        prices, parts = _gpu_hour_prices(self.node.gpu, self.ownership), self.parts
        usd_per_s = self.node.gpu_count * sum(prices.values()) / 3600
        return {
            "prefill_usd": self.time.prefill_s * usd_per_s,
            "decode_usd": self.time.decode_s * usd_per_s,
            "waiting_usd": self.time.waiting_s * usd_per_s,
            "rent_usd": None if parts["memory"] is None else parts["memory"] + (parts["storage"] or 0.0),
            "wear_usd": parts["wear"],
            "fees_usd": sum(usd or 0.0 for part, usd in parts.items() if part not in (*prices, *_TIER_PARTS)),
        }

    def by_price(self) -> dict[str, float]:
        """The total is `gpu_hours` times the GPU's price, plus `gb_months` times the first tier's, plus `other_usd`."""
        first, *others = self.tiers

        def usd(gpu_price: float, tier_price: float) -> float:
            node = replace(self.node, gpu=msgspec.structs.replace(self.node.gpu, usd_per_hour=gpu_price))
            tier = msgspec.structs.replace(first.tier, usd_per_gb_month=tier_price)
            return replace(self, node=node, tiers=[first._replace(tier=tier), *others]).usd_at()

        return {"gpu_hours": usd(1, 0) - usd(0, 0), "gb_months": usd(0, 1) - usd(0, 0), "other_usd": usd(0, 0)}


def per_month(usd: float | None, duration_s: float | None) -> float | None:
    return ratio(usd, (duration_s or 0) / 3600 / HOURS_PER_MONTH)


def usd_per_gpu_hour(gpu: Gpu, ownership: Ownership | None) -> float:
    return sum(_gpu_hour_prices(gpu, ownership).values())


def _gpu_hour_prices(gpu: Gpu, ownership: Ownership | None) -> dict[str, float]:
    """A rented GPU's price includes its power."""
    if ownership is None:
        return {"gpu_rental": gpu.usd_per_hour, "power": 0.0}
    return {
        "gpu_depreciation": ownership.usd_per_gpu / (ownership.years * _HOURS_PER_YEAR),
        "power": gpu.watts / 1000 * ownership.power_factor * ownership.usd_per_kwh,
    }


def _other_parts(bill: Bill) -> Parts:
    tiers, duration_s = bill.tiers, bill.duration_s or 0.0
    rents_usd = [(tier.path, _rent_usd(tier, capacity_bytes, duration_s)) for tier, capacity_bytes, _ in tiers]
    parts: Parts = {
        "network": float(sum(_link_usd(usage, duration_s) for usage in bill.links)),
        "memory": sum((usd for path, usd in rents_usd if path != "storage"), 0.0),
        "storage": sum((usd for path, usd in rents_usd if path == "storage"), 0.0),
        "wear": sum((_wear_usd(usage, duration_s) for usage in tiers), 0.0),
    }
    if bill.duration_s is None:
        parts |= dict.fromkeys(parts if any(usage.rented for usage in bill.links) else _TIER_PARTS)
    return parts


def _rent_usd(tier: Tier, capacity_bytes: float, duration_s: float) -> float:
    assert tier.usd_per_gb_month is not None
    return tier.usd_per_gb_month * capacity_bytes / GB * duration_s / (3600 * HOURS_PER_MONTH)


def _wear_usd(usage: TierUsage, duration_s: float) -> float:
    """The rent of the further drives that writing beyond the rated endurance uses up."""
    tier, capacity_bytes, traffic = usage
    if tier.rated_drive_writes_per_day is None:
        return 0.0
    worn_usd = _rent_usd(tier, traffic.written_bytes, 86400 / tier.rated_drive_writes_per_day)
    return max(0.0, worn_usd - _rent_usd(tier, capacity_bytes, duration_s))


def _link_usd(usage: LinkUsage, duration_s: float) -> float:
    link, traffic, rented = usage
    by_count = traffic.reads * link.usd_per_thousand_reads + traffic.writes * link.usd_per_thousand_writes
    by_volume = traffic.read_bytes * link.usd_per_gb_read + traffic.written_bytes * link.usd_per_gb_written
    return by_count / 1000 + by_volume / GB + link.usd_per_link_hour * (rented * duration_s / 3600)
