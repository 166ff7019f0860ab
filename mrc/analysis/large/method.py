"""What streaming and sampling are given, and what they find."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mrc.analysis.costs import Hardware, ObjectTariff, PrefixTariff
from mrc.analysis.large.breakdown import Breakdown
from mrc.analysis.large.timeline import Timeline
from mrc.curves.lru import Curve
from mrc.policies.spec import PolicySpec
from mrc.replay.capacities import Capacity, Scale
from mrc.results import Row


class Job(NamedTuple):
    timeline: Timeline
    hardware: Hardware
    #: With the baselines.
    choices: list[PolicySpec]
    seed: int
    threads: int | None
    debug: bool


class BoundedCurve(NamedTuple):
    """LRU's hits, which one pass gives from some capacity up."""

    curve: Curve
    smallest_exact: float = 0

    def is_exact(self, capacity: int) -> bool:
        return capacity >= self.smallest_exact


@dataclass
class Findings:
    tariff: PrefixTariff | ObjectTariff
    no_cache: Row
    #: By policy, a row for each size.
    rows: dict[str, list[Row]]
    #: In the unit of the first size.
    lru: BoundedCurve
    #: Fields of the result's `trace`.
    counts: Row
    #: For each size, a breakdown and its column there.
    breakdowns: list[tuple[Breakdown, int]] = field(default_factory=list)
    #: Fields of the result's `method`.
    details: Row = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    shows_no_sharing: bool = False


class Method(Protocol):
    """It has read enough of the trace to know its working set."""

    @property
    def scale(self) -> Scale: ...

    def default_sizes(self) -> list[Capacity]: ...
    def measure(self, capacities: list[Capacity]) -> Findings: ...
