"""Generated requests as arrays, before they become an Arrow table."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mrc.generators.dice import Floats, Ints
from mrc.trace import path_column

#: A (chains, tokens) pair for each place in some paths.
Columns = list[tuple[Ints, Ints]]


def length(columns: Columns) -> Ints:
    return reduce(np.add, (tokens for _, tokens in columns))


def cut(columns: Columns, most_tokens: Ints) -> None:
    """Shorten the paths, in place."""
    for _, tokens in columns:
        most_tokens = most_tokens - np.minimum(tokens, most_tokens, out=tokens)


class Paths(NamedTuple):
    """Row r has the entries from offsets[r] up to offsets[r + 1]. No entry is empty."""

    offsets: Ints
    chains: Ints
    tokens: Ints

    @classmethod
    def of_entries(cls, offsets: Ints, chains: Ints, tokens: Ints) -> "Paths":
        """The paths left once the empty entries are dropped."""
        used = np.flatnonzero(tokens)
        used_before = np.zeros(len(tokens) + 1, np.int64)
        np.cumsum(tokens > 0, out=used_before[1:])
        return cls(used_before[offsets], chains[used], tokens[used])

    @classmethod
    def of_columns(cls, columns: Columns) -> "Paths":
        """The paths whose n-th entries are the n-th (chains, tokens)."""
        chains, tokens = (np.stack(part, axis=1).ravel() for part in zip(*columns, strict=True))
        return cls.of_entries(np.arange(0, len(chains) + 1, len(columns)), chains, tokens)

    @classmethod
    def joined(cls, parts: list["Paths"]) -> "Paths":
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
        return cls(offsets, np.concatenate([p.chains for p in parts]), np.concatenate([p.tokens for p in parts]))


class Labels(NamedTuple):
    codes: Ints
    names: pa.Array

    @classmethod
    def same(cls, name: str, rows: int) -> "Labels":
        return cls(np.zeros(rows, np.int64), pa.array([name]))

    def column(self) -> pa.Array:
        return pa.DictionaryArray.from_arrays(self.codes.astype(np.int32), self.names)


@dataclass(frozen=True, kw_only=True)
class Requests:
    time_s: Floats
    input_tokens: Ints
    output_tokens: Ints
    conversation: Ints
    tenant: Labels
    model: Labels
    request_class: Labels
    paths: Paths
    #: The depth at which the system prompt ends and any documents begin.
    system_tokens: Ints
    #: A number that no other request has.
    request: Ints

    def table(self) -> pa.Table:
        return pa.table(
            {
                "time_s": self.time_s,
                "input_tokens": self.input_tokens,
                "output_tokens": self.output_tokens,
                "conversation": self.conversation,
                "tenant": self.tenant.column(),
                "model": self.model.column(),
                "class": self.request_class.column(),
                "path": path_column(*self.paths),
                "system_tokens": self.system_tokens,
            }
        )
