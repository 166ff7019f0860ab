"""Random draws that depend only on what they are for.

A draw is a hash of the seed, the thing (a conversation, a turn, a document) and the purpose. So changing one parameter
leaves every other draw as it was, a longer trace starts with the shorter one, and no state passes between batches.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def _scatter(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser, in place."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def _word(purpose: object) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(ascii(purpose).encode(), digest_size=8).digest(), "little"))


@dataclass(frozen=True)
class Dice:
    """One die for each of some things. A single die broadcasts."""

    words: NDArray[np.uint64]

    @classmethod
    def seeded(cls, seed: int) -> Self:
        return cls(np.array([_word(seed)]))

    def __getitem__(self, rows: Any) -> "Dice":
        return Dice(self.words[rows])

    def named(self, purpose: str) -> "Dice":
        return Dice(_scatter(self.words ^ _word(purpose)))

    def numbered(self, numbers: NDArray[Any]) -> "Dice":
        return Dice(_scatter(self.words + (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)))

    def uniform(self, purpose: str) -> Floats:
        """Strictly between 0 and 1."""
        return ((self.named(purpose).words >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52

    def exponential(self, purpose: str) -> Floats:
        return -np.log(self.uniform(purpose))

    def chance(self, purpose: str, share: float) -> Flags:
        return self.uniform(purpose) < share if share else np.zeros(self.words.shape, np.bool_)

    def ids(self) -> Ints:
        """Chain ids from 2^62 up, clear of those that are handed out by counting."""
        return (self.words >> np.uint64(2)).view(np.int64) | (1 << 62)


class Zipf:
    """Ranks from 0, where rank r is drawn in proportion to (r + 1)^-exponent."""

    def __init__(self, count: int, exponent: float) -> None:
        self._shares = np.arange(1.0, count + 1)
        np.power(self._shares, -exponent, out=self._shares)
        np.cumsum(self._shares, out=self._shares)
        self._shares /= self._shares[-1]

    def ranks(self, uniform: Floats) -> Ints:
        return np.searchsorted(self._shares, uniform)
