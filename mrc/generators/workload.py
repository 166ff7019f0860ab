"""What every kind of workload has and does."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import pyarrow as pa

from mrc.generators.arrivals import Arrivals, Clock
from mrc.generators.dice import Dice
from mrc.generators.events import Event
from mrc.generators.keys import Number, Table, key, text
from mrc.generators.requests import Requests
from mrc.trace import Trace

#: Batches of about this many rows stay in the processor's cache, and still hide the cost of each NumPy call.
BATCH_ROWS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Scale:
    users: float = key(Number(1e-6, 10**9), "multiplies every arrival rate and cohort", 1.0)
    context: float = key(Number(0.001, 1000), "multiplies every prompt length and context limit", 1.0)


class Setting(NamedTuple):
    """What a recipe tells one of its workloads."""

    dice: Dice
    scale: Scale
    end_s: float
    events: tuple[Event, ...]
    #: The workload's place among the recipe's `workloads`, from which it makes ids that no other has.
    place: int
    workloads: int

    def clock(self, arrivals: Arrivals) -> Clock:
        return Clock(arrivals, self.scale.users, self.end_s, self.dice.named("arrivals"))

    def with_events(self, requests: Requests) -> Requests:
        for number, event in enumerate(self.events):
            requests = event.apply(requests, self.dice.named(f"event {number}"))
        return requests


class Batch(NamedTuple):
    """Rows in any order. No later batch of the same workload has a row before `complete_s`."""

    rows: pa.Table
    complete_s: float


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    trace_type: ClassVar[type[Trace]]

    name: str = key(text, "a name for events and options to refer to, and the `class` of its requests")
    arrivals: Arrivals = key(Table(Arrivals), "a table that says when traffic arrives, such as { rate = 0.5 }")

    @property
    def rows_per_arrival(self) -> float:
        return 1

    def can_feel(self, event: Event) -> bool:
        """Whether the workload has the thing that `event` changes."""
        return False

    @abstractmethod
    def batches(self, setting: Setting) -> Iterator[Batch]: ...
