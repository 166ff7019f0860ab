from typing import NamedTuple, Self

import numpy as np

from mrc.jit.arrays import Array
from mrc.jit.bits import as_int
from mrc.policies import NONE, Cache, Policy, Setup, Share, policy
from mrc.policies.token_loop import places
from mrc.trace.passes import is_decode_row

# The table is square in a layer's experts. Later keys of a wider layer are neither learned from nor fetched.
_MOST_SLOTS = 512
_LAYER, _CHOSEN, _NEXT_SLOT = range(3)


@policy(kinds=("object",), prefetches=True)
class NextLayer(NamedTuple):
    """Prefetch the next layer's experts that have most often followed those just chosen.

    Source: after MoE-Infinity (arXiv 2401.14361), from routing history alone. An expert is fetched if it followed at
    least `confidence` of the time, on average over this step's experts. Prefills teach nothing and fetch nothing.
    """

    inner: Policy
    #: Per key: its layer, and its place there by first use.
    layers: Array
    slots: Array
    #: By layer and slot: the key, how often it was followed, and how often by each slot of the next layer.
    keys: Array
    followed: Array
    pairs: Array
    #: Per layer, the one that came after it last time.
    followers: Array
    #: The slots of the latest step.
    chosen: Array
    #: Per row.
    is_decode: Array
    state: Array
    confidence: float

    @classmethod
    def create(cls, setup: Setup, inner: Policy, confidence: Share = 0.5) -> Self:
        layers, rows = places.groups(setup, "layer"), places.first_rows(setup)
        # A neighbour that another part may prefetch shares its first row, and is given no slot.
        used = np.flatnonzero(setup.workload.steps.keys[rows] == np.arange(len(rows)))  # type: ignore[union-attr]
        order = used[np.lexsort((rows[used], layers[used]))]
        slots = np.full(len(rows), _MOST_SLOTS, np.int64)
        slots[order] = np.arange(len(order)) - np.searchsorted(layers[order], layers[order])
        fitting = np.flatnonzero(slots < _MOST_SLOTS)
        count, width = int(layers.max()) + 1, int(slots[fitting].max()) + 1
        keys = np.full((count, width), NONE)
        keys[layers[fitting], slots[fitting]] = fitting
        counts = np.zeros((count, width), np.int64), np.zeros((count, width, width), np.int32)
        latest = np.full(count, NONE), np.zeros(width, np.int64)
        is_decode = is_decode_row(setup.workload.trace)
        return cls(inner, layers, slots, keys, *counts, *latest, is_decode, np.zeros(3, np.int64), float(confidence))

    def begin(self, cache: Cache) -> None:
        before, earlier = as_int(self.state[_LAYER]), as_int(self.state[_CHOSEN])
        length = cache.step_length() if self.is_decode[cache.row()] else 0
        self.state[_CHOSEN] = self.state[_NEXT_SLOT] = 0
        if length:
            layer = self.state[_LAYER] = self.layers[cache.step_key(0)]
            for index in range(earlier):
                if self.followers[before] != layer:
                    self._redirect(before, layer)
                self.followed[before, self.chosen[index]] += 1
                for position in range(length):
                    if self._counts(cache.step_key(position)):
                        self.pairs[before, self.chosen[index], self.slots[cache.step_key(position)]] += 1
            for position in range(length):
                if self._counts(cache.step_key(position)):
                    self.chosen[self.state[_CHOSEN]] = self.slots[cache.step_key(position)]
                    self.state[_CHOSEN] += 1
        self.inner.begin(cache)

    def prefetch(self, cache: Cache) -> int:
        layer, chosen = self.state[_LAYER], self.state[_CHOSEN]
        follower = self.followers[layer]
        while chosen > 0 and follower != NONE and self.state[_NEXT_SLOT] < len(self.chosen):
            slot, total = self.state[_NEXT_SLOT], 0.0
            self.state[_NEXT_SLOT] += 1
            key = as_int(self.keys[follower, slot])
            if key != NONE and not cache.holds(key):
                for index in range(chosen):
                    before = self.chosen[index]
                    total += self.pairs[layer, before, slot] / (self.followed[layer, before] + 1.0)
                if total > 0 and total >= self.confidence * chosen:
                    return key
        return self.inner.prefetch(cache)

    def _redirect(self, layer: int, follower: int) -> None:
        """What was learned of another follower's slots does not hold for this one's."""
        self.followers[layer] = follower
        for slot in range(len(self.chosen)):
            if self.followed[layer, slot]:
                self.followed[layer, slot] = 0
                for other in range(len(self.chosen)):
                    self.pairs[layer, slot, other] = 0

    def _counts(self, key: int) -> bool:
        return bool(self.layers[key] == self.state[_LAYER] and self.slots[key] < len(self.chosen))
