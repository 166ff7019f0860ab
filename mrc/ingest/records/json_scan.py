"""Finding the records in JSON that is not one record a line, without holding the whole file."""

from typing import Any

import numpy as np

from mrc.trace.columns import places_within

_QUOTE, _NEWLINE, _COMMA, _SPACE, _OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b'"\n, {}[]'


class RecordScanner:
    """Finds objects that follow one another, alone or inside arrays. It matches brackets and checks nothing else."""

    def __init__(self) -> None:
        self.line, self.in_array = 1, False
        #: The offset in the last block of something between records that is no record. Scanning stopped there.
        self.stray: int | None = None
        self._depth, self._quotes, self._open_escape = 0, 0, b""

    def scan(self, block: bytes) -> list[Any]:
        """(offset, line) of each start and each end of a record in the next block, in turn."""
        unescaped = self._open_escape + block
        if b"\\" in unescaped:
            unescaped = unescaped.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        data = np.frombuffer(unescaped, np.uint8, offset=len(self._open_escape))
        quotes, braces = (
            np.flatnonzero(data == _QUOTE),
            np.flatnonzero((data == _OPEN_OBJECT) | (data == _CLOSE_OBJECT)),
        )
        braces = braces[(self._quotes + np.searchsorted(quotes, braces)) % 2 == 0]
        opens = data[braces] == _OPEN_OBJECT
        depths = np.cumsum(np.append(self._depth, np.where(opens, 1, -1)))
        edges = (braces + ~opens)[depths[1:] == opens]
        # Between records, only commas and the brackets of arrays may stand, and those open and close in turn.
        bounds, first = np.concatenate([[0], edges, [len(data)]]), int(self._depth > 0)
        gap, place = places_within(np.diff(bounds)[first::2])
        between = bounds[first::2][gap] + place
        marks = between[(data[between] > _SPACE) & (data[between] != _COMMA)]
        strays = marks[data[marks] != np.where((np.arange(len(marks)) + self.in_array) % 2, _CLOSE_ARRAY, _OPEN_ARRAY)]
        self.stray = int(strays[0]) if len(strays) else None
        end = strays.min(initial=len(data))
        edges, newlines = edges[edges <= end], np.flatnonzero(data[:end] == _NEWLINE)
        lines = self.line + np.searchsorted(newlines, edges)
        self.line, self.in_array = self.line + len(newlines), bool((self.in_array + np.sum(marks < end)) % 2)
        self._depth, self._quotes = int(depths[-1]), self._quotes + len(quotes)
        self._open_escape = b"\\" * unescaped.endswith(b"\\")
        return list(zip(edges.tolist(), lines.tolist(), strict=True))
