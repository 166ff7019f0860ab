"""From inputs to one trace."""

import io
import re
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa

from mrc import progress
from mrc.errors import MrcError, unknown_name
from mrc.ingest.fields import plain
from mrc.ingest.files.report import BadRecordError, shown
from mrc.ingest.files.sources import DamagedFileError, Source, open_sources
from mrc.ingest.job import Alteration, Reader, ReadJob
from mrc.ingest.options import ReadOptions
from mrc.ingest.paths import STDIN, Input, expand, is_path, oldest_first, with_labels
from mrc.ingest.records.content import Content, no_such_column
from mrc.ingest.registry import FORMATS, Format
from mrc.ingest.trace import merge
from mrc.trace import ObjectTrace, PrefixTrace, Provenance, Trace
from mrc.trace.columns import same_label, with_column
from mrc.trace.transform import isolate, run_at_once

_KV_EVENTS = re.compile(
    rb'("type"\s*:|\[)\s*"Block(Stored|Removed)"|"Block(Stored|Removed)"\s*:|^[^"\']*Block(Stored|Removed)\('
)
_LEAST_COMPARED_BYTES, _COMPARED_BYTES = 1 << 10, 1 << 16


def load(inputs: Any, options: ReadOptions | None = None, alteration: Alteration | None = None) -> Trace:
    """Read `inputs` as one trace: paths, patterns, `-` for standard input, traces, Arrow tables or Polars frames.

    `"chat=a.jsonl"` or `{"chat": "a.jsonl"}` gives an input's requests that class.
    """
    options = options or ReadOptions()
    return reshape(_Loading(options, alteration or Alteration()).run(with_labels(inputs)), options)


def reshape(trace: Trace, options: ReadOptions) -> Trace:
    """Apply the options that change a trace once it is read."""
    if options.concurrency:
        trace = run_at_once(trace, options.concurrency)
    if options.isolate:
        trace = isolate(trace, options.isolate, options.public_prefix)
    return trace


