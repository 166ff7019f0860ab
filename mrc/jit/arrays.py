"""Array types, and reading arrays that may be absent.

Numba compiles a function apart for an argument that is None and drops the dead branch, so an absent array costs
nothing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mrc.jit.inlining import helper

Array = NDArray[Any]


def record(**names_by_type: str) -> np.dtype[Any]:
    """The type of an array of records, such as `record(i8="hits misses", f8="wait_s")`."""
    return np.dtype([(name, code) for code, names in names_by_type.items() for name in names.split()], align=True)


@helper
def bounds(offsets: Array | None, index: int) -> tuple[int, int]:
    """The range of items in group `index`. Without offsets, each item is a group."""
    if offsets is None:
        return index, index + 1
    return offsets[index], offsets[index + 1]


@helper
def item_or(array: Array | None, index: int, default: Any) -> Any:
    if array is None:
        return default
    return array[index]
