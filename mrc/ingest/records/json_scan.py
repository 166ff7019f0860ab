"""Finding the records in JSON that is not one record a line, without holding the whole file."""

from typing import Any

import numpy as np

from mrc.jit import kernel
from mrc.jit.arrays import Array

_QUOTE, _BACKSLASH, _NEWLINE, _COMMA, _SPACE = b'"\\\n, '
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
# Slots of the state that carries over from one block to the next.
_DEPTH, _IN_STRING, _ESCAPED, _IN_ARRAY, _LINE, _STRAY = range(6)


class RecordScanner:
    """Finds objects that follow one another, alone or inside arrays. It matches brackets and checks nothing else."""

    def __init__(self) -> None:
        self._state = np.array([0, 0, 0, 0, 1, -1], np.int64)
        self.line, self.in_array = 1, False
        #: The offset in the last block of something between records that is no record. Scanning stopped there.
        self.stray: int | None = None

    def scan(self, block: bytes) -> list[Any]:
        """[offset, line] of each start and each end of a record in the next block, in turn."""
        edges, state = np.empty((len(block), 2), np.int64), self._state
        count = _scan(np.frombuffer(block, np.uint8), state, edges)
        self.line, self.in_array = int(state[_LINE]), bool(state[_IN_ARRAY])
        self.stray = int(state[_STRAY]) if state[_STRAY] >= 0 else None
        return list(edges[:count].tolist())


@kernel
def _scan(data: Array, state: Array, edges: Array) -> int:
    depth, in_string, escaped, line = state[_DEPTH], state[_IN_STRING], state[_ESCAPED], state[_LINE]
    count = 0
    for offset in range(len(data)):
        byte = data[offset]
        if byte == _NEWLINE:
            line += 1
        if in_string:
            in_string = 1 if escaped or byte != _QUOTE else 0
            escaped = 1 if byte == _BACKSLASH and not escaped else 0
        elif depth == 0:
            if byte == _OPEN_OBJECT:
                depth = 1
                edges[count, 0], edges[count, 1] = offset, line
                count += 1
            elif byte == (_CLOSE_ARRAY if state[_IN_ARRAY] else _OPEN_ARRAY):
                state[_IN_ARRAY] = 1 - state[_IN_ARRAY]
            elif byte > _SPACE and byte != _COMMA:
                state[_STRAY] = offset
                break
        elif byte == _QUOTE:
            in_string = 1
        elif byte == _OPEN_OBJECT:
            depth += 1
        elif byte == _CLOSE_OBJECT:
            depth -= 1
            if depth == 0:
                edges[count, 0], edges[count, 1] = offset + 1, line
                count += 1
    state[_DEPTH], state[_IN_STRING], state[_ESCAPED], state[_LINE] = depth, in_string, escaped, line
    return count
