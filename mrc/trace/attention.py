"""The KV blocks that sparse attention reads, as the rows of an object trace."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mrc.trace.columns import label_column, same_label
from mrc.trace.routing import PHASES
from mrc.trace.types import Array

#: The blocks of one head of one user have neighbouring keys, in order of position.
KEYS_PER_HEAD = 1 << 24


@dataclass(frozen=True)
class KvLayout:
    model: str
    users: int
    #: The model's layers that are traced.
    layers: tuple[int, ...]
    heads: int
    #: Of a block, times the number of layers that a traced one stands for.
    block_bytes: int

    def prefill(self, user: int, prompt_tokens: int, blocks: int, first_step: int) -> pa.Table:
        """Each layer writes the first `blocks` of every head."""
        layer, head, position = np.indices((len(self.layers), self.heads, blocks)).reshape(3, -1)
        columns = first_step + layer, np.full(len(layer), user), layer, head, position
        # A block that was written has drawn no attention yet.
        return self._table(columns, np.zeros(len(layer)), is_decode=False, tokens=prompt_tokens)

    def decode(self, positions: Array, scores: Array, first_step: int) -> pa.Table:
        """Both arrays are shaped (tokens, layers, users, heads, top-k). A position below zero is no block."""
        is_read = positions >= 0
        token, layer, user, head, _ = np.nonzero(is_read)
        columns = first_step + token * len(self.layers) + layer, user, layer, head, positions[is_read]
        return self._table(columns, scores[is_read], is_decode=True, tokens=self.users)

    def _table(self, columns: tuple[Array, ...], score: Array, *, is_decode: bool, tokens: int) -> pa.Table:
        step, user, layer, head, position = columns
        rows, stream = len(step), (user * len(self.layers) + layer) * self.heads + head
        return pa.table(
            {
                "step": step.astype(np.int64),
                "key": stream.astype(np.int64) * KEYS_PER_HEAD + position,
                "size_bytes": np.full(rows, self.block_bytes, np.int64),
                "class": same_label("kv", rows),
                "tenant": label_column(user, [f"user-{number}" for number in range(self.users)]),
                "layer": np.array(self.layers, np.int32)[layer],
                "head": head.astype(np.int32),
                "position": position.astype(np.int64),
                "score": score.astype(np.float64),
                "phase": label_column(np.full(rows, is_decode), PHASES),
                "step_tokens": np.full(rows, tokens, np.int32),
                "model": same_label(self.model, rows),
            }
        )


def spread_layers(model_layers: int, traced: int) -> tuple[int, ...]:
    """The middle layer of each of `traced` equal parts of a model."""
    return tuple((2 * part + 1) * model_layers // (2 * traced) for part in range(traced))
