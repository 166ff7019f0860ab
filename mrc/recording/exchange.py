"""A request and its reply, copied as they pass. Nothing is parsed here, since this runs in the request's path."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

_CALLS = re.compile(r"/(chat/completions|completions|messages|responses)/?$")
#: A stream's first token is looked for in this many chunks.
_TIMED_CHUNKS = 64


def api_of(method: str, path: str) -> str | None:
    """None for what generates no text."""
    # The Assistants API files a message under its thread, and generates nothing.
    found = _CALLS.search(path) if method == "POST" and "/threads/" not in path else None
    return found[1] if found else None


@dataclass(slots=True)
class Body:
    most_bytes: int
    #: Its Content-Encoding.
    encoding: str = ""
    size_bytes: int = 0
    chunks: list[bytes] = field(default_factory=list)

    def add(self, chunk: bytes) -> None:
        self.size_bytes += len(chunk)
        if self.is_too_long:
            self.chunks.clear()
        else:
            self.chunks.append(chunk)

    @property
    def is_too_long(self) -> bool:
        return self.size_bytes > self.most_bytes


@dataclass(slots=True)
class Exchange:
    request: Body
    reply: Body
    #: By the field that each gives, the headers to read.
    label_headers: Mapping[str, str]
    labels: dict[str, str] = field(default_factory=dict)
    time_s: float = field(default_factory=time.time)
    #: 0 until the reply begins.
    status_code: int = 0
    #: Whether the reply was passed on to its end.
    is_whole: bool = False
    #: Since the request came, as are the next two. `e2e_s` is of the last chunk so far.
    chunk_times_s: list[float] = field(default_factory=list)
    ttft_s: float | None = None
    e2e_s: float | None = None
    _started_s: float = field(default_factory=time.monotonic)

    def read_headers(self, body: Body, headers: Mapping[str, str]) -> None:
        """`headers` came with `body`, and are found by their names in lower case."""
        body.encoding = headers.get("content-encoding", "")
        for name, header in self.label_headers.items():
            if value := headers.get(header):
                self.labels.setdefault(name, value)

    def start_reply(self, status_code: int, headers: Mapping[str, str]) -> None:
        self.status_code = status_code
        self.read_headers(self.reply, headers)

    def add_to_reply(self, chunk: bytes) -> None:
        self.reply.add(chunk)
        self.e2e_s = time.monotonic() - self._started_s
        if len(self.chunk_times_s) < _TIMED_CHUNKS:
            self.chunk_times_s.append(self.e2e_s)
