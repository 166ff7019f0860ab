"""The limits on latency that a plan must keep, and how far a replay is from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mrc.catalog.system import System


class Percentile(NamedTuple):
    measure: Literal["ttft", "tpot"]
    percent: int = 99
    class_name: str = "*"

    def __str__(self) -> str:
        return f"p{self.percent} {self.measure.upper()}" + f" of {self.class_name}" * (self.class_name != "*")


TTFT, TPOT = Percentile("ttft"), Percentile("tpot")
#: In seconds.
Latencies = Mapping[Percentile, float]
#: A replay's latencies are differences of late times.
_CLOCK_ROUNDING_S = 1e-6
#: Just above the floor, one chance meeting of two long prompts would otherwise look like a vast miss.
_LEAST_ROOM_SHARE = 0.3


def limits_of(system: System, ttft_p99_s: float | None = None, tpot_p99_s: float | None = None) -> Latencies:
    """The targets for the fleet, with those of the system's budgets."""
    wanted = [(TTFT, ttft_p99_s), (TPOT, tpot_p99_s)]
    for budget in system.budgets:
        for percent, ttft_s, tpot_s in (50, budget.p50_s, budget.tpot_p50_s), (99, budget.p99_s, budget.tpot_p99_s):
            wanted += [(Percentile("ttft", percent, budget.class_name), ttft_s)]
            wanted += [(Percentile("tpot", percent, budget.class_name), tpot_s)]
    limits: dict[Percentile, float] = {}
    for key, limit_s in wanted:
        if limit_s is not None:
            limits[key] = min(limit_s, limits.get(key, math.inf))
    return limits


def out_of_reach(floors_s: Latencies, limits: Latencies) -> list[Percentile]:
    return [key for key, limit_s in limits.items() if floors_s[key] > limit_s + _CLOCK_ROUNDING_S]


@dataclass(frozen=True, kw_only=True)
class Service:
    """How a replay served. It is apart from the targets, so one replay does for all of them."""

    #: Each is the worse of the whole trace and its busiest hour. Of a replay that was ended early, at least so much.
    latencies_s: Latencies
    #: The same on idle nodes with an unbounded cache.
    floors_s: Latencies
    is_overloaded: bool = False
    #: As `miss_factor`, for the budgets on the share of tokens that is computed again.
    recompute_factor: float = 0.0
    #: None for a replay that was ended early.
    duration_s: float | None = None

    def miss_factor(self, limits: Latencies) -> float:
        """The worst latency over its limit, both counted from the floor, as only that part differs between fleets."""
        if self.is_overloaded or out_of_reach(self.floors_s, limits):
            return math.inf
        factors = (over_floor(self.latencies_s[key], limit_s, self.floors_s[key]) for key, limit_s in limits.items())
        return max([self.recompute_factor, *factors])


def over_floor(value: float, limit: float, floor: float) -> float:
    """Over 1 only if the value is over the limit."""
    return 1 + (value - limit) / max(limit - floor, _LEAST_ROOM_SHARE * limit, _CLOCK_ROUNDING_S)
