"""Choosing a sample by hash, and saying how far an estimate from it may be off."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mrc.curves.numbering import scattered
from mrc.jit.arrays import Array
from mrc.trace.blocks import BlockSteps

#: A sample is made of this many equal parts. Each gives an estimate of its own, and they give the error.
PARTS = 4
LEFT_OUT = -1
# Policies hash keys too, and must not find those of a sample alike.
_SALT = 0x5A3D_1E00_0000
_COUNTERS = 1 << 22


@dataclass(frozen=True)
class Sample:
    rate: float
    seed: int

    def parts(self, identities: Array) -> Array:
        """The part that each falls in, or LEFT_OUT."""
        salt = scattered(np.array([_SALT + self.seed]))
        draws = (scattered(identities ^ salt).view(np.uint64) >> np.uint64(11)).view(np.int64)
        parts = draws // max(1, int(self.rate * 2**53 / PARTS))
        return np.where(parts < PARTS, parts, LEFT_OUT).astype(np.int8)

    def shares(self) -> list["Share"]:
        """The whole sample, and then each part."""
        return [Share(self.rate, None), *(Share(self.rate / PARTS, part) for part in range(PARTS))]

    def error(self, whole: float, by_part: list[float]) -> float:
        """The root mean square error of `whole`, by a jackknife.

        The parts' spread gives its variance. Their mean gives its bias, which shrinks as a sample grows.
        """
        variance = np.var(by_part, ddof=1) * (1 - self.rate) / PARTS
        bias = (np.mean(by_part) - whole) * (1 - self.rate) / (PARTS - 1)
        return float(np.sqrt(variance + bias**2))


class Share(NamedTuple):
    """A sample or one of its parts."""

    rate: float
    part: int | None

    def holds(self, parts: Array) -> Array:
        return np.asarray(parts != LEFT_OUT if self.part is None else parts == self.part)


class Top:
    """The chains that many requests pass through, found in fixed memory.

    Chains share counters, so a few rare ones are taken for popular. That costs only the room to keep them exactly.
    """

    def __init__(self, least_requests: int) -> None:
        self._least_requests, self._requests = least_requests, np.zeros(_COUNTERS, np.int64)

    def count(self, span_identities: Array) -> None:
        np.add.at(self._requests, span_identities & (_COUNTERS - 1), 1)

    def spans_in(self, blocks: BlockSteps, span_identities: Array, can_recur: Array) -> Array:
        """Whether each span lies in the top, which is the leading popular chains of a path."""
        is_popular = can_recur & (self._requests[span_identities & (_COUNTERS - 1)] >= self._least_requests)
        rare_before = np.append(0, np.cumsum(~is_popular))
        offsets = blocks.span_offsets
        return np.asarray(rare_before[1:] == np.repeat(rare_before[offsets[:-1]], np.diff(offsets)))
