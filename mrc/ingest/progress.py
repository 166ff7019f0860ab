"""A line on a terminal that shows a long read moving."""

import sys
import threading

from mrc.ingest.sources import Source
from mrc.units import format_bytes

_QUIET_S, _REFRESH_S = 2.0, 0.25
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """Silent unless standard error is a terminal and the read is slow."""

    def __init__(self) -> None:
        self._files = self._finished_bytes = 0
        self._source: Source | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def follow(self, source: Source) -> None:
        self._finished_bytes += self._source.fetched_bytes if self._source else 0
        self._files, self._source = self._files + 1, source

    def __enter__(self) -> None:
        if sys.stderr and sys.stderr.isatty():
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        if self._done.wait(_QUIET_S):
            return
        while not self._done.wait(_REFRESH_S):
            read_bytes = self._finished_bytes + (self._source.fetched_bytes if self._source else 0)
            print(
                f"{_CLEAR_LINE}Reading file {self._files:,}: {format_bytes(read_bytes)} so far",
                end="",
                file=sys.stderr,
                flush=True,
            )
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
