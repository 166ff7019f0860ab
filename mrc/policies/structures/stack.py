"""Numbers set aside for a moment."""

from typing import NamedTuple

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies.cache import NONE


@struct
class Stack(NamedTuple):
    #: The height, then the items.
    cells: Array

    @classmethod
    def empty(cls, most: int) -> "Stack":
        return cls(np.zeros(most + 1, np.int32))

    def height(self) -> int:
        return as_int(self.cells[0])

    def push(self, item: int) -> None:
        self.cells[0] += 1
        self.cells[self.cells[0]] = item

    def pop(self) -> int:
        """The latest item, or NONE."""
        if self.cells[0] == 0:
            return NONE
        self.cells[0] -= 1
        return as_int(self.cells[self.cells[0] + 1])
