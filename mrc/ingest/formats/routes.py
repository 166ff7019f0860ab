"""BigMoeOnEdge's route traces: a row for each expert that a token chose, under a preamble of sizes."""

import re

import numpy as np
import pyarrow as pa

from mrc.errors import MrcError
from mrc.ingest.content import Content
from mrc.ingest.job import Reader

_FIELDS = ("turn", "phase", "step", "layer", "expert")
_PHASES = ("prefill", "decode")


class Routes(Reader):
    @staticmethod
    def matches(content: Content) -> bool:
        return all(map(content.sample.has_column, _FIELDS))

    def read(self, content: Content) -> None:
        # A row's own size is 0 when the device had the expert, so only the preamble tells.
        sizes = {
            int(layer): int(size)
            for layer, size in re.findall(rb"layer=(\d{1,4}) expert_bytes=(\d{1,15})", content.head)
        }
        stated = re.search(rb"n_expert=(\d{1,6})\b", content.head)
        if not sizes or not stated:
            raise MrcError(
                f"{content.name}: the '#' lines that give n_expert and each layer's expert_bytes are missing."
            )
        experts = int(stated[1])
        parts = []
        for batch in content.batches():
            most = {"phase": len(_PHASES) - 1, "expert": experts - 1}
            numbers = {field: batch.counts(field, most.get(field, 2**31), is_required=True) for field in _FIELDS}
            batch.reject_values(~np.isin(numbers["layer"], list(sizes)), "layer", "has no expert_bytes in the preamble")
            parts.append(np.stack(list(numbers.values()))[:, batch.ok].astype(np.int64))
        turn, phase, token, layer, expert = np.concatenate([np.empty((len(_FIELDS), 0), np.int64), *parts], axis=1)
        # The `step` column counts tokens. A cache's step is one layer of one decoded token, or of a whole prefill.
        starts_step = np.diff([turn, phase, token * phase, layer], prepend=-1).any(axis=0)
        columns = {
            "step": np.cumsum(starts_step) - 1,
            "key": layer * experts + expert,
            "size_bytes": np.array([sizes.get(at, 0) for at in range(max(sizes) + 1)])[layer],
            "class": pa.DictionaryArray.from_arrays(np.zeros(len(layer), np.int32), ["expert"]),
            "layer": layer.astype(np.int32),
            "position": token,
            "phase": pa.DictionaryArray.from_arrays(phase.astype(np.int32), _PHASES),
        }
        self.job.add_accesses(content, pa.table(columns))
