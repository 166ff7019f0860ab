"""What a fleet costs under each way of counting."""

from typing import NamedTuple

from mrc.catalog.system import Accounting, Ownership
from mrc.pricing.node import Node

PROVISIONED, ELASTIC = "provisioned", "elastic"
RULES = {
    PROVISIONED: Accounting(),
    ELASTIC: Accounting(idle=False),
    "useful-work": Accounting(idle=False, failed_retries=False, wasted_speculation=False, billable="output"),
    "all-in": Accounting(warmup=True, billable="on-time"),
}
_HOURS_PER_YEAR = 8760


class NodeTime(NamedTuple):
    """Seconds of one node, summed over the fleet. Work is counted as if steps were always full."""

    prefill_s: float
    decode_s: float
    waiting_s: float
    failed_retries_s: float
    wasted_speculation_s: float
    #: All nodes for the scored part of the trace. None where its duration is unknown.
    provisioned_s: float | None
    warmup_s: float

    @property
    def useful_s(self) -> float:
        return self.prefill_s + self.decode_s + self.waiting_s

    def counted_s(self, rule: Accounting) -> float | None:
        losses = (self.failed_retries_s, rule.failed_retries), (self.wasted_speculation_s, rule.wasted_speculation)
        extra_s = self.warmup_s * rule.warmup
        if not rule.idle:
            return extra_s + self.useful_s + sum(time_s for time_s, counts in losses if counts)
        if self.provisioned_s is None:
            return None
        return extra_s + max(0.0, self.provisioned_s - sum(time_s for time_s, counts in losses if not counts))


class Overheads(NamedTuple):
    """Dollars that every rule counts. Those that go by time are None where the duration is unknown."""

    network: float | None
    memory: float | None
    storage: float | None
    wear: float | None


def dollars_by_part(
    node: Node, ownership: Ownership | None, node_s: float | None, overheads: Overheads
) -> dict[str, float | None]:
    """A rented GPU's price includes its power."""
    if ownership is None:
        per_gpu_hour = {"gpu_rental": node.gpu.usd_per_hour, "power": 0.0}
    else:
        per_gpu_hour = {
            "gpu_depreciation": ownership.usd_per_gpu / (ownership.years * _HOURS_PER_YEAR),
            "power": node.gpu.watts / 1000 * ownership.power_factor * ownership.usd_per_kwh,
        }
    gpus = {
        part: None if node_s is None else price * node.gpu_count * node_s / 3600 for part, price in per_gpu_hour.items()
    }
    return gpus | overheads._asdict()


def total_usd(parts: dict[str, float | None]) -> float | None:
    return None if None in parts.values() else sum(amount or 0.0 for amount in parts.values())
