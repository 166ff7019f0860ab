"""A recipe: the workloads and events that make up a trace. It is a stored format, so keys are only ever added."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, field

from mrc.errors import MrcError, unknown_name
from mrc.generators.conversations import Conversations
from mrc.generators.decode import Decode
from mrc.generators.events import AnyEvent, Event
from mrc.generators.keys import LONGEST_S, Document, Period, RecipeTable, Text
from mrc.generators.moe import Moe
from mrc.generators.objects import Objects
from mrc.generators.rng import Rng
from mrc.generators.token_loop import ModelWorkload
from mrc.generators.workload import TrafficScale, WorkloadParams
from mrc.options.tables import as_struct, impossible
from mrc.trace import ObjectTrace, PrefixTrace, Trace

RECIPE_VERSION = 1
DEFAULT_KIND = "conversations"
_MOST_ROWS, _MOST_UNRECORDED_ROWS, _MOST_RATE_CHANGES, _MOST_DRAWS_PER_TOKEN = 10**11, 10**9, 10**9, 1 << 26

Workload = Conversations | Objects | Moe | Decode
RowCount = Annotated[int, Meta(ge=1, le=_MOST_ROWS)]
BlockTokens = Annotated[int, Meta(ge=1, le=2**20)]


class Recipe(RecipeTable, frozen=True, kw_only=True):
    version: Annotated[int, Meta(ge=1, le=RECIPE_VERSION, description="format; later releases read it")] = 1
    summary: Annotated[Text | None, Meta(description="a line for people")] = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1, description="same seed, same trace")] = 0
    duration_s: Annotated[Period | None, Meta(description="length in time")] = None
    requests: Annotated[RowCount | None, Meta(description="length in rows, instead")] = None
    hash_block_tokens: Annotated[BlockTokens | None, Meta(description="mimic a log hashed at this block size")] = None
    scale: Annotated[TrafficScale, Meta(description="multipliers")] = TrafficScale()
    workloads: Annotated[tuple[Workload, ...], Meta(description="add a [[workload]] table")] = field(name="workload")
    events: Annotated[tuple[AnyEvent, ...], Meta(description="changes to prompts")] = field(default=(), name="event")

    def __post_init__(self) -> None:
        if self.token_loop and len(self.workloads) > 1:
            raise MrcError("a moe or decode workload is one model at work, and must be the only one of its recipe.")
        if self.token_loop and self.duration_s is not None:
            raise MrcError("a moe or decode trace has no times, so no duration. Set tokens, or give requests.")
        if not self.token_loop and (self.duration_s is None) == (self.requests is None):
            raise MrcError('give exactly one of duration (such as "4h") and requests.')
        names = [workload.name for workload in self.workloads]
        if not names:
            raise MrcError("workload is empty: add a [[workload]] table.")
        for number, workload in enumerate(self.workloads, 1):
            if workload.name in names[: number - 1]:
                raise impossible(f"workload[{number}].name", workload.name, "unique", f"{workload.name}-{number}")
            if type(workload) is not type(self.workloads[0]):
                raise MrcError(f"workload[{number}].kind: one trace cannot hold both requests and objects.")
        if len({each.size_bytes is None for each in self.workloads if isinstance(each, Objects)}) > 1:
            raise MrcError("size_bytes must be given in every workload or in none.")
        if self.hash_block_tokens and self.trace_type.kind != "prefix":
            raise MrcError("hash_block_tokens is for conversations: objects have no blocks.")
        for number, event in enumerate(self.events, 1):
            self._check_event(event, f"event[{number}]", names)
        self._check_size()

    def _check_size(self) -> None:
        """Refuse what would run for hours, since a slip in a rate is the likelier cause."""
        if loop := self.token_loop:
            draws, token_rows, _ = loop.extent(self.scale)
            if draws > (most := _MOST_DRAWS_PER_TOKEN):
                rule = f"at most {most:,}. Take fewer sequences or layers"
                raise impossible("workload[1]: draws per token", draws, rule, most)
            if not self.requests and loop.tokens * token_rows > _MOST_ROWS:
                raise impossible(
                    "workload[1].tokens", loop.tokens, f"under {_MOST_ROWS:,} rows", _MOST_ROWS // token_rows
                )
        for place, workload in enumerate(self.timed_workloads):
            arrivals, where = workload.arrivals, f"workload[{place + 1}].arrivals"
            process, rate = self.params_of(place).arrival_process(arrivals), arrivals.rate * self.scale.users
            if (rows := process.arrivals_by(0) * workload.rows_per_arrival) > _MOST_UNRECORDED_ROWS:
                rule, share = f"under {_MOST_UNRECORDED_ROWS:,} requests long", _MOST_UNRECORDED_ROWS / rows
                raise impossible(
                    f"{where}.lead_in", f"{arrivals.lead_in_s:g}s", rule, f"{share * arrivals.lead_in_s:g}s"
                )
            if not rate:
                continue
            # Even a workload that adds no row is followed up to its first arrival.
            rows_per_s = max(self.rows_per_s, rate * workload.rows_per_arrival)
            needed_s = arrivals.start_s + 1 / rate + (self.requests or math.inf) / rows_per_s
            if (changes := process.rate_changes_by(min(needed_s, self.end_s, arrivals.end_s))) > _MOST_RATE_CHANGES:
                raise MrcError(f"{where}: the rate would change {changes:.2g} times. Raise it, or lengthen its steps.")
        if self.duration_s and (rows := self.expected_rows) > _MOST_ROWS:
            rule = f"under {_MOST_ROWS:,} rows long at this rate"
            raise impossible("duration", f"{self.end_s:g}s", rule, f"{self.end_s * _MOST_ROWS / rows:.3g}s")

    def _check_event(self, event: Event, where: str, names: list[str]) -> None:
        if event.workload is not None and event.workload not in names:
            raise MrcError(f"{where}.workload: {unknown_name('workload', event.workload, names)}")
        conversations = [each for each in self.workloads if isinstance(each, Conversations)]
        tenants = list(dict.fromkeys(name for each in conversations for name in each.tenant_names))
        if event.tenant is not None and event.tenant not in tenants:
            nearest = get_close_matches(event.tenant, tenants, n=50, cutoff=0)
            raise MrcError(f"{where}.tenant: {unknown_name('tenant', event.tenant, nearest)}")
        if not any(each.is_touched_by(event) for each in conversations):
            raise MrcError(
                f"{where} touches no workload. Events need conversations, an index switch needs documents, "
                "and a tenant must belong to the workload named."
            )

    def params_of(self, place: int) -> WorkloadParams:
        workload = self.workloads[place]
        events = tuple(filter(workload.is_touched_by, self.events)) if isinstance(workload, Conversations) else ()
        # Seeds go by name, so adding a workload leaves the others as they were.
        rng = Rng.seeded(self.seed).named(workload.name)
        return WorkloadParams(rng, self.scale, self.end_s, events, place, len(self.workloads))

    @property
    def timed_workloads(self) -> list[Conversations | Objects]:
        return [workload for workload in self.workloads if not isinstance(workload, ModelWorkload)]

    @property
    def expected_rows(self) -> float:
        if self.requests:
            return self.requests
        if loop := self.token_loop:
            return loop.tokens * loop.extent(self.scale).rows_per_token
        return sum(
            self.params_of(place).arrival_process(workload.arrivals).expected_arrivals * workload.rows_per_arrival
            for place, workload in enumerate(self.timed_workloads)
        )

    @property
    def token_loop(self) -> ModelWorkload | None:
        return next((workload for workload in self.workloads if isinstance(workload, ModelWorkload)), None)

    @property
    def end_s(self) -> float:
        return self.duration_s or LONGEST_S

    @property
    def trace_type(self) -> type[Trace]:
        return PrefixTrace if isinstance(self.workloads[0], Conversations) else ObjectTrace

    @property
    def rows_per_s(self) -> float:
        """The mean rate in the long run, without flash crowds and workloads that end."""
        rates = (each.arrivals.lasting_rate * each.rows_per_arrival for each in self.timed_workloads)
        return self.scale.users * sum(rates)


def parse_recipe(document: Document, origin: str) -> Recipe:
    """Check a document whose presets are already filled in. `origin` is what messages call it."""
    version = document.get("version")
    if isinstance(version, int) and version > RECIPE_VERSION:
        raise MrcError(f"{origin}: version = {version}, and this mrc reads up to {RECIPE_VERSION}. Upgrade mrc.")
    document = _plain_values(document)
    if isinstance(tables := document.get("workload"), list):
        document["workload"] = [{"kind": DEFAULT_KIND} | each if isinstance(each, dict) else each for each in tables]
    return as_struct(document, Recipe, origin)


def _plain_values(value: Any) -> Any:
    """Python's own types for NumPy's, and integers for whole floats, since people write `requests = 1e6`."""
    if isinstance(value, Mapping):
        return {str(name): _plain_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_values(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value
