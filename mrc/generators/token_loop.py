"""What the generators of expert routing and of sparse attention share: a model, a length in tokens, and slow noise."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.generators.arrivals import Arrivals
from mrc.generators.dice import Dice, Floats, Ints
from mrc.generators.keys import Number, impossible, key, text
from mrc.generators.workload import Batch, Setting, Workload
from mrc.trace import ObjectTrace

if TYPE_CHECKING:
    from mrc.catalog import Model

#: How strongly something draws a router or a head, in standard deviations of its noise.
PULL = Number(-100, 100)
SPREAD = Number(0, 100)
CORRELATION = Number(0, 0.9999)
COUNT = Number(1, 10**9, whole=True)
_DRAWS_AT_ONCE, _MOST_DRAWS_PER_TOKEN = 1 << 20, 1 << 26


def _model(value: Any, where: str) -> "Model":
    from mrc.catalog import Catalog

    try:
        return Catalog().model(text(value, where))
    except MrcError as error:
        raise MrcError(f"{where}: {error}") from error


def _no_arrivals(value: Any, where: str) -> None:
    raise MrcError(f"{where}: each step of a model follows the one before, so nothing arrives. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class TokenLoop(Workload):
    """It has no times: those are modelled when the trace is analyzed."""

    trace_type = ObjectTrace

    arrivals: Arrivals = key(_no_arrivals, "not for this kind", Arrivals())
    model: "Model" = key(_model, "a name from `mrc list models`, or a config.json")
    tokens: int = key(COUNT, "tokens that each sequence decodes, unless `requests` gives the length", 1024)

    def batches(self, setting: Setting) -> Iterator[Batch]:
        return (Batch(table, 0.0) for table in self.tables(setting, self.tokens))

    @abstractmethod
    def tables(self, setting: Setting, tokens: float) -> Iterator[pa.Table]:
        """Whole passes, in order. `tokens` may be infinite."""

    def stretches(self, start: int, stop: float, draws_per_token: int) -> Iterator[Ints]:
        """Token numbers, a few at a time."""
        if draws_per_token > _MOST_DRAWS_PER_TOKEN:
            rule = f"at most {_MOST_DRAWS_PER_TOKEN:,}. Take fewer sequences or layers"
            raise impossible(f"{self.name}: draws per token", draws_per_token, rule, _MOST_DRAWS_PER_TOKEN)
        length = max(1, _DRAWS_AT_ONCE // draws_per_token)
        for first in itertools.takewhile(lambda first: first < stop, itertools.count(start, length)):
            yield np.arange(first, int(min(first + length, stop)))


def dice_grid(dice: Dice, *shape: int) -> Dice:
    return dice.numbered(np.arange(math.prod(shape)).reshape(shape))


def normal(dice: Dice, purpose: str) -> Floats:
    """By Box and Muller."""
    return np.sqrt(2 * dice.exponential(f"{purpose} radius")) * np.cos(2 * np.pi * dice.uniform(f"{purpose} angle"))


def carry_over(draws: Floats, share: float, before: Floats | None) -> Floats:
    """Make each slice of standard normal draws correlate by `share` with the one before, in place."""
    for own in draws:
        if before is not None:
            own *= math.sqrt(1 - share**2)
            own += share * before
        before = own
    return draws