class _Loading:
    def __init__(self, options: ReadOptions, alteration: Alteration) -> None:
        self.job = ReadJob(options, alteration)
        self.stated_format = _format_named(options.format) if options.format else None
        self.readers: dict[str, Reader] = {}
        self.input_names: list[str] = []
        #: Of each file or table, in reading order.
        self.labels: list[str | None] = []
        self.file_names: list[str] = []
        self.column_names: set[str] = set()
        self.empty_names: list[str] = []
        self.beginnings: dict[tuple[int, int], str] = {}

    def run(self, inputs: list[Input]) -> Trace:
        if not inputs:
            raise MrcError("no input was given.")
        inputs = self._expanded(inputs)
        items, self.labels = [given.item for given in inputs], [given.label for given in inputs]
        sizes_bytes = [item.stat().st_size if isinstance(item, Path) else 0 for item in items]
        with progress.task("Reading", sum(sizes_bytes) or None) as advance:
            for index, (item, done_bytes) in enumerate(zip(items, accumulate([0, *sizes_bytes]), strict=False)):
                self.input_names.append(_name_of(item))
                earlier = len(self.job.traces)
                if isinstance(item, Trace):
                    self.job.traces.append(item)
                elif is_path(item):
                    self._read_path(item, index, done_bytes, advance)
                else:
                    source = Source(_name_of(item), io.BytesIO(), (index,), lambda _: None)
                    self._read(Content(source, self.job.options, self.job.report, _as_table(item)))
                self.job.traces[earlier:] = [
                    _labelled(trace, self.labels[index]) for trace in self.job.traces[earlier:]
                ]
        for reader in self.readers.values():
            reader.finish()
        self.job.finish()
        self._require_named_columns()
        return self._assemble()

    def _expanded(self, inputs: list[Input]) -> list[Input]:
        """Every input is looked up before any is read, so that a mistyped name costs no time."""
        items: list[Input | Path] = []
        labels: dict[Path, str | None] = {}
        for given in inputs:
            if not is_path(given.item) or given.item == STDIN:
                items.append(given)
                continue
            for path in expand(given.item):
                if (file := path.resolve()) not in labels:
                    labels[file] = given.label
                    items.append(path)
                elif labels[file] == given.label:
                    self.job.report.tally("repeated-files", "Files named more than once, and read once", str(path))
                else:
                    both = " and ".join(f"as {label}" if label else "bare" for label in (labels[file], given.label))
                    raise MrcError(f"{path} is given {both}. A file is read once, so it can have only one label.")
        return [Input(item, labels[item.resolve()]) if isinstance(item, Path) else item for item in oldest_first(items)]

    def _read_path(self, path: Any, index: int, done_bytes: int, advance: Callable[[int], None]) -> None:
        options, report = self.job.options, self.job.report
        file, most_bytes = None if path == STDIN else path, options.max_unpacked
        sources = open_sources(file, index, most_bytes, lambda source: advance(done_bytes + source.fetched_bytes))
        with report.guard_file(_name_of(path)), closing(sources):
            for source in sources:
                self._warn_if_a_copy(source)
                self._read(Content(source, options, report))

    def _warn_if_a_copy(self, source: Source) -> None:
        """A log beside its own .gz would double the traffic, and hit on all of the second half."""
        beginning = hash(source.head[:_COMPARED_BYTES]), len(source.head)
        earlier = self.beginnings.setdefault(beginning, source.name)
        if earlier != source.name and len(source.head) >= _LEAST_COMPARED_BYTES:
            what = "Files that begin exactly as another does, and raise the hit rate if they are copies"
            self.job.report.tally("possible-copies", what, f"{source.name} and {earlier}")

    def _read(self, content: Content) -> None:
        if content.is_empty:
            self.empty_names.append(content.name)
            return
        with self.job.report.guard_file(content.name):
            try:
                entry = self.stated_format or _detect(content)
                if entry.name not in self.readers:
                    self.readers[entry.name] = entry.reader()(self.job)
                self.file_names.append(content.name)
                self.readers[entry.name].read(content)
                self.column_names |= content.file.column_names
            except (BadRecordError, RecursionError) as error:
                raise DamagedFileError(f"{content.name}: a record cannot be read: {error}.") from error

    def _require_named_columns(self) -> None:
        """Some formats show their fields only as they are read. A name that none had would be ignored in silence."""
        seen = set(map(plain, self.column_names))
        for field, name in self.job.options.columns().items():
            if seen and not name.isdecimal() and seen.isdisjoint([plain(name), plain(name.partition(".")[0])]):
                raise no_such_column(self.file_names[0], field, name, sorted(self.column_names))

    def _assemble(self) -> Trace:
        job, report = self.job, self.job.report
        first, *others = self.input_names
        origin = f"{first} and {len(others):,} more" if others else first
        if len(job.traces) == 1 and not job.has_requests and not job.accesses:
            return self._with_provenance(job.traces[0], job.traces)
        prefixes = [trace for trace in job.traces if isinstance(trace, PrefixTrace)]
        accesses = [(trace.origin, trace.table) for trace in job.traces if isinstance(trace, ObjectTrace)]
        for order, name, table in sorted(job.accesses, key=lambda part: part[0]):
            accesses.append((name, _labelled_accesses(table, self.labels[order[0]], name)))
        if accesses and (prefixes or job.has_requests):
            requests = prefixes[0].origin if prefixes else job.requests.place(0)
            raise MrcError(f"{accesses[0][0]} holds keys and {requests} holds LLM requests. They cannot be one trace.")
        if job.has_requests and (table := job.requests.to_table(self.labels)).num_rows:
            prefixes.append(PrefixTrace.build(table, Provenance(estimated=job.requests.is_estimated), origin))
        trace: Trace
        if accesses:
            trace = ObjectTrace.build(merge.merge_accesses(accesses, report), Provenance(), origin)
        elif len(prefixes) > 1:
            trace = PrefixTrace.build(merge.merge_prefix_traces(prefixes, report), Provenance(), origin)
        elif prefixes:
            trace = prefixes[0]
        elif self.empty_names and not self.file_names:
            raise MrcError(f"{self.empty_names[0]}: the file is empty.")
        else:
            read_as = f" (read as {', '.join(self.readers)})" if self.readers else ""
            raise MrcError(" ".join([f"{origin}: no requests or accesses were found{read_as}.", *report.warnings()]))
        if trace.has("time_s"):
            merge.warn_of_different_clocks(trace.numbers("time_s", float), report)
        return self._with_provenance(trace, [*job.traces, *prefixes])

    def _with_provenance(self, trace: Trace, parts: list[Trace]) -> Trace:
        if self.empty_names:
            self.job.report.tally("empty-files", "Empty files skipped", self.empty_names[0], len(self.empty_names))
        formats = [part.provenance.format for part in self.job.traces]
        formats += [name for name in self.readers if name != "mrc"]
        inherited = [warning for part in parts for warning in part.provenance.warnings]
        provenance = Provenance(
            format="+".join(dict.fromkeys(formats)),
            estimated=any(part.provenance.estimated for part in parts),
            warnings=tuple(dict.fromkeys([*inherited, *self.job.report.warnings()])),
            whole_log_classes=trace.provenance.whole_log_classes,
        )
        return replace(trace, provenance=provenance)


