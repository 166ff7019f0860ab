"""What the logs of inference servers have in common."""

import re
from collections.abc import Callable, Iterable, Iterator

from mrc.ingest.files.report import BadRecordError
from mrc.ingest.files.wrappers import unwrapped
from mrc.ingest.records.call import Call
from mrc.ingest.records.content import Content

# Both servers announce themselves within this much. Searching more would slow down folders of many files.
_SEARCHED_BYTES = 1 << 18
# `kubectl logs --prefix`, and `docker compose logs`.
_NODE = re.compile(rb"\[pod/([^/\]]+)/[^\]]*\]|([\w.-]+) +\| ")


class NodeSettings:
    """The settings that each node last started with. A node with other settings cannot use the same cache entries."""

    def __init__(self, *names: str) -> None:
        self._settings = re.compile(rf"\b(?:{'|'.join(names)})=[^,]*".encode())
        self._first: bytes | None = None
        self._versions: dict[str | None, str | None] = {}

    def start(self, node: str | None, banner: bytes) -> None:
        # The first settings get no label, so that they share with files of the same log that show none.
        settings = b" ".join(self._settings.findall(banner))
        self._first = self._first or settings
        self._versions[node] = None if settings == self._first else settings.decode()

    def version(self, node: str | None) -> str | None:
        return self._versions.get(node)


def mentions(content: Content, signs: dict[bytes, bytes]) -> bool:
    """Whether an early line has one of `signs` itself, rather than inside a quoted prompt.

    A sign is some text, which is quick to search for, and a pattern for what follows it.
    """
    head = content.head[:_SEARCHED_BYTES]
    if not (found := [re.escape(text) + following for text, following in signs.items() if text in head]):
        return False
    unquoted = re.compile(rb'[^"]*?(?:%b)' % b"|".join(found))
    return any(unquoted.match(text) for _, text in unwrapped(enumerate(head.split(b"\n")), content.source))


def logged_calls(content: Content, read_line: Callable[[int, bytes], Iterable[Call]]) -> Iterator[Call]:
    for line, text in unwrapped(content.text.lines(), content.source):
        # Text that was copied from a web page may have no plain space left.
        text = text if b" " in text else text.replace("\u00a0".encode(), b" ")
        try:
            yield from list(read_line(line, text))
        except (BadRecordError, RecursionError) as error:
            content.text.reject(line, error)


def node_in(text: bytes) -> str | None:
    match = _NODE.match(text)
    return (match[1] or match[2]).decode() if match else None
