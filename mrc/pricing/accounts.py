"""The floor of a fleet's cost, as the search of a plan asks for it."""

from typing import NamedTuple

from mrc.catalog.system import Ownership
from mrc.pricing.node import Node

_HOURS_PER_YEAR = 8760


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
