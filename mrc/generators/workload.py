"""What the kinds of workload have in common."""

from typing import Annotated, NamedTuple

import pyarrow as pa
from msgspec import Meta

from mrc.generators.arrivals import ArrivalProcess, Arrivals
from mrc.generators.events import Event
from mrc.generators.keys import RecipeTable, Text
from mrc.generators.requests import GeneratedRequests
from mrc.generators.rng import Rng

#: Batches of about this many rows stay in the processor's cache, and still hide the cost of each NumPy call.
BATCH_ROWS = 1 << 16


Name = Annotated[Text, Meta(description="unique; seeds the workload, and is its requests' `class`")]
WorkloadArrivals = Annotated[Arrivals, Meta(description="when traffic arrives, such as { rate = 0.5 }")]


class TrafficScale(RecipeTable, frozen=True, kw_only=True):
    users: Annotated[float, Meta(ge=1e-6, le=10**9, description="multiplies all traffic")] = 1.0
    context: Annotated[float, Meta(ge=0.001, le=1000, description="multiplies prompt lengths and limits")] = 1.0


class WorkloadParams(NamedTuple):
    """What a recipe tells one of its workloads."""

    rng: Rng
    scale: TrafficScale
    end_s: float
    events: tuple[Event, ...]
    #: The workload's place among the recipe's `workloads`, from which it makes ids that no other has.
    place: int
    workloads: int

    def arrival_process(self, arrivals: Arrivals) -> ArrivalProcess:
        return ArrivalProcess(arrivals, self.scale.users, self.end_s, self.rng.named("arrivals"))

    def with_events(self, requests: GeneratedRequests) -> GeneratedRequests:
        for number, event in enumerate(self.events):
            requests = event.apply(requests, self.rng.named(f"event {number}"))
        return requests


class RowBatch(NamedTuple):
    """Rows in any order. No later batch of the same workload has a row before `complete_s`."""

    rows: pa.Table
    complete_s: float
