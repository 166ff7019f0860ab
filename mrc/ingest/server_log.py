"""The lines of a server's log, out of whatever a container runtime or JSON logger wrapped them in."""

import re
from collections.abc import Callable, Iterable, Iterator

import msgspec

from mrc.ingest.call import Call
from mrc.ingest.content import Content
from mrc.ingest.json_records import TOO_DEEP
from mrc.ingest.limits import RECORD_BYTES
from mrc.ingest.report import BadRecordError
from mrc.ingest.text import too_long

# Both servers announce themselves within this much. Searching more would slow down folders of many files.
_SEARCHED_BYTES = 1 << 18
# Kubernetes keeps a long line as several parts, all but the last marked P.
_CRI = re.compile(rb"(\d{4}-\S+) (stdout|stderr) ([PF]) ?")
# `kubectl logs --prefix`, and `docker compose logs`.
_NODE = re.compile(rb"\[pod/([^/\]]+)/[^\]]*\]|([\w.-]+) +\| ")
DATE = re.compile(rb"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:\d\d)?)")


class _Wrapper(msgspec.Struct):
    log: str | None = None
    stream: str | bool | None = None
    message: str | None = None
    time: str | float = ""
    asctime: str = ""
    timestamp: str | float = ""


_decode_wrapper = msgspec.json.Decoder(_Wrapper).decode


def mentions(content: Content, signs: dict[bytes, bytes]) -> bool:
    """Whether an early line has one of `signs` itself, rather than inside a quoted prompt.

    A sign is some text, which is quick to search for, and a pattern for what follows it.
    """
    head = content.head[:_SEARCHED_BYTES]
    if not (found := [re.escape(text) + following for text, following in signs.items() if text in head]):
        return False
    unquoted = re.compile(rb'[^"]*?(?:%b)' % b"|".join(found))
    return any(unquoted.match(text) for _, text in _unwrapped(enumerate(head.split(b"\n")), content))


def logged_calls(content: Content, read_line: Callable[[int, bytes], Iterable[Call]]) -> Iterator[Call]:
    for line, text in _unwrapped(content.lines(), content):
        try:
            yield from list(read_line(line, text))
        except (BadRecordError, RecursionError) as error:
            content.file.report.reject(
                content.source, line, TOO_DEEP if isinstance(error, RecursionError) else str(error)
            )


def node_in(text: bytes) -> str | None:
    match = _NODE.match(text)
    return (match[1] or match[2]).decode() if match else None


def _unwrapped(lines: Iterable[tuple[int, bytes]], content: Content) -> Iterator[tuple[int, bytes]]:
    # For each output stream, the parts so far of a line that goes on, behind the time of the first.
    unfinished: dict[object, bytearray] = {}
    line = 0
    for line, text in lines:
        if (part := _part(text)) is None:
            yield line, text
            continue
        stream, time, text, goes_on = part
        whole = unfinished.setdefault(stream, bytearray(time + b" "))
        whole += text
        if len(whole) > RECORD_BYTES:
            raise too_long(content.source, line)
        if not goes_on:
            yield line, bytes(unfinished.pop(stream))
    for whole in unfinished.values():
        yield line, bytes(whole)


def _part(text: bytes) -> tuple[object, bytes, bytes, bool] | None:
    """(stream, time, text, whether the line goes on) if `text` is a wrapped line or part of one."""
    if match := _CRI.match(text):
        return match[2], match[1], text[match.end() :], match[3] == b"P"
    if not text.startswith(b"{"):
        return None
    try:
        wrapper = _decode_wrapper(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    inner = wrapper.log if wrapper.log is not None else wrapper.message
    if inner is None:
        return None
    time = str(wrapper.asctime or wrapper.time or wrapper.timestamp).encode()
    goes_on = wrapper.log is not None and wrapper.stream is not None and not inner.endswith("\n")
    return wrapper.stream, time, re.sub(rb"\x1b\[[0-9;]*m", b"", inner.rstrip("\r\n").encode()), goes_on
