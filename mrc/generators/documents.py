"""Retrieved documents, which stand between the system prompt and the conversation."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from mrc.generators.distribution import NonzeroLength
from mrc.generators.keys import Exponent, Period, RecipeTable, Share
from mrc.generators.requests import Columns
from mrc.generators.rng import Floats, Ints, Rng, Zipf
from mrc.options.tables import impossible


class Documents(RecipeTable, frozen=True, kw_only=True):
    count: Annotated[int, Meta(ge=1, le=10**8, description="documents in the index")]
    tokens: Annotated[NonzeroLength, Meta(description="a document")]
    per_request: Annotated[int, Meta(ge=1, le=64, description="distinct documents per prompt")] = 1
    zipf: Annotated[Exponent, Meta(description="Zipf exponent of popularity")] = 1.0
    related: Annotated[Share, Meta(description="further documents that always accompany the first")] = 0.0
    shuffle: Annotated[Share, Meta(description="retrievals in random order, not by popularity")] = 1.0
    refresh: Annotated[Share, Meta(description="follow-ups that retrieve anew, losing cached history")] = 1.0
    turnover_s: Annotated[Period | None, Meta(description="each document's lifetime")] = None

    def __post_init__(self) -> None:
        if self.per_request > self.count:
            raise impossible(".per_request", self.per_request, "at most count", self.count)


class Index:
    """One seed's documents."""

    def __init__(self, documents: Documents, rng: Rng, context: float) -> None:
        self._documents, self._rng, self._context = documents, rng, context
        self._popularity = Zipf(documents.count, documents.zipf)

    def retrieve(self, queries: Rng, time_s: Floats, parents: Ints) -> Columns:
        """The (chains, tokens) of each place in the prompts. A chain stands for a document and all that precedes it."""
        columns = []
        for ranks in self.ranks(queries).T:
            found = self._rng.numbered(ranks)
            if turnover_s := self._documents.turnover_s:
                found = found.numbered(np.floor(time_s / turnover_s + found.uniform("phase")).astype(np.int64))
            parents = found.numbered(parents).ids()
            columns.append((parents, np.maximum(1, self._documents.tokens.draw_whole(found, "tokens", self._context))))
        return columns

    def ranks(self, queries: Rng) -> Ints:
        """The popularity ranks of each query's documents in prompt order, shaped (queries, per_request)."""
        documents = self._documents
        ranks = np.empty((len(queries.states), documents.per_request), np.int64)
        for place in range(documents.per_request):
            ranks[:, place] = self._popularity.ranks(queries.uniform(f"document {place}"))
            is_related = queries.chance(f"related {place}", documents.related)
            ranks[is_related, place] = (ranks[is_related, 0] + place) % documents.count
            repeats = np.arange(len(ranks))
            while len(repeats := repeats[(ranks[repeats, :place] == ranks[repeats, place, None]).any(axis=1)]):
                ranks[repeats, place] = (ranks[repeats, place] + 1) % documents.count
        at_random = queries[:, None].numbered(np.arange(documents.per_request)).uniform("order")
        order = np.where(queries.chance("shuffle", documents.shuffle)[:, None], at_random, ranks)
        return np.take_along_axis(ranks, np.argsort(order, axis=1), axis=1)
