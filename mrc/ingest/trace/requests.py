"""The requests of every log in a run, gathered into one prefix trace."""

import re
import sys
from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from mrc.errors import MrcError
from mrc.ingest.fields import ALIASES, KEY_SPACE_FIELDS, PROMPT_FIELDS
from mrc.ingest.files.report import ReadReport
from mrc.ingest.files.sources import Source
from mrc.ingest.records.batch import RecordBatch
from mrc.ingest.trace.lengths import paths_from_lengths, previous_turns, times_from_pauses
from mrc.trace.caveats import FROM_LENGTHS, LENGTHS_ONLY, SALTED
from mrc.trace.columns import latest
from mrc.trace.entries import Entries, first_seen_ids
from mrc.trace.schema import BREAKPOINTS, LABEL, MOST_BREAKPOINTS, MOST_TOKENS, PREFIX_SCHEMA
from mrc.trace.types import Array

AnyStore = TypeVar("AnyStore", bound="PromptStore")

_is_priority = re.compile(r"-?[0-9]{1,9}").fullmatch
# vLLM gives the stop string itself as a reason, and that is the user's text.
_is_stop_reason = re.compile(r"[A-Za-z_-]{3,40}").fullmatch
_TOKEN_FIELDS = tuple(
    f"{name}_tokens" for name in ("input", "output", "cached", "cache_write", "cache_write_1h", "shared")
)
_UNUSED = np.broadcast_to(np.nan, sys.maxsize // 8)
_DURATIONS = ("ttft", "tpot", "e2e", "think", "think_after")
_LABEL_FIELDS = ("tenant", "model", "class", "node", "status")


def breakpoint_columns(number: int) -> list[str]:
    """Of a request's breakpoint of that number. The first holds a node of the tree until paths are made."""
    return [f"breakpoint {number} {field.name}" for field in BREAKPOINTS.value_type]


class PromptStore:
    """Holds the prompts that are written in one kind of symbol. Prompts of different kinds never share."""

    dtype: ClassVar[DTypeLike]
    #: Whether prompts that prove unsound may be dropped for their lengths.
    is_optional = False

    def __init__(self, log: "RequestLog", number: int) -> None:
        # A log of lengths alone is read without Numba.
        from mrc.ingest.trace.tree import PrefixTree

        self.log, self.number = log, number
        self.tree = PrefixTree(self.dtype)
        self._roots: dict[Hashable, int] = {}

    def root(self, key: Hashable) -> int:
        if key not in self._roots:
            self._roots[key] = self.tree.add_root()
        return self._roots[key]

    def insert(self, rows: Array, symbols: Array, offsets: Array, scope: Hashable, groups: Array | int = 0) -> None:
        """Give `rows` their prompts. Those of different scopes, groups or key spaces share nothing."""
        self.log["end"][rows] = self.tree.insert(symbols, offsets, self._roots_of(rows, scope, groups))
        self.log["store"][rows] = self.number

    def _roots_of(self, rows: Array, scope: Hashable = None, groups: Array | int = 0) -> Array:
        spaces, codes = np.unique(self.log["space"][rows] + groups * 2**32, return_inverse=True)
        return np.array([self.root((scope, space)) for space in spaces.tolist()], np.int64)[codes]

    def mark(self, rows: Array, marks: list[list[tuple[Any, ...]]]) -> None:
        """Give each row its breakpoints: the prompt up to each, its position and its TTL."""
        for number in range(max(map(len, marks))):
            marked = rows[[number < len(own) for own in marks]]
            prefixes, *details = zip(*(own[number] for own in marks if number < len(own)), strict=True)
            ends, *others = breakpoint_columns(number)
            self.log[ends][marked] = self.tree.insert(*self._joined(list(prefixes)), self._roots_of(marked))
            for column, values in zip(others, details, strict=True):
                self.log[column][marked] = np.array(values, np.float64)
            self.log.report.note_origin("breakpoints", "the requests' cache marks")

    def insert_in_parts(self, rows: Array, systems: list[Array], rests: list[Array], scope: Hashable = None) -> None:
        """Give `rows` their prompts, and note the nodes at which the system prompt and the whole prompt end."""
        self.insert(rows, *self._joined(systems), scope)
        self.log["system_end"][rows] = self.log["end"][rows]
        self.extend(rows, rests)
        self.log["prompt_end"][rows] = self.log["end"][rows]

    def extend(self, rows: Array, sequences: list[Array]) -> None:
        self.log["end"][rows] = self.tree.insert(*self._joined(sequences), self.log["end"][rows])

    def _joined(self, sequences: list[Array]) -> tuple[Array, Array]:
        return np.concatenate([np.empty(0, self.dtype), *sequences]), np.cumsum([0, *map(len, sequences)])

    def depths_at(self, column: str, rows: Array, depths: Array) -> Array:
        """The depth of the node that `column` holds for each of `rows`."""
        return np.asarray(depths[self.log[column][rows].astype(np.int64)])

    def paths(self, rows: Array) -> Entries:
        """The paths of `rows`, in tokens. This may also complete their other columns."""
        raise NotImplementedError

    def paths_by(self, rows: Array, depths: Array) -> Entries:
        return Entries(*self.tree.paths(self.log["end"][rows].astype(np.int64), depths))


class RequestLog:
    """Columns of floats in which NaN is a missing value and a label is a code. A later record can complete a row."""

    def __init__(self, report: ReadReport, ignored_key_spaces: tuple[str, ...] = ()) -> None:
        self._key_space_fields = [field for field in KEY_SPACE_FIELDS if field not in ignored_key_spaces]
        self.report = report
        self.is_estimated = False
        self._size = self._capacity = 0
        self._columns: dict[str, Array] = {}
        self._codes: dict[str, dict[Any, int]] = {}
        self._stores: dict[type, Any] = {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Array:
        """A writable view, good until rows are added. A column exists from its first use."""
        if name not in self._columns:
            self._columns[name] = np.full(self._capacity, np.nan)
        return self._columns[name][: self._size]

    def read(self, name: str, rows: Array | slice) -> Array:
        """The values of `rows`, without making a column that was never used."""
        return self._columns.get(name, _UNUSED)[: self._size][rows]

    def store(self, kind: type[AnyStore]) -> AnyStore:
        if kind not in self._stores:
            self._stores[kind] = kind(self, len(self._stores))
        store: AnyStore = self._stores[kind]
        return store

    def code(self, column: str, value: Hashable) -> float:
        codes = self._codes.setdefault(column, {})
        return np.nan if value is None else codes.setdefault(value, len(codes))

    def source_code(self, source: Source) -> float:
        return self.code("source", (source.order, source.name, source.unit))

    def tally(self, code: str, what: str, rows: Array) -> None:
        if len(rows):
            self.report.tally(code, what, self.place(rows[0]), len(rows))

    def drop(self, code: str | None, why: str, rows: Array) -> None:
        if len(rows := rows[np.isnan(self["dropped"][rows])]):
            self.report.leave_out(code, why, self.place(rows[0]), len(rows))
        self["dropped"][rows] = 1

    def place(self, row: int) -> str:
        _, name, unit = list(self._codes["source"])[int(self["source"][row])]
        return f"{name}, {unit} {int(self['line'][row])}"

    def read_fields(self, batch: RecordBatch, *, needs_length: bool, scope: Hashable = None) -> dict[str, Array]:
        """The columns that `batch` has, checked. Conversation ids are local to `scope`."""
        columns = {
            field: batch.counts(field, MOST_TOKENS, is_required=needs_length and field == "input_tokens")
            for field in _TOKEN_FIELDS
            if batch.has(field) or (needs_length and field == "input_tokens")
        }
        if batch.seconds is not None:
            columns |= {"time_s": batch.seconds, **batch.elapsed_s}
        fields = {"time_s": "time", "ttft_s": "first_token_time", "e2e_s": "end_time"}
        for name, (unit, per_s) in product(_DURATIONS, (("ns", 1e9), ("ms", 1000), ("s", 1))):
            if (field := f"{name}_{unit}") in ALIASES and batch.has(field):
                seconds, fields[f"{name}_s"] = batch.numbers(field) / per_s, field
                columns[f"{name}_s"] = np.where(np.isnan(seconds), columns.get(f"{name}_s", np.nan), seconds)
                if name.startswith("think"):
                    batch.reject_values(seconds < 0, field, "is negative")
        for field in filter(batch.has, ("cacheable", "after_tool_result", "is_subagent")):
            columns[field] = batch.flags(field)
        if batch.has("stop_reason"):
            columns["stop_reason"] = batch.map_labels(
                "stop_reason", lambda name: self.code("stop_reason", name if _is_stop_reason(name or "") else None)
            )
        if batch.has("priority"):
            # Some gateways name priorities, and names have no order.
            columns["priority"] = batch.map_labels("priority", lambda name: name if _is_priority(name or "") else "nan")
        for field in filter(batch.has, ("conversation", *_LABEL_FIELDS)):
            codes, names = batch.labels(field)
            keys = [name and (scope, name) for name in names] if field == "conversation" else names
            columns[field] = np.array([self.code(field, key) for key in keys], np.float64)[codes]
        fields["path"] = next(filter(batch.has, ("request_body", *PROMPT_FIELDS)), "prompt")
        for column in (*columns, "path"):
            if batch.has(field := fields.get(column, column)):
                self.report.note_origin(column, batch.name_of(field))
        batch.warn_of_missing_fields()
        batch.file.samples[1:] = [batch]
        columns["space"] = self._key_spaces(batch)
        return columns

    def _key_spaces(self, batch: RecordBatch) -> Array:
        codes = np.zeros(len(batch), np.int64)
        spaces: list[tuple[Any, ...]] = [()]
        for field in filter(batch.has, self._key_space_fields):
            field_codes, names = batch.labels(field)
            if len(names) == 1:
                spaces = [(*space, (field, names[0])) if names[0] else space for space in spaces]
                continue
            pairs, codes = np.unique(codes * len(names) + field_codes, return_inverse=True)
            parts = (divmod(pair, len(names)) for pair in pairs.tolist())
            spaces = [(*spaces[space], (field, names[at])) if names[at] else spaces[space] for space, at in parts]
        return np.array([self.code("space", space) for space in spaces], np.float64)[codes]

    def add(self, batch: RecordBatch, columns: dict[str, Array], chosen: Array | None = None) -> Array:
        """Add a row for each chosen record of `batch`, by default all that are sound, and return their numbers."""
        source, chosen = batch.file.source, batch.ok if chosen is None else chosen
        rows = np.arange(self._size, self._size + np.count_nonzero(chosen))
        self._size += len(rows)
        if self._size > self._capacity:
            self._capacity = self._size * 3 // 2
            for name, column in self._columns.items():
                self._columns[name] = np.append(column, np.full(self._capacity - len(column), np.nan))
        for name, values in {**columns, "line": batch.lines}.items():
            self[name][rows] = values[chosen]
        self["source"][rows] = self.source_code(source)
        return rows

    def to_table(self, labels: Sequence[str | None]) -> pa.Table:
        """The rows in the order of their files, except those marked `dropped`. An input's label is its rows' class."""
        if any(labels):
            codes = np.array([self.code("class", labels[order[0]]) for order, _, _ in self._codes["source"]])
            given = codes[self["source"].astype(np.int64)]
            self["class"][:] = np.where(np.isnan(given), self["class"], given)
        ranks = np.argsort([code for _, code in sorted(self._codes["source"].items())])
        rows = np.argsort(ranks[self["source"].astype(np.int64)], kind="stable")
        rows = rows[np.isnan(self["dropped"][rows])]
        if not len(rows):
            return pa.table({})
        if "think_s" in self._columns or "think_after_s" in self._columns:
            self._space_out_turns(rows)
        self._complete_times(rows)
        self._warn_of_key_spaces(rows)
        columns = {"path": self._paths(rows).column(len(rows))}
        if breakpoint_columns(0)[0] in self._columns:
            columns["breakpoints"] = self._breakpoints(rows)
        fields = [field for field in PREFIX_SCHEMA if field.name in self._columns]
        return pa.table(columns | {field.name: self._arrow_column(field, rows) for field in fields})

    def _breakpoints(self, rows: Array) -> pa.Array:
        numbered = [[self.read(name, rows) for name in breakpoint_columns(at)] for at in range(MOST_BREAKPOINTS)]
        by_field: Array = np.array(numbered).transpose(1, 2, 0)
        is_marked = ~np.isnan(by_field[0])
        values = [pa.array(values[is_marked], from_pandas=True) for values in by_field]
        marks = pa.StructArray.from_arrays(values, [field.name for field in BREAKPOINTS.value_type])
        return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(is_marked.sum(axis=1))), marks).cast(BREAKPOINTS)

    def _warn_of_key_spaces(self, rows: Array) -> None:
        """A column that only sounds like part of the key would otherwise cost hits in silence."""
        known = list(self._codes["space"])
        spaces = [dict(known[int(code)]) for code in np.unique(self["space"][rows])]
        fields = [field for field in KEY_SPACE_FIELDS if len({space.get(field) for space in spaces}) > 1]
        if fields not in ([], ["model"]):
            self.report.warn(
                SALTED if "salt" in fields else "key-spaces",
                f"The requests fall in {len(spaces):,} key spaces, by {' and '.join(fields)}, which share nothing.",
            )

    def _arrow_column(self, field: pa.Field, rows: Array) -> pa.Array:
        is_missing = np.isnan(self[field.name][rows])
        values = np.where(is_missing, -1, self[field.name][rows])
        if field.name == "conversation":
            values = first_seen_ids(values)
        if field.type == LABEL:
            names = pa.array(list(self._codes.get(field.name, ())), pa.string())
            return pa.DictionaryArray.from_arrays(pa.array(values.astype(np.int32), mask=is_missing), names)
        return pa.array(values, mask=is_missing).cast(field.type)

    def _space_out_turns(self, rows: Array) -> None:
        logged = (self.read(name, rows) for name in ("conversation", "time_s", "think_s", "think_after_s"))
        self["time_s"][rows], self["think_s"][rows], is_moved = times_from_pauses(*logged)
        what = "Turns with no time of their own, timed by their pauses as if replies took no time"
        self.tally("times-from-pauses", what, rows[is_moved])

    def _complete_times(self, rows: Array) -> None:
        time_s, sources = self["time_s"][rows], self["source"][rows]
        is_missing = np.isnan(time_s)
        if is_missing.all() or not is_missing.any():
            return
        if (is_untimed_file := ~np.isin(sources, sources[~is_missing])).any():
            untimed, timed = (self.place(rows[at]) for at in (is_untimed_file.argmax(), is_missing.argmin()))
            raise MrcError(f"{untimed} has no time, but {timed} has one, so the two files cannot be put in one order.")
        self["time_s"][rows] = time_s[np.maximum(latest(~is_missing), is_missing.argmin())]
        what = f"Requests with no time in {self.report.origin('time_s')}, given that of the record before"
        self.tally("times-filled", what, rows[is_missing])

    def _paths(self, rows: Array) -> Entries:
        stores = self["store"][rows]
        parts = []
        for store in self._stores.values():
            if len(members := np.flatnonzero(stores == store.number)):
                try:
                    parts.append((members, store.paths(rows[members])))
                except MrcError:
                    if not store.is_optional:
                        raise
                    stores[members] = np.nan
        if len(parts) > 1:
            mixed = "The prompts are logged in several forms (hashes, token ids, text), which share nothing."
            self.report.warn("mixed-prompt-forms", mixed)
        if len(members := np.flatnonzero(np.isnan(stores))):
            parts.append((members, self._paths_without_prompts(rows[members], are_all=not parts)))
        return Entries.side_by_side(parts)

    def _paths_without_prompts(self, rows: Array, *, are_all: bool) -> Entries:
        conversations = self["conversation"][rows]
        has_conversation = ~np.isnan(conversations)
        is_linked = ~np.isnan(stated := self.read("extends", rows))
        # Some gateways make up a new session id for each request, which tells nothing.
        if len(np.unique(conversations[has_conversation])) == has_conversation.sum() and not is_linked.any():
            conversations[:], has_conversation[:] = np.nan, False
        if has_conversation.any():
            self.is_estimated = True
            self.report.note_origin("path", "the lengths within each conversation")
            self.report.warn(
                FROM_LENGTHS,
                "Sharing is estimated for requests with lengths but no prompt: a turn is taken to repeat the turn "
                "before it in its conversation, unless it is shorter. Sharing between conversations cannot be seen.",
            )
        if are_all and not has_conversation.any():
            self.report.warn(
                LENGTHS_ONLY,
                "The log has lengths but no prompts, hashes or conversations, so no hit rate can be known from "
                "it. Log prompts or hashes, or model the sharing with `mrc synth`.",
            )
        else:
            what = "Requests with no prompt and no conversation, which count as misses"
            self.tally("requests-without-prompts", what, rows[~has_conversation])
        members = np.flatnonzero(has_conversation)
        rows, is_linked = rows[members], is_linked[members]
        parents = previous_turns(*(self[name][rows] for name in ("time_s", "space", "conversation")))
        if is_linked.any():
            places = np.full(len(self) + 1, -1)
            places[rows] = np.arange(len(rows))
            parents[is_linked] = places[stated[members][is_linked].astype(np.int64)]
        paths = paths_from_lengths(
            parents, *(self.read(f"{name}_tokens", rows) for name in ("input", "output", "shared"))
        )
        return paths._replace(rows=members[paths.rows])
