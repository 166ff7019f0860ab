"""The objects in a JSON file: one a line, behind log prefixes, inside wrappers, in an array, or spread over lines.

Only the top level of each is decoded. Its values stay raw until a reader asks for them.
"""

import codecs
import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal

import msgspec

from mrc.errors import MrcError
from mrc.ingest.limits import RECORD_BYTES
from mrc.ingest.report import BadRecordError, Report, shown
from mrc.ingest.sources import DamagedFileError, Source
from mrc.ingest.text import as_utf8, count_line_ends, text_lines, text_pieces, too_long, utf8_blocks
from mrc.ingest.wrappers import DATE, unwrapped, wraps

Layout = Literal["lines", "log", "wrapped", "document", "lists"]
Record = dict[str, Any]

TOO_DEEP = "the record is nested deeper than the limit of about 1,000 levels"
_OBJECT_START = re.compile(rb'\{\s*"[^",]')
_LOGGED_OBJECT = re.compile(rb'^([^\n{"]*+(?:(?<==)"[^\n{"]*+"[^\n{"]*+)*+)\{ ?"[^",\n][^\n]*', re.MULTILINE)
_TITLE = re.compile(rb'(?:[^\n{["]{0,200}\n){1,10}?(?=[{[])')
_LISTS = re.compile(rb"\s*\[[-\d, ]*+\]\s*\n\s*\[[-\d, ]*+(\]|$)")
_PYTHON_OBJECT = re.compile(r"\s*\[?\{'")
_WRAPPED_LINES_AT_ONCE = 256
_COMMENT_MARKS = (b"#", b"//", b"```")
# What APIs call the list of records in their answer.
_ENVELOPES = frozenset({"data", "records", "rows", "items", "results", "logs", "entries", "spans"})
_shallow = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_shallow_lines = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines
_shallow_list = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def json_layout(head: bytes) -> Layout | None:
    """How a file that starts with `head` holds JSON objects, or None if it does not."""
    if _LISTS.match(head):
        return "lists"
    if wraps(head, _OBJECT_START):
        return "wrapped"
    if b"{" not in head:
        return "document" if re.fullmatch(rb"\s*\[\s*\]\s*", head) else None
    has_title = _title_bytes(head) > 0
    head = head[_title_bytes(head) :]
    if re.match(rb'\s*\[\s*\{\s*"|\s*\{[ \t]*\n', head):
        return "document"
    if re.match(rb"\s*\{", head):
        first, second = (*head.lstrip().split(b"\n", 2), b"")[:2]
        is_indented = re.match(rb'\s*"', second) and not first.rstrip().endswith(b"}")
        if is_indented or not has_title:
            return "document" if is_indented else "lines"
    prefixes = [match[1].strip() for match in _LOGGED_OBJECT.finditer(head) if match[0].rstrip().endswith(b"}")]
    # The first object may be longer than the head.
    if not prefixes and not ((match := _LOGGED_OBJECT.search(head)) and match.end() == len(head)):
        return None
    return "lines" if prefixes and not any(prefixes) else "log"


def _title_bytes(head: bytes) -> int:
    """The length of a few lines of title or comment, if JSON starts on the line after them."""
    title = _TITLE.match(head)
    return title.end() if title and title[0].strip() else 0


def json_records(
    source: Source, encoding: str, layout: Layout, report: Report
) -> Iterator[tuple[list[int], list[Record]]]:
    """Batches of (line numbers, records)."""
    batches: Iterator[tuple[list[int], list[Record]]]
    if layout == "document":
        batches = (_decoded(texts, source, report) for texts in _document_texts(source, encoding, report))
    elif layout == "lists":
        batches = (_list_records(*piece, source, report) for piece in text_pieces(source, encoding, report))
    elif layout == "wrapped":
        whole = unwrapped(text_lines(source, encoding, report), source)
        groups = iter(lambda: list(islice(whole, _WRAPPED_LINES_AT_ONCE)), [])
        batches = (_logged_records(group, source, report) for group in groups)
    else:
        batches = _line_records(source, encoding, layout, report)
    for lines, records in batches:
        if records and not _ENVELOPES.isdisjoint(records[0]):
            opened = [(line, inner) for line, outer in zip(lines, records, strict=True) for inner in _opened(outer)]
            lines, records = [line for line, _ in opened], [record for _, record in opened]
        if records:
            yield lines, records


def _line_records(
    source: Source, encoding: str, layout: Layout, report: Report
) -> Iterator[tuple[list[int], list[Record]]]:
    has_begun = False
    for first_line, piece in text_pieces(source, encoding, report):
        lines = list(range(first_line, first_line + count_line_ends(piece) + (not piece.endswith(b"\n"))))
        try:
            records = _shallow_lines(piece)
        except (msgspec.DecodeError, RecursionError):
            records = []
        if len(records) != len(lines):
            texts = list(enumerate(piece.split(b"\n"), first_line))
            # In a log, lines with no record are usual. Among records they are a fault, once any title is past.
            starts = (line for line, text in texts if has_begun or _OBJECT_START.search(text))
            lines, records = _logged_records(
                texts, source, report, next(starts, math.inf) if layout == "lines" else math.inf
            )
        if records:
            # A last line that decodes is whole, with or without a line end.
            has_begun, source.unended_line = True, None
        yield lines, records


