"""Random draws that depend only on what they are for.

A draw is a hash of the seed, the thing (a conversation, a turn, a document) and the purpose. So changing one parameter
leaves every other draw as it was, a longer trace starts with the shorter one, and no state passes between batches.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mrc import memory
from mrc.jit.bits import mix

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

#: Its multiples, modulo 1, lie evenly over the unit interval however many are taken.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# SplitMix64's, which `mix` adds once.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def _word(purpose: object) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(ascii(purpose).encode(), digest_size=8).digest(), "little"))


@dataclass(frozen=True)
class Rng:
    """A counter-based random generator for each of some things. A single one broadcasts."""

    states: NDArray[np.uint64]

    @classmethod
    def seeded(cls, seed: int) -> Self:
        return cls(np.array([_word(seed)]))

    def __getitem__(self, rows: Any) -> "Rng":
        return Rng(self.states[rows])

    def named(self, purpose: str) -> "Rng":
        return Rng(np.asarray(mix((self.states ^ _word(purpose)) - _INCREMENT)))

    def numbered(self, numbers: NDArray[Any]) -> "Rng":
        return Rng(np.asarray(mix(self.states + numbers.astype(np.uint64) * _INCREMENT)))

    def grid(self, *shape: int) -> "Rng":
        return self.numbered(np.arange(math.prod(shape)).reshape(shape))

    def uniform(self, purpose: str) -> Floats:
        """Strictly between 0 and 1."""
        return ((self.named(purpose).states >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52

    def exponential(self, purpose: str) -> Floats:
        return -np.log(self.uniform(purpose))

    def normal(self, purpose: str) -> Floats:
        """By Box and Muller."""
        return np.sqrt(2 * self.exponential(f"{purpose} radius")) * np.cos(2 * np.pi * self.uniform(f"{purpose} angle"))

    def chance(self, purpose: str, share: float) -> Flags:
        return self.uniform(purpose) < share if share else np.zeros(self.states.shape, np.bool_)

    def ids(self) -> Ints:
        """Chain ids from 2^62 up, clear of those that are handed out by counting."""
        return (self.states >> np.uint64(2)).view(np.int64) | (1 << 62)


class Zipf:
    """Ranks from 0, where rank r is drawn in proportion to (r + 1)^-exponent."""

    def __init__(self, count: int, exponent: float) -> None:
        memory.require(8 * count, f"The popularity of {count:,} keys or documents", "Take fewer.")
        self._shares = np.arange(1.0, count + 1)
        np.power(self._shares, -exponent, out=self._shares)
        np.cumsum(self._shares, out=self._shares)
        self._shares /= self._shares[-1]

    def ranks(self, uniform: Floats) -> Ints:
        return np.searchsorted(self._shares, uniform)