def _labelled(trace: Trace, label: str | None) -> Trace:
    if label is None:
        return trace
    if isinstance(trace, ObjectTrace):
        return replace(trace, table=_labelled_accesses(trace.table, label, trace.origin))
    return replace(trace, table=with_column(trace.table, "class", same_label(label, len(trace))))


def _labelled_accesses(table: pa.Table, label: str | None, name: str) -> pa.Table:
    if label is None:
        return table
    if "class" in table.column_names and table["class"].null_count < len(table):
        raise MrcError(f"{name} has keys whose classes say what they hold, so it cannot be labelled {label}.")
    return with_column(table, "class", same_label(label, len(table)))


def _format_named(name: str) -> Format:
    spelled = {known.replace("-", "").lower(): entry for known, entry in FORMATS.items()}
    if entry := spelled.get(name.replace("-", "").replace("_", "").lower()):
        return entry
    raise unknown_name("format", name, FORMATS)


def _detect(content: Content) -> Format:
    if _KV_EVENTS.search(content.head[:4096]) or (content.is_binary and b"BlockStored" in content.source.head[:4096]):
        raise MrcError(
            f"{content.name}: these are KV cache events. An engine sends one when it stores or removes a block and "
            "none when it hits, so they cannot give a hit rate. Log the requests instead: in vLLM with "
            "--enable-log-requests --log-level DEBUG, in SGLang with --log-requests --log-requests-level 3."
        )
    # Naming the key column says that the rows are accesses, whatever else they hold.
    if "key" in content.file.columns and not content.is_binary:
        return FORMATS["table"]
    for entry in FORMATS.values():
        if entry.reader().matches(content):
            return entry
    advice = "`mrc list formats` shows what mrc reads"
    if content.is_binary:
        is_pickle = re.match(rb"\x80[\x02-\x05]", content.source.head)
        what = "a Python pickle, which could run code, so mrc never loads one" if is_pickle else "binary"
        raise DamagedFileError(f"{content.name}: unknown format: the file is {what}. {advice}; name one with --format.")
    if content.dialect and not content.dialect.has_header:
        first = shown(content.head.strip().partition(b"\n")[0])
        raise DamagedFileError(
            f"{content.name}, line 1: unknown format, starting {first}. If it is a table, say which column is which, "
            f"by name or position, such as --column key=url or --column key=2 --column size=3. "
            f"If each line is a key, give --format keys. {advice}."
        )
    if not content.sample.names:
        raise DamagedFileError(f"{content.name}: no requests or accesses were found.")
    header_line = content.dialect.first_line - 1 if content.dialect else content.sample.lines[0]
    raise DamagedFileError(
        f"{content.source.place(header_line)}: unknown format, with the fields {', '.join(content.sample.names[:20])}. "
        f"Say which is which, such as --column key=NAME, --column prompt=NAME or --column input_tokens=NAME. {advice}."
    )


def _name_of(item: Any) -> str:
    if isinstance(item, Trace):
        return item.origin
    return "the table" if not is_path(item) else "standard input" if item == STDIN else str(item)


def _as_table(item: Any) -> pa.Table:
    if isinstance(item, pa.Table):
        return item
    if "polars" in sys.modules and isinstance(item, sys.modules["polars"].DataFrame | sys.modules["polars"].LazyFrame):
        return item.lazy().collect().to_arrow()
    if hasattr(item, "__arrow_c_stream__"):
        return pa.table(item)
    raise MrcError(f"an input must be a path, a trace, an Arrow table or a Polars frame, not {type(item).__name__}.")
