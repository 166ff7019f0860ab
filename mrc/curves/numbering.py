"""Dense numbers for keys that come a piece at a time."""

import numpy as np
import pyarrow as pa

from mrc.jit import inplace_kernel
from mrc.jit.arrays import Array
from mrc.jit.bits import as_int, load_early, mix
from mrc.trace.types import as_array

# Packed, so that a probe reads one cache line. A number of 0 marks a free place.
_PLACE = np.dtype([("key", np.int64), ("number", np.uint32)])
_MOST_LOAD = 0.7
_KEYS_AHEAD = 16


class Numbering:
    """Numbers 64-bit keys from 0 by first appearance, in a hash table with linear probing."""

    def __init__(self) -> None:
        self._table, self._count = np.zeros(16, _PLACE), np.zeros(1, np.int64)

    def __len__(self) -> int:
        return int(self._count[0])

    def growth_bytes(self, key_count: int) -> int:
        """What numbering that many more keys may allocate."""
        places = 1 << int((len(self) + key_count) / _MOST_LOAD).bit_length()
        return places * _PLACE.itemsize if places > len(self._table) else 0

    def number(self, keys: Array) -> Array:
        if growth_bytes := self.growth_bytes(len(keys)):
            old, self._table = self._table, np.zeros(growth_bytes // _PLACE.itemsize, _PLACE)
            _move(old, self._table)
        numbers = np.empty(len(keys), np.int32)
        _number(keys, self._table, self._count, numbers)
        return numbers


def grown(values: Array, length: int) -> Array:
    """`values` with at least that length, the new ones zero. It grows by half, so that copying costs linear time."""
    if length <= len(values):
        return values
    longer = np.zeros((max(length, len(values) * 3 // 2), *values.shape[1:]), values.dtype)
    longer[: len(values)] = values
    return longer


def scattered(values: Array) -> Array:
    """`mix` of each value. No two values give the same result."""
    return np.asarray(mix(values)).view(np.int64)


def key_identities(keys: pa.ChunkedArray) -> Array:
    """Integers keep their values, and text becomes a 64-bit hash."""
    if pa.types.is_integer(keys.type):
        return as_array(keys, np.int64)
    texts = keys.combine_chunks()
    _, offsets, data = texts.buffers()
    hashes = np.empty(len(texts), np.uint64)
    _hash_texts(np.frombuffer(offsets, np.int64)[texts.offset :], np.frombuffer(data or b"", np.uint8), hashes)
    return hashes.view(np.int64)


@inplace_kernel
def _number(keys: Array, table: Array, count: Array, numbers: Array) -> None:
    mask = len(table) - 1
    for index in range(len(keys)):
        load_early(table, as_int(mix(keys[min(index + _KEYS_AHEAD, len(keys) - 1)])) & mask)
        place = as_int(mix(keys[index])) & mask
        while table[place]["number"] != 0 and table[place]["key"] != keys[index]:
            place = (place + 1) & mask
        if table[place]["number"] == 0:
            count[0] += 1
            table[place]["key"] = keys[index]
            table[place]["number"] = count[0]
        numbers[index] = table[place]["number"] - 1


@inplace_kernel
def _move(old: Array, table: Array) -> None:
    mask = len(table) - 1
    for index in range(len(old)):
        if old[index]["number"] != 0:
            place = as_int(mix(old[index]["key"])) & mask
            while table[place]["number"] != 0:
                place = (place + 1) & mask
            table[place] = old[index]


@inplace_kernel
def _hash_texts(offsets: Array, data: Array, hashes: Array) -> None:
    for index in range(len(hashes)):
        state = mix(offsets[index + 1] - offsets[index])
        for start in range(offsets[index], offsets[index + 1], 8):
            word = np.uint64(0)
            for position in range(start, min(start + 8, offsets[index + 1])):
                word = word << np.uint64(8) | np.uint64(data[position])
            state = mix(state ^ word)
        hashes[index] = state
