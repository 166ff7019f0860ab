"""The tree of all prompts, and its cut into chains.

A prompt is a sequence of symbols: block hashes, token ids or bytes of text. A symbol means something only behind its
own prefix, so ids that hash one block's content get chained here, and ids that were chained already lose nothing.
Memory follows the distinct prefixes, since a run of symbols is stored once however many prompts pass through it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mrc.jit import helper, kernel
from mrc.jit.arrays import Array
from mrc.jit.bits import mix

# A node is a run of symbols with no fork inside. These are its columns: the node before it (-1 for a root), the
# symbols from the root to its end, and where its first symbol is stored.
_PARENT, _DEPTH, _START = range(3)
_NO_NODE = -1


class PrefixTree:
    """A radix tree. A node's number stands for the position at its end, and keeps that meaning when it is split."""

    def __init__(self, dtype: DTypeLike) -> None:
        """Symbols are stored as `dtype` until one needs more bits."""
        self._symbols: Array = np.empty(0, dtype)
        self._nodes: Array = np.empty((0, 3), np.int64)
        # Finds a node from its parent and first symbol, by linear probing.
        self._slots: Array = np.full(1, _NO_NODE, np.int64)
        self._node_count = self._symbol_count = 0

    def add_root(self) -> int:
        """Start a tree that shares nothing with the others."""
        self._reserve(1, 0)
        self._nodes[self._node_count] = (_NO_NODE, 0, 0)
        self._node_count += 1
        return self._node_count - 1

    def insert(self, symbols: Array, offsets: Array, starts: Array) -> Array:
        """Add each sequence `symbols[offsets[i]:offsets[i + 1]]` after its node in `starts`. Returns their ends."""
        if symbols.itemsize > self._symbols.itemsize and symbols.max(initial=0) > np.iinfo(self._symbols.dtype).max:
            self._symbols = self._symbols[: self._symbol_count].astype(symbols.dtype)
        self._reserve(2 * len(starts), len(symbols))
        ends = starts.astype(np.int64)
        symbols = np.require(symbols, self._symbols.dtype, ["C", "W"])
        self._node_count, self._symbol_count = _insert(
            self._nodes, self._symbols, self._slots, self._node_count, self._symbol_count, symbols, offsets, ends
        )
        return ends

    def _reserve(self, nodes: int, symbols: int) -> None:
        _make_room(self._symbols, self._symbol_count + symbols)
        _make_room(self._nodes, self._node_count + nodes)
        if len(self._slots) < 2 * (self._node_count + nodes):
            self._slots = np.full(1 << (4 * (self._node_count + nodes)).bit_length(), _NO_NODE, np.int64)
            _index(self._nodes, self._symbols, self._slots, self._node_count)

    @property
    def parents(self) -> Array:
        return self._nodes[: self._node_count, _PARENT].copy()

    @property
    def depths(self) -> Array:
        """The symbols from the root to the end of each node."""
        return self._nodes[: self._node_count, _DEPTH].copy()

    def weighted_depths(self, weigh: Callable[[Array], Array]) -> Array:
        """Depths in which symbols count as much as `weigh` says."""
        before = np.append(0, np.cumsum(weigh(self._symbols[: self._symbol_count])))
        parents, depths, starts = self.parents, self.depths, self._nodes[: self._node_count, _START]
        totals = before[starts + np.where(parents < 0, 0, depths - depths[parents])] - before[starts]
        # Each round doubles the number of ancestors that a node has summed.
        while (has_more := parents >= 0).any():
            totals = totals + np.where(has_more, totals[parents], 0)
            parents = np.where(has_more, parents[parents], _NO_NODE)
        return np.asarray(totals)

    def paths(self, ends: Array, depths: Array) -> tuple[Array, Array, Array]:
        """(row, chain, length) of each entry from a root to each of `ends`, in order. `depths` measure the lengths.

        A chain runs on into the child that most requests pass through, so a path has at most log2(requests) + 1 chains.
        """
        parents, top_down = self.parents, np.argsort(self.depths, kind="stable")
        heads = _chain_heads(parents, top_down, np.bincount(ends, minlength=len(parents)))
        rows, nodes = np.arange(len(ends)), ends
        entries: list[Any] = [(rows[:0],) * 3]
        while (is_open := parents[nodes] >= 0).any():
            rows, nodes = rows[is_open], nodes[is_open]
            forks = parents[heads[nodes]]
            entries.append((rows, heads[nodes], depths[nodes] - depths[forks]))
            nodes = forks
        rows, chains, lengths = (np.concatenate(column) for column in zip(*reversed(entries), strict=True))
        order = np.argsort(rows, kind="stable")
        return rows[order], chains[order], lengths[order]


