"""A recipe: the workloads and events that make up a trace. It is a stored format, so keys are only ever added."""

from dataclasses import dataclass

from mrc.errors import MrcError, unknown_name
from mrc.generators.conversations import Conversations
from mrc.generators.decode import Decode
from mrc.generators.events import EVENTS, Event
from mrc.generators.keys import LONGEST_S, PERIOD, Document, ListOf, Number, OneOf, Table, impossible, key, text
from mrc.generators.moe import Moe
from mrc.generators.objects import Objects
from mrc.generators.token_loop import TokenLoop
from mrc.generators.workload import Scale, Workload
from mrc.trace import Trace

RECIPE_VERSION = 1
_MOST_ROWS, _MOST_UNRECORDED_ROWS = 10**11, 10**9
KINDS: dict[str, type[Workload]] = {
    "conversations": Conversations,
    "objects": Objects,
    "moe": Moe,
    "decode": Decode,
}
WORKLOAD = OneOf(KINDS, default="conversations", also=("preset",))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    version: int = key(Number(1, RECIPE_VERSION, whole=True), "the recipe format", 1)
    summary: str | None = key(text, "what this traffic is", None)
    seed: int = key(Number(0, 2**63 - 1, whole=True), "the same seed gives the same trace", 0)
    duration_s: float | None = key(PERIOD, "length of the trace in time", None)
    requests: int | None = key(Number(1, _MOST_ROWS, whole=True), "length of the trace in rows, in place of time", None)
    hash_block_tokens: int | None = key(
        Number(1, 2**20, whole=True), "mimic a log that shows sharing only at this block size", None
    )
    scale: Scale = key(Table(Scale), "multipliers for all workloads", Scale())
    workloads: tuple[Workload, ...] = key(ListOf(WORKLOAD), "add a [[workload]] table", name="workload")
    events: tuple[Event, ...] = key(ListOf(OneOf(EVENTS)), "things that happen to the traffic", (), name="event")

    def check(self, where: str) -> None:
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
            if workload.trace_type is not self.trace_type:
                raise MrcError(f"workload[{number}].kind: one trace cannot hold both requests and objects.")
        if len({getattr(workload, "size_bytes", None) is None for workload in self.workloads}) > 1:
            raise MrcError("size_bytes must be given in every workload or in none.")
        if self.hash_block_tokens and self.trace_type.kind != "prefix":
            raise MrcError("hash_block_tokens is for conversations: objects have no blocks.")
        for number, event in enumerate(self.events, 1):
            self._check_event(event, f"event[{number}]", names)
        self._check_size()

    def _check_size(self) -> None:
        """Refuse what would run for hours, since a slip in a rate is the likelier cause."""
        total_rows = 0.0
        for number, workload in enumerate(self.workloads, 1):
            arrivals = workload.arrivals
            rows_per_s = self.scale.users * arrivals.rate * workload.rows_per_arrival
            total_rows += rows_per_s * max(0, min(self.end_s, arrivals.end_s) - arrivals.start_s)
            if not arrivals.start_s and rows_per_s * arrivals.lead_in_s > _MOST_UNRECORDED_ROWS:
                where, rule = f"workload[{number}].arrivals.lead_in", f"under {_MOST_UNRECORDED_ROWS:,} requests long"
                raise impossible(where, f"{arrivals.lead_in_s:g}s", rule, f"{_MOST_UNRECORDED_ROWS // rows_per_s:g}s")
        if self.duration_s and total_rows > _MOST_ROWS:
            rule = f"under {_MOST_ROWS:,} rows long at this rate"
            raise impossible("duration", f"{self.end_s:g}s", rule, f"{self.end_s * _MOST_ROWS / total_rows:.3g}s")

    def _check_event(self, event: Event, where: str, names: list[str]) -> None:
        if event.workload is not None and event.workload not in names:
            raise MrcError(f"{where}.workload: {unknown_name('workload', event.workload, names)}")
        tenants = [name for workload in self.workloads for name in getattr(workload, "tenants", ())]
        if event.tenant is not None and event.tenant not in tenants:
            raise MrcError(f"{where}.tenant: {unknown_name('tenant', event.tenant, tenants[:50])}")
        if not any(event in self.events_of(workload) for workload in self.workloads):
            raise MrcError(
                f"{where} touches no workload. Events need conversations, an index switch needs documents, "
                "and a tenant must belong to the workload named."
            )

    def events_of(self, workload: Workload) -> tuple[Event, ...]:
        return tuple(
            event for event in self.events if event.workload in (None, workload.name) and workload.can_feel(event)
        )

    @property
    def token_loop(self) -> TokenLoop | None:
        return next((workload for workload in self.workloads if isinstance(workload, TokenLoop)), None)

    @property
    def end_s(self) -> float:
        return self.duration_s or LONGEST_S

    @property
    def trace_type(self) -> type[Trace]:
        return self.workloads[0].trace_type

    @property
    def rows_per_s(self) -> float:
        """The mean rate in the long run, without flash crowds and workloads that end."""
        return self.scale.users * sum(each.arrivals.lasting_rate * each.rows_per_arrival for each in self.workloads)


def parse_recipe(document: Document, origin: str) -> Recipe:
    """Check a document whose presets are already filled in. `origin` is what messages call it."""
    version = document.get("version")
    if isinstance(version, int) and version > RECIPE_VERSION:
        raise MrcError(f"{origin}: version = {version}, and this mrc reads up to {RECIPE_VERSION}. Upgrade mrc.")
    try:
        recipe: Recipe = Table(Recipe)(document, "")
    except MrcError as error:
        raise MrcError(f"{origin}: {error}") from error
    return recipe
