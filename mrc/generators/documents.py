"""Retrieved documents, which stand between the system prompt and the conversation."""

from dataclasses import dataclass

import numpy as np

from mrc.generators.dice import Dice, Floats, Ints, Zipf
from mrc.generators.keys import EXPONENT, PERIOD, SHARE, Number, impossible, key
from mrc.generators.requests import Columns
from mrc.generators.spread import NONZERO_LENGTHS, Spread


@dataclass(frozen=True, kw_only=True)
class Documents:
    count: int = key(Number(1, 10**8, whole=True), "documents in the index")
    tokens: Spread = key(NONZERO_LENGTHS, "length of a document")
    per_request: int = key(Number(1, 64, whole=True), "documents in a prompt, all different", 1)
    zipf: float = key(EXPONENT, "Zipf exponent of their popularity", 1.0)
    related: float = key(SHARE, "chance that a further document is one that always goes with the first", 0.0)
    shuffle: float = key(SHARE, "share of retrievals in random order; the rest put the most popular first", 1.0)
    refresh: float = key(SHARE, "share of follow-ups that retrieve anew", 1.0)
    turnover_s: float | None = key(PERIOD, "time after which a new document takes each one's place", None)

    def check(self, where: str) -> None:
        if self.per_request > self.count:
            raise impossible(f"{where}.per_request", self.per_request, "at most count", self.count)


class Index:
    """One seed's documents."""

    def __init__(self, documents: Documents, dice: Dice, context: float) -> None:
        self._documents, self._dice, self._context = documents, dice, context
        self._popularity = Zipf(documents.count, documents.zipf)

    def retrieve(self, queries: Dice, time_s: Floats, parents: Ints) -> Columns:
        """The (chains, tokens) of each place in the prompts. A chain stands for a document and all that precedes it."""
        columns = []
        for ranks in self.ranks(queries).T:
            found = self._dice.numbered(ranks)
            if turnover_s := self._documents.turnover_s:
                found = found.numbered(np.floor(time_s / turnover_s + found.uniform("phase")).astype(np.int64))
            parents = found.numbered(parents).ids()
            columns.append((parents, np.maximum(1, self._documents.tokens.draw_whole(found, "tokens", self._context))))
        return columns

    def ranks(self, queries: Dice) -> Ints:
        """The popularity ranks of each query's documents in prompt order, shaped (queries, per_request)."""
        documents = self._documents
        ranks = np.empty((len(queries.words), documents.per_request), np.int64)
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