def _make_room(array: Array, length: int) -> None:
    # Resizing in place lets the allocator move pages, where a new array would copy them.
    if length > len(array):
        array.resize((length + length // 8, *array.shape[1:]), refcheck=False)


@helper
def _find(nodes: Array, store: Array, slots: Array, parent: int, symbol: Any) -> int:
    """The slot of the child of `parent` that starts with `symbol`, or the free slot where it belongs."""
    mask = len(slots) - 1
    slot = np.int64(mix(mix(parent) ^ np.uint64(symbol)) >> np.uint64(1)) & mask
    while slots[slot] != _NO_NODE:
        if nodes[slots[slot], _PARENT] == parent and store[nodes[slots[slot], _START]] == symbol:
            break
        slot = (slot + 1) & mask
    return slot  # type: ignore[return-value]


@kernel
def _index(nodes: Array, store: Array, slots: Array, node_count: int) -> None:
    for node in range(node_count):
        if nodes[node, _PARENT] != _NO_NODE:
            slots[_find(nodes, store, slots, nodes[node, _PARENT], store[nodes[node, _START]])] = node


@kernel
def _insert(
    nodes: Array, store: Array, slots: Array, node_count: int, stored: int, symbols: Array, offsets: Array, ends: Array
) -> tuple[int, int]:
    for sequence in range(len(ends)):
        node, at, stop = ends[sequence], offsets[sequence], offsets[sequence + 1]
        while at < stop:
            slot = _find(nodes, store, slots, node, symbols[at])
            child = slots[slot]
            if child == _NO_NODE:
                start, length = stored, stop - at
                for index in range(length):
                    store[start + index] = symbols[at + index]
                stored += length
            else:
                start, length = nodes[child, _START], 1
                whole = nodes[child, _DEPTH] - nodes[node, _DEPTH]
                while length < whole and at + length < stop and store[start + length] == symbols[at + length]:
                    length += 1
                if length == whole:
                    node, at = child, at + length
                    continue
            # The new node is a leaf, or else the matched start of the child, which keeps its number and its end.
            slots[slot] = node_count
            nodes[node_count, _PARENT] = node
            nodes[node_count, _DEPTH] = nodes[node, _DEPTH] + length
            nodes[node_count, _START] = start
            node, at, node_count = node_count, at + length, node_count + 1
            if child != _NO_NODE:
                nodes[child, _PARENT], nodes[child, _START] = node, start + length
                slots[_find(nodes, store, slots, node, store[start + length])] = child
        ends[sequence] = node
    return node_count, stored


@kernel
def _chain_heads(parents: Array, top_down: Array, requests: Array) -> Array:
    """The first node of each node's chain. `requests` counts those that end at each node, and is used up."""
    heaviest = parents.copy()
    for node in range(len(parents)):
        heaviest[node] = _NO_NODE
    for index in range(len(top_down) - 1, -1, -1):
        node = top_down[index]
        parent = parents[node]
        if parent != _NO_NODE and parents[parent] != _NO_NODE:
            requests[parent] += requests[node]
            if heaviest[parent] == _NO_NODE or requests[node] >= requests[heaviest[parent]]:
                heaviest[parent] = node
    heads = parents.copy()
    for node in top_down:
        heads[node] = heads[parents[node]] if parents[node] != _NO_NODE and heaviest[parents[node]] == node else node
    return heads
