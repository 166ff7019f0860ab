"""The experts that tokens chose, as the rows of an object trace."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mrc.trace.columns import label_column, starts_run
from mrc.trace.types import Array

PHASES = ("prefill", "decode")
#: An expert's key is its layer times this, plus its id. So keys agree between files, whatever ids each has seen.
KEYS_PER_LAYER = 1 << 16
MOST_LAYERS = 1024
#: The id that stands for all of a layer's weights that every token uses.
DENSE_ID = KEYS_PER_LAYER - 1


@dataclass(frozen=True)
class Routing:
    #: Per token: the forward pass that computed it, from 0 in order; its place in its sequence; and its phase.
    passes: Array
    positions: Array
    is_decode: Array
    #: Per choice: an index into the above, a layer, and an expert's id within it.
    tokens: Array
    layers: Array
    experts: Array

    @classmethod
    def of_array(cls, choices: Array, prompt_tokens: int = 0, first_position: int = 0) -> "Routing":
        """One sequence, shaped (tokens, layers, top-k). Its prompt is one pass, and each later token another."""
        count, layers, top_k = choices.shape
        numbers = np.arange(count)
        return cls(
            passes=np.maximum(numbers - max(prompt_tokens - 1, 0), 0),
            positions=numbers + first_position,
            is_decode=numbers >= prompt_tokens,
            tokens=np.repeat(numbers, layers * top_k),
            layers=np.tile(np.repeat(np.arange(layers), top_k), count),
            experts=choices.reshape(-1).astype(np.int64),
        )

    @classmethod
    def concatenated(cls, parts: list["Routing"]) -> "Routing":
        """The sequences one after another."""
        first_passes = np.cumsum([0, *(int(part.passes.max(initial=-1)) + 1 for part in parts)])
        first_tokens = np.cumsum([0, *(len(part.passes) for part in parts)])
        return cls(
            np.concatenate([part.passes + first for part, first in zip(parts, first_passes, strict=False)]),
            np.concatenate([part.positions for part in parts]),
            np.concatenate([part.is_decode for part in parts]),
            np.concatenate([part.tokens + first for part, first in zip(parts, first_tokens, strict=False)]),
            np.concatenate([part.layers for part in parts]),
            np.concatenate([part.experts for part in parts]),
        )

    def where(self, is_kept: Array) -> "Routing":
        choices = self.tokens[is_kept], self.layers[is_kept], self.experts[is_kept]
        return Routing(self.passes, self.positions, self.is_decode, *choices)

    def table(self, **per_layer: Array) -> pa.Table:
        """A step is one layer of one pass. Each array of `per_layer` becomes the column of that name."""
        places = (self.passes[self.tokens] * MOST_LAYERS + self.layers) * len(self.passes) + self.tokens
        order = np.argsort(places, kind="stable")
        tokens, layers, experts = self.tokens[order], self.layers[order].astype(np.int64), self.experts[order]
        passes = self.passes[tokens]
        columns = {
            "step": np.cumsum(starts_run(passes, layers)) - 1,
            "key": layers * KEYS_PER_LAYER + experts,
            "class": label_column(experts == DENSE_ID, ["expert", "weight"]),
            "layer": layers.astype(np.int32),
            "position": self.positions[tokens].astype(np.int64),
            "phase": label_column(self.is_decode[tokens], PHASES),
            "step_tokens": np.bincount(self.passes)[passes].astype(np.int32),
        }
        return pa.table(columns | {name: values[layers] for name, values in per_layer.items()})
