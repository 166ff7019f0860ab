"""BigMoeOnEdge's route traces: a row for each expert that a token chose, under a preamble of sizes."""

import re

import numpy as np

from mrc.errors import MrcError
from mrc.ingest.formats.routed import RoutingReader
from mrc.ingest.records.content import Content
from mrc.trace.columns import starts_run
from mrc.trace.routing import MOST_LAYERS, Routing
from mrc.trace.types import Array

_FIELDS = ("turn", "phase", "step", "layer", "expert")


class Routes(RoutingReader):
    @staticmethod
    def matches(content: Content) -> bool:
        return all(map(content.sample.has_column, _FIELDS))

    def read(self, content: Content) -> None:
        super().read(content)
        # A row's own size is 0 when the device had the expert, so only the preamble tells.
        sizes = {name: _per_layer(content.head, name) for name in ("expert_bytes", "dense_bytes")}
        has_sizes = bool(sizes["expert_bytes"].any())
        if not has_sizes and not self.model:
            raise MrcError(
                f"{content.name}: the expert size is missing: no '#' line gives a layer's expert_bytes. "
                "Give --model to take sizes from the catalog."
            )
        stated = re.search(rb"n_expert=(\d{1,4})\b", content.head)
        most = {"phase": 1, "layer": self.most_layer, "expert": self.most_id}
        most["expert"] = min(most["expert"], int(stated[1]) - 1) if stated else most["expert"]
        parts = []
        for batch in content.batches():
            numbers = {field: batch.counts(field, 2**31, is_required=True) for field in _FIELDS}
            for field, limit in most.items():
                batch.reject_values(numbers[field] > limit, field, f"is out of range: it is above {limit:,}")
            is_sized = sizes["expert_bytes"][np.where(batch.ok, numbers["layer"], 0).astype(np.int64)] > 0
            batch.reject_values(
                ~is_sized & has_sizes, "layer", "has no expert size: no '#' line gives its expert_bytes"
            )
            parts.append(np.stack(list(numbers.values()))[:, batch.ok].astype(np.int64))
        turn, phase, position, layer, expert = np.concatenate([np.empty((len(_FIELDS), 0), np.int64), *parts], axis=1)
        # The `step` column counts tokens. A pass is one decoded token, or a whole prefill.
        passes = np.cumsum(starts_run(turn, phase, position * phase)) - 1
        _, firsts, tokens = np.unique(passes << 32 | position, return_index=True, return_inverse=True)
        routing = Routing(passes[firsts], position[firsts], phase[firsts] == 1, tokens, layer, expert)
        columns = {"size_bytes": sizes["expert_bytes"], "dense_bytes": sizes["dense_bytes"]}
        name = re.search(rb"\bmodel=(?:[^\s,;]*[/\\])?([\w.-]+)", content.head)
        known = {column: values for column, values in columns.items() if values.any()}
        self.add(content, routing, name[1].decode().removesuffix(".gguf") if name else None, **known)


def _per_layer(head: bytes, name: str) -> Array:
    """0 where the preamble does not say."""
    values = np.zeros(MOST_LAYERS, np.int64)
    for layer, value in re.findall(rb"\blayer=(\d{1,3})\b[^\n]*?\b%b=(\d{1,15})" % name.encode(), head):
        values[int(layer)] = int(value)
    return values
