"""What the generators of expert routing and of sparse attention share: a model, a length in tokens, and slow noise."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Meta

from mrc.errors import MrcError
from mrc.generators.keys import Count, RecipeTable, Text
from mrc.generators.rng import Floats, Ints
from mrc.generators.workload import Name, TrafficScale, WorkloadParams

if TYPE_CHECKING:
    from mrc.catalog import Model

#: How strongly something draws a router or a head, in standard deviations of its noise.
Pull = Annotated[float, Meta(ge=-100, le=100)]
Deviation = Annotated[float, Meta(ge=0, le=100)]
Correlation = Annotated[float, Meta(ge=0, le=0.9999)]
_DRAWS_AT_ONCE = 1 << 20


class Extent(NamedTuple):
    """How large a workload is, once scaled. A token here is one of every sequence."""

    draws_per_token: int
    rows_per_token: int
    #: The most rows of a prefill that are in memory together.
    prefill_rows: int


class ModelWorkload(RecipeTable, frozen=True, kw_only=True, dict=True, tag_field="kind"):
    """It has no times: those are modelled when the trace is analyzed."""

    name: Name
    model: Annotated[Text, Meta(description="catalog name or config.json")]
    tokens: Annotated[Count, Meta(description="decoded per sequence, unless `requests` is given")] = 1024

    @cached_property
    def architecture(self) -> "Model":
        from mrc.catalog import Catalog

        try:
            return Catalog().model(self.model)
        except MrcError as error:
            raise MrcError(f".model: {error}") from error

    def extent(self, scale: TrafficScale) -> Extent:
        raise NotImplementedError

    def tables(self, params: WorkloadParams, tokens: float) -> Iterator[pa.Table]:
        """Whole iterations, in order. `tokens` may be infinite."""
        raise NotImplementedError


def token_batches(start: int, stop: float, draws_per_token: int) -> Iterator[Ints]:
    """Token numbers, a few at a time."""
    length = max(1, _DRAWS_AT_ONCE // draws_per_token)
    for first in itertools.takewhile(lambda first: first < stop, itertools.count(start, length)):
        yield np.arange(first, int(min(first + length, stop)))


def carry_over(draws: Floats, share: float, before: Floats | None) -> Floats:
    """Make each slice of standard normal draws correlate by `share` with the one before, in place."""
    for current in draws:
        if before is not None:
            current *= math.sqrt(1 - share**2)
            current += share * before
        before = current
    return draws