def _logged_records(
    texts: list[tuple[int, bytes]], source: Source, report: Report, strict_from_line: float = math.inf
) -> tuple[list[int], list[Record]]:
    """The record on each line that has one. A time in front of it serves where it has none of its own."""
    kept, times = [], {}
    for line, text in texts:
        text = text.strip()
        if start := _OBJECT_START.search(text):
            kept.append((line, text[start.start() :].removesuffix(b",")))
            if date := DATE.search(text, 0, start.start()):
                times[line] = {"logged_at": date[0].decode().replace(",", ".")}
        elif text.startswith(b"{") or (line >= strict_from_line and text and not text.startswith(_COMMENT_MARKS)):
            kept.append((line, text))
    lines, records = _decoded(kept, source, report)
    return lines, [times.get(line, {}) | record for line, record in zip(lines, records, strict=True)]


def _list_records(first_line: int, piece: bytes, source: Source, report: Report) -> tuple[list[int], list[Record]]:
    report.warn("Each line is a bare list of numbers, which is taken to be the token ids of one prompt.")
    lists = ((line, text) for line, text in enumerate(piece.split(b"\n"), first_line) if text.strip())
    return _decoded(((line, b'{"token_ids":%b}' % text) for line, text in lists), source, report)


def _document_texts(source: Source, encoding: str, report: Report) -> Iterator[list[tuple[int, bytes]]]:
    from mrc.ingest.json_scan import RecordScanner

    scanner = RecordScanner()
    held: list[bytes] = []
    start_line = 0
    for index, block in enumerate(utf8_blocks(source, encoding)):
        if index == 0:
            block = block.removeprefix(codecs.BOM_UTF8)
            title_bytes = _title_bytes(block)
            block = b"\n" * block.count(b"\n", 0, title_bytes) + block[title_bytes:]
        texts, start = [], 0
        for offset, line in scanner.scan(block):
            if start_line:
                texts.append((start_line, as_utf8(b"".join([*held, block[start:offset]]), source, report)))
            held, start, start_line = [], offset, 0 if start_line else line
        yield texts
        if scanner.stray is not None and block[scanner.stray :].strip() == b"```":
            break
        if scanner.stray is not None:
            found = shown(block[scanner.stray :].partition(b"\n")[0])
            raise DamagedFileError(f"{source.place(scanner.line)}: expected a JSON object, but found {found}.")
        if start_line:
            held.append(block[start:])
            if sum(map(len, held)) > RECORD_BYTES:
                raise too_long(source, start_line)
    if start_line or scanner.in_array:
        raise DamagedFileError(
            f"{source.place(start_line or scanner.line)}: the JSON is truncated, or a bracket or quote is not closed."
        )


def _decoded(texts: Iterable[tuple[int, bytes]], source: Source, report: Report) -> tuple[list[int], list[Record]]:
    lines, records = [], []
    for line, text in texts:
        try:
            record = _object(text)
        except BadRecordError as error:
            report.reject(source, line, str(error))
        except RecursionError:
            raise MrcError(f"{source.place(line)}: {TOO_DEEP}.") from None
        else:
            lines.append(line)
            records.append(record)
    return lines, records


def _object(text: bytes) -> Record:
    try:
        return _shallow(text)
    except msgspec.DecodeError:
        record = loads(text)
    if not isinstance(record, dict):
        raise BadRecordError(f"{shown(text)} is not a JSON object")
    return record


def loads(text: bytes | str | msgspec.Raw) -> Any:
    """Decode JSON, including what Python's own encoder writes beyond the standard: NaN and lone surrogates."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        try:
            return json.loads(text if isinstance(text, str) else bytes(text), parse_constant=lambda _: None)
        except ValueError:
            raise BadRecordError(f"not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from error


def as_object(value: Any) -> Record:
    """The top level of a raw object, a decoded one or one in a string. Anything else has no fields."""
    if isinstance(value, msgspec.Raw):
        try:
            return _shallow(value)
        except msgspec.DecodeError:
            value = loads(value)
    value = embedded(value)
    return value if isinstance(value, dict) else {}


def embedded(value: Any) -> Any:
    """The array or object in a string, as table cells and span attributes hold them. Other values pass through."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return _python_object(value) if _PYTHON_OBJECT.match(value) else loads(value)
        except BadRecordError:
            pass
    return value


def _python_object(text: str) -> Any:
    """pandas writes a column of lists or dicts to CSV as Python prints them."""
    from mrc.ingest.reprs import read_repr

    data = text.strip().encode(errors="replace")
    value, end = read_repr(data, 0, arrays=False)
    return value if end == len(data) else text


def _opened(record: Record) -> list[Record]:
    for name in _ENVELOPES.intersection(record):
        try:
            if isinstance(record[name], msgspec.Raw) and (inner := _shallow_list(record[name])):
                return inner
        except msgspec.DecodeError:
            pass
    return [record]
